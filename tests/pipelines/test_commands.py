import json
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from tests.helpers import class_folders, encoded, picture, write
from univ_ray.cli import main
from univ_ray.data.layouts import read_samples
from univ_ray.data.splits import as_source
from univ_ray.pipelines import execution
from univ_ray.pipelines.methods import METHODS
from univ_ray.pipelines.workshop import Workshop
from univ_ray.runtime.features import Features
from univ_ray.settings import DEMO_CONFIG, MuldipSettings, load_settings
from univ_ray.storage import Location

JOB = ["muldip", "--source", "data", "--target", "data", "--out", "out"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(execution, "session", lambda *_: pytest.fail("Ray was started"))
    class_folders(tmp_path / "data", ["red", "green", "blue"], 6)
    write(tmp_path / "one.csv", "red,all\ngreen,all\nblue,all\n")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*JOB, "train.epoch=1"], "train.epochs"),
        ([*JOB, "--target", "nowhere"], "nowhere: no such file"),
        ([*JOB, "--config", "none.yaml"], "none.yaml"),
        ([*JOB, "methods=[muldipp]"], "Did you mean 'muldip'"),
        ([*JOB, "clusters=4"], "only 3 classes"),
        ([*JOB, "groupings=[hierarchical]"], "needs hierarchy.is_a"),
        ([*JOB, "hierarchy.groups=one.csv"], "nothing to learn"),
        ([*JOB, "train.backbone=resnett18"], "resnet18"),
        ([*JOB, "train.pretrained=true"], "no pretrained weights"),
        ([*JOB, "--out", "one.csv"], "must be a folder"),
        ([*JOB, "--source", "data/red"], "not in class folders"),
        (["transfer", "--model", "./data", "--target", "data"], "no model.json"),
        (["transfer", "--model", "resnet18", "--target", "data", "reference=x"], "not a model"),
        (["predict", "--model", "data", "data"], "model.json"),
        (["inspect", "nowhere"], "no such file"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(here, capsys, arguments, cause):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


def test_a_second_job_on_one_output_is_refused(here, capsys):
    with FileLock(write(here / "out/.lock", "")):
        assert main(JOB) == 2
    assert "another job" in capsys.readouterr().err


def test_transfer_does_not_write_over_its_input(here, capsys):
    write(here / "out/models/dino/config.json", "{}")
    assert main(["transfer", "--model", "out/models/dino", "--target", "data", "--out", "out"]) == 2
    assert "write over it" in capsys.readouterr().err


def test_the_job_script_refuses_without_loading_the_heavy_libraries():
    script = Path(__file__).parents[2] / "jobs/muldip.py"
    command = [sys.executable, "-X", "importtime", script, "--source", "nowhere", "--target", "."]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in loaded
    assert not loaded & {"ray", "torch", "mlflow"}


def workshop(*overrides, config=None):
    flags = {} if config else {"source": "data", "targets": ["data"]}
    settings = load_settings(MuldipSettings, config, flags, overrides)
    return Workshop(settings, as_source(read_samples(settings.source), 0), Location.of("store"))


@pytest.mark.parametrize(
    ("override", "first_phase_changes", "fsft_changes"),
    [
        ("seed=1", True, True),
        ("image_size=24", True, True),
        ("train.label_smoothing=0", True, True),
        ("fsft.alpha=0.5", False, True),
        ("fsft.narrow=false", False, True),
        ("probe.lam=0.1", False, False),
        ("resources.concurrent=1", False, False),
    ],
)
def test_a_setting_recomputes_what_depends_on_it(here, override, first_phase_changes, fsft_changes):
    def keys(shop):
        return [Features(METHODS[m](shop)[0], shop.source).key for m in ("reference", "muldip")]

    changed = [a != b for a, b in zip(keys(workshop()), keys(workshop(override)), strict=True)]
    assert changed == [first_phase_changes, fsft_changes]


def test_groupings_follow_from_the_files_that_are_given(here):
    write(here / "edges.txt", "all warm\nall cold\nwarm red\ncold green\ncold blue\n")
    write(here / "nodes.txt", "cold\n")
    assert list(workshop().problems) == ["original", "clustering"]
    shop = workshop("hierarchy.is_a=edges.txt", "hierarchy.nodes=nodes.txt")
    assert list(shop.problems) == ["original", "categorical", "hierarchical", "clustering"]
    assert len({network.key for network in METHODS["ensemble"](shop)}) == 4


def test_the_demo_says_what_is_generated(here):
    shop = workshop(config=DEMO_CONFIG)
    assert shop.source.samples.notes[0].startswith("Generated")
    assert list(shop.problems) == ["original", "categorical"]
    assert len(read_samples("demo:digits")) == 1797


def test_inspect(here, capsys):
    class_folders(here / "set/train", ["red", "blue"], 3)
    write(here / "set/test/red/copy.bmp", encoded(Image.open(here / "set/train/red/1.png"), "BMP"))
    write(here / "set/test/blue/own.png", picture("own", "blue"))
    write(here / "set/test/blue/empty.png", b"")
    (here / "set/train/red/link.png").symlink_to("gone.png")
    assert main(["inspect", "set", "--json", "--sheet", "sheet.png"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["images"], found["classes"]) == (8, ["blue", "red"])
    assert found["splits"] == {"train": 6, "test": 2}
    assert found["counts"]["blue"] == {"train": 3, "test": 1}
    assert found["skipped"] == [
        {"path": "test/blue/empty.png", "reason": "the file is empty"},
        {"path": "train/red/link.png", "reason": "the file does not exist"},
    ]
    (copies,) = found["duplicates"]
    assert [copy["path"] for copy in copies] == ["test/red/copy.bmp", "train/red/1.png"]
    sheet = Image.open(here / "sheet.png")
    blue, red = sheet.getpixel((30, 60)), sheet.getpixel((30, 150))
    assert blue[2] > blue[0]
    assert red[0] > red[2]

    assert main(["inspect", "set"]) == 0
    assert "test/red/copy.bmp (test) = train/red/1.png (train)" in capsys.readouterr().out
