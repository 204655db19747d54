"""The README's and the tutorial's own commands, on folders that are named as they name them."""

import re
import shlex
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.browser import open_page
from tests.helpers import COLOURS, class_folders, picture, read_csv, scores, write
from tests.pretrained import DINO, needs
from univ_ray.cli import build_parser, main
from univ_ray.cli.flags import split_settings
from univ_ray.portfolio import ladder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page, program="univ-ray"):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    lines = (line.partition(" > ")[0] for line in re.sub(r"\\?\n +", " ", blocks).splitlines())
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")
    ]


def run_python_of(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    exec("".join(blocks), names := {})
    return names


def run_briefly(words):
    """Give `fit` less than the manual's minutes: each of its steps has a test of its own."""
    assert main([*words, "minutes=0.5"] if words[0] == "fit" else words) == 0


@pytest.fixture
def newcomers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A faster machine would choose a model that is not in the cache.
    monkeypatch.setattr(ladder, "LADDER", ladder.LADDER[:1])


@pytest.mark.slow
@needs(DINO)
def test_the_tutorial_leads_from_a_folder_to_an_exported_model(newcomers_folder, browser):
    birds = class_folders(Path("my/birds"), ["red", "green", "blue"], 15, noise=10)
    write(birds / "red/misfiled.png", picture("misfiled", "green", noise=10))
    write(Path("new/photos/first.jpg"), picture("new", "blue", noise=10))
    tutorial = ROOT / "docs/tutorial.md"
    for words in commands(tutorial):
        run_briefly(words)
        if words[0] == "review":
            with open_page(browser, Path("runs/review/report.html").absolute()) as page:
                card = page.get_by_role("article", name="red/misfiled.png")
                card.get_by_role("button", name="Accept").click()
                with page.expect_download() as started:
                    page.keyboard.press("d")
                started.value.save_as("runs/review/corrections.csv")

    before, after = (scores(Path(out)) for out in ("runs/birds/earlier/1", "runs/birds"))
    assert after["fitted", "birds"] > before["fitted", "birds"]
    assert "misfiled.png" in Path("runs/birds/report.html").read_text("utf-8")
    assert read_csv(Path("labels.csv").read_text("utf-8"))[0]["label"] == "blue"
    assert list(run_python_of(tutorial)["labels"]) == ["blue"]


@pytest.mark.slow
@needs(DINO)
def test_the_readmes_commands_and_the_python_page_run(
    newcomers_folder, ray_session, tmp_path, capsys
):
    for folder, count in {"my/photos": 6, "my/birds": 3, "my/shops": 2, "new/photos": 3}.items():
        class_folders(tmp_path / folder, list(COLOURS)[:count], 12)
    for words in commands(ROOT / "README.md"):
        run_briefly(words)
        printed = capsys.readouterr().out
        if words[0] == "predict":
            assert read_csv(printed)[0]["label"] == "blue"
    assert scores(tmp_path / "runs/mine")["fitted", "birds"] > 80
    assert scores(tmp_path / "runs/scratch")["best", "birds"] > 80
    assert pq.read_table("features.parquet").num_rows == 36

    names = run_python_of(ROOT / "docs/python.md")
    assert names["scores"]["muldip"]["birds"] > 80
    assert names["probe"].score(names["features"], names["labels"]) > 0.8


def test_the_manuals_commands_parse_and_name_files_that_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for page in PAGES:
        assert all(words[0] in targets for words in commands(page, "make"))
        for words in commands(page):
            config = getattr(build_parser().parse_args(split_settings(words)[0]), "config", None)
            assert not str(config).startswith("configs/") or (ROOT / config).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
