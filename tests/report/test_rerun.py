"""A fit, and another after its labels have changed: what is kept, and what the report says."""

import json
import shlex
from types import SimpleNamespace

import pandas as pd
import pytest

from tests.browser import DESKTOP, PHONE, check_readable, open_page
from tests.helpers import class_folders, picture, read_csv, small_model, write
from univ_ray.cli import main
from univ_ray.jobs.changes import match_images

LONG = "<img src=x onerror=alert(1)> " + "a_very_long_name_of_a_class_" * 3 + "z" * 60
MISPLACED = range(8)


@pytest.fixture(scope="module")
def rerun(tmp_path_factory):
    root = tmp_path_factory.mktemp("rerun")
    data = class_folders(root / "my colours", ["red", "green", "blue"], 20, noise=60)
    (data / "green").rename(data / LONG)
    for index in MISPLACED:
        (data / f"red/{index}.png").rename(data / f"blue/red {index}.png")
    out, model = root / "out", small_model(root / "net")
    command = ["fit", str(data), "--model", str(model), "--out", str(out), "--minutes", "0.001"]
    assert main(command) == 0
    first = {name: (out / name).read_bytes() for name in ("report.html", "predictions.parquet")}

    for index in MISPLACED:
        (data / f"blue/red {index}.png").rename(data / f"red/{index}.png")
    (data / "blue/0.png").unlink()
    for index in range(2):
        write(data / f"blue/new {index}.png", picture(index, "blue"))
    assert main(command) == 0
    return SimpleNamespace(data=data, out=out, command=command, first=first)


def test_the_earlier_results_are_kept_once_and_still_predict(rerun, capsys):
    assert main(rerun.command) == 0
    assert "Since the run before, my colours: on the 59 images" in capsys.readouterr().out
    (kept,) = (rerun.out / "earlier").iterdir()
    assert {name: (kept / name).read_bytes() for name in rerun.first} == rerun.first
    assert b"Since the run before" not in rerun.first["report.html"]
    assert main(["predict", "--model", str(kept), "--top-k", "1", str(rerun.data)]) == 0
    assert len(read_csv(capsys.readouterr().out)) == 61


def test_the_comparison_scores_both_runs_by_the_new_labels(rerun):
    before, now = (
        pd.read_parquet(folder / "predictions.parquet").query("method == 'fitted'").set_index("id")
        for folder in (rerun.out / "earlier/1", rerun.out)
    )
    before = before.rename({f"blue/red {index}.png": f"red/{index}.png" for index in MISPLACED})
    shared = now.index.intersection(before.index)
    old, new = (100 * (run.predicted[shared] == now.label[shared]).mean() for run in (before, now))
    assert new > old
    page = (rerun.out / "report.html").read_text("utf-8")
    assert f"accuracy went from {old:.1f}% to {new:.1f}%: {new - old:+.1f} ± " in page
    assert "2 images added; 1 image removed; 8 images relabelled." in page


def test_removing_one_of_two_identical_files_relabels_nothing():
    old = pd.DataFrame({"id": ["a/1", "b/1", "a/2"], "content": [7, 7, 8], "label": list("aba")})
    new = pd.DataFrame({"id": ["b/1", "b/2"], "content": [7, 8], "label": list("bb")})
    assert match_images(old, new).to_numpy().tolist() == [
        ["b/1", "b", "b/1", "b"],
        ["b/2", "b", "a/2", "a"],
    ]


def test_the_first_screen_has_the_answer_and_its_command_works(rerun, browser, monkeypatch, capsys):
    summary = json.loads((rerun.out / "summary.json").read_text())
    scored = summary["targets"]["my colours"]
    with open_page(browser, rerun.out / "report.html") as page:
        box, answer = page.locator(".answer").bounding_box(), page.inner_text(".answer")
        predict, export = map(shlex.split, page.locator(".answer pre").all_inner_texts())
        text = page.inner_text("body")
        assert page.locator(".scores tbody tr").count() == 1  # net, single and fitted are one.
    assert box["y"] + box["height"] < DESKTOP["height"]
    assert f"{scored['score']:.1f}% accuracy" in answer
    assert f"{scored['low']:.1f} to {scored['high']:.1f}" in answer
    assert f"{summary['mb']:.2g} MB" in answer and " ms an image" in answer
    assert str(rerun.out / summary["model"]) in answer
    assert export == ["univ-ray", "export", "--model", str(rerun.out), "--out", "model.onnx"]
    assert LONG in text and "cannot be told apart" not in text

    monkeypatch.chdir(rerun.data.parent)
    write(rerun.data.parent / "NEW_IMAGES/a.png", picture("new", "red"))
    assert main(predict[1:]) == 0
    assert read_csv(capsys.readouterr().out)[0]["label"] == "red"


def test_it_reads_on_a_phone_and_in_the_dark(rerun, browser):
    for viewport, theme in ((PHONE, "dark"), (DESKTOP, "light")):
        with open_page(browser, rerun.out / "report.html", viewport, theme) as page:
            check_readable(page, theme)
            assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
