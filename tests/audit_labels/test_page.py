"""The review page in a real browser, from the keyboard to the file that a job reads."""

import pytest

from tests.browser import DESKTOP, PHONE, check_readable, open_page
from tests.helpers import labels_by_id, picture, write
from univ_ray.audit_labels.page import write_review_page
from univ_ray.audit_labels.stage import Finding
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.settings import DataSettings
from univ_ray.storage import Location

MARKUP = '<img src=x onerror="alert(1)">, & é'
FORMULA, QUOTED = "=1+1", "'@home"
ODD_ID = "red/<script><!--; a\\b.png"


def read(path, corrections=()):
    catalogue = Catalogue(settings=DataSettings(corrections=corrections))
    samples = catalogue.listing(str(path))
    catalogue.check()
    return samples


def review(data, findings, file):
    options = {"headline": "", "model": "net", "corrections_file": Location.of("corrections.csv")}
    write_review_page(Location.of(file), "data", read(data), findings, command="fit", **options)
    return file


def download(page, file):
    with page.expect_download() as started:
        page.keyboard.press("d")
    started.value.save_as(file)
    return file


@pytest.fixture
def data(tmp_path):
    for name in ("red", MARKUP, FORMULA, QUOTED):
        for index in range(4):
            write(tmp_path / f"data/{name}/{index}.png", picture((name, index), side=400))
    write(tmp_path / "data" / ODD_ID, picture("script"))
    return tmp_path / "data"


@pytest.fixture
def file(data, tmp_path):
    findings = [
        Finding(ODD_ID, "label", MARKUP, 0.99, "red"),
        Finding("red/0.png", "label", FORMULA, 0.8, "red"),
        Finding(f"{FORMULA}/0.png", "label", "red", 0.7, FORMULA),
        Finding(f"{MARKUP}/0.png", "label", "red", 0.6, MARKUP),
        Finding("red/1.png", "label", "</script><script>alert(2)</script>", 0.5, "red"),
        Finding(f"{QUOTED}/1.png", "duplicate", f"{QUOTED}/0.png", 1.0, QUOTED),
        Finding("red/2.png", "outlier", "", 0.5, "red"),
    ]
    return review(data, findings, tmp_path / "report.html")


def test_choices_by_keyboard_outlast_a_reload_and_only_the_accepted_apply(browser, data, file):
    with open_page(browser, file) as page:
        assert page.is_disabled("#download")
        page.keyboard.type("jarl")
        page.keyboard.type("no such class\n")
        assert page.inner_text("#progress") == "2 of 7 decided, 1 to apply."
        page.fill(":focus", "")
        page.keyboard.type("HOME\nxakuja")
        page.reload()
        assert page.locator(".outcome").all_inner_texts() == [
            *(f"Becomes {MARKUP}", "Stays as it is", f"Becomes {QUOTED}", "Is left out"),
            *("", "Is left out", ""),
        ]
        page.locator(".finding").last.get_by_role("button", name="Reject").click()
        corrections = download(page, file.with_name("corrections.csv"))

    expected = labels_by_id(read(data))
    expected |= {ODD_ID: [MARKUP], f"{FORMULA}/0.png": [QUOTED]}
    del expected[f"{MARKUP}/0.png"], expected[f"{QUOTED}/1.png"]
    assert labels_by_id(read(data, corrections)) == expected
    text = corrections.read_text("utf-8")
    assert f"\"'{FORMULA}" in text and f'"{FORMULA}' not in text


def test_an_image_gets_several_labels(browser, data, tmp_path):
    rows = "path,labels\nred/0.png,sky;sea\nred/1.png,sand\nred/2.png,sea;sand\nred/3.png,sky\n"
    table = write(data / "data.csv", rows)
    file = review(table, [Finding("red/1.png", "label", "", 0.9, "sand")], tmp_path / "page.html")
    with open_page(browser, file) as page:
        page.keyboard.type("jlsky; Sand\n")
        corrections = download(page, tmp_path / "corrections.csv")
    assert labels_by_id(read(table, corrections))["red/1.png"] == ["sand", "sky"]


def test_its_images_are_large_on_a_phone_and_in_the_dark(browser, file):
    for viewport, theme in ((PHONE, "dark"), (DESKTOP, "light")):
        with open_page(browser, file, viewport, theme) as page:
            page.keyboard.type("jar")
            check_readable(page, theme)
            image = page.locator(".finding img").nth(1)
            assert (
                image.evaluate("i => i.decode().then(() => Math.min(i.naturalWidth, i.width))")
                > 250
            )
            assert MARKUP in page.inner_text(".finding")
