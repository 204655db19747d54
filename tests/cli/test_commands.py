import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from tests.helpers import class_folders, encoded, picture, write
from univ_ray.cli import main
from univ_ray.cli.commands import COMMANDS
from univ_ray.jobs.run import recording
from univ_ray.muldip.settings import MuldipSettings

JOB = ["muldip", "--source", "data", "--target", "data", "--out", "out"]
TUNE = ["tune", *JOB[1:]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*JOB, "train.epoch=1"], "train.epochs"),
        ([*JOB, "--target", "nowhere"], "nowhere: no such file"),
        ([*JOB, "--config", "none.yaml"], "none.yaml"),
        ([*JOB, "methods=[muldipp]"], "Did you mean 'muldip'"),
        ([*JOB, "methods=[turned]"], "reference:problems=turned"),
        ([*JOB, "clusters=4"], "only 3 classes"),
        ([*JOB, "groupings=[hierarchical]"], "needs hierarchy.is_a"),
        ([*JOB, "hierarchy.groups=one.csv"], "nothing to learn"),
        ([*JOB, "train.backbone=resnett18"], "resnet18"),
        ([*JOB, "train.pretrained=true"], "no pretrained weights"),
        ([*JOB, "out=one.csv"], "must be a folder"),
        ([*JOB, "source=data/red"], "not in class folders"),
        (["transfer", "--model", "./data", "--target", "data"], "no model.json"),
        (["transfer", "--model", "resnet18", "--target", "data", "reference=x"], "not a model"),
        (["predict", "--model", "data", "data"], "model.json"),
        ([*JOB, "methods=[adding]"], "Set extra=PATH"),
        ([*JOB, "methods=[splitting]"], "needs 4 classes"),
        ([*JOB, "methods=[reference:alpha=0.5]"], "second phase"),
        ([*JOB, "methods=[mine]", "recipes.mine.problems=[orignal]"], "Did you mean 'original'"),
        ([*JOB, "recipes.mine.problem=finer"], "Did you mean 'recipes.mine.problems'"),
        ([*JOB, "recipes.muldip.readout=true"], "built-in method"),
        ([*JOB, "methods=[multi-task]", "groupings=[turned]"], "label the same images"),
        (["linear", "--target", "data"], "For images, give --model"),
        (["linear", "--target", "data", "methods=[ovr]"], "Did you mean"),
        (["linear", "--target", "data", "methods=[mul:rho=0.2]"], "no use of rho"),
        (["linear", "--target", "data", "methods=[svm,retrieval]"], "different metrics"),
        (["zeroshot", "--target", "data", "--model", "bow"], "At least 6 and 2"),
        (TUNE, "Nothing to search"),
        ([*TUNE, "search.over=[lamda]"], "Did you mean 'lambda'"),
        ([*TUNE, "search.over=[rho]"], "needs probe.protocol=w-ovr"),
        ([*TUNE, "search.over=[alpha]", "search.method=ensemble"], "no effect on ensemble"),
        ([*TUNE, "search.space.train.epoch=1..5"], "Did you mean 'train.epochs'"),
        ([*TUNE, "search.space.train.epochs=5..1"], "rising range"),
        ([*TUNE, "search.space.clusters=2..9"], "only 3 classes"),
        ([*TUNE, "search.space.split_seed=0..9"], "cannot be searched"),
        (["inspect", "nowhere"], "no such file"),
        ([*JOB[:-1], "s3://key:se/cret@bucket/a"], "s3://***@bucket/a: a secret in a path"),
        (["semantic", "--target", "data", "--source", "data"], "Give --model and --source"),
        (["semantic", "--target", "data", "methods=dcl"], "Set hierarchy.is_a"),
        (["namrank", "--target", "data"], "'captions' is not set. Give captions="),
        (["search", "--image", "data/red/0.png"], "with --collection or --index"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(here, capsys, arguments, cause):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["out", "out/models"])
@pytest.mark.parametrize("command", [["predict"], ["embed", "--out", "f.parquet"]])
def test_an_output_folder_given_as_a_model_names_its_models(here, capsys, command, folder):
    write(here / "out/models/timm/resnet18/model.json", "{}")
    assert main([*command, "--model", folder, "data"]) == 2
    assert "out/models/timm/resnet18" in capsys.readouterr().err


def test_an_output_in_rays_upload_is_warned_of_first_and_last(here, capsys):
    out = "runtime_resources/working_dir_files/package/runs"
    with recording("muldip", MuldipSettings(source="data", targets="data", out=out), []):
        assert "Ray may delete" in capsys.readouterr().err
    assert "Ray may delete" in capsys.readouterr().err


def test_a_dry_run_lists_the_stages_and_the_resources_and_writes_nothing(here, capsys):
    assert main([*JOB, "--dry-run", "methods=[ensemble]", "resources={cpus: 4, gpu: false}"]) == 0
    text = capsys.readouterr().out
    assert len(re.findall("to run +train", text)) == 2
    assert "2 at a time, each on 1 worker with 2 threads" in text
    assert not (here / "out").exists()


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


@pytest.mark.parametrize("words", ["muldip --source a --source b", "embed --model a --model=b c"])
def test_a_second_value_for_a_flag_is_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert "it takes one value, and was given two" in capsys.readouterr().err


def test_the_help_lists_each_command_once_in_its_group(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    printed = capsys.readouterr().out
    groups = {
        block.split()[0]: re.findall(r"^  (\S+)", block, re.M) for block in printed.split("\n\n")
    }
    assert groups["everyday"][:2] == ["fit", "predict"]
    assert "muldip" in groups["the"] and "doctor" in groups["clusters"]
    assert [*groups["everyday"], *groups["the"], *groups["clusters"]] == list(COMMANDS)
    assert max(map(len, printed.splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("fitt data", "Did you mean 'fit'?"),
        ("fit data --minuts 5", "Did you mean --minutes?"),
        ("muldip --epochs=5", "Did you mean train.epochs=VALUE or "),
        ("search --txet dog", "Did you mean --text?"),
        ("score a.csv b.csv", "does not take b.csv. See `univ-ray score --help`"),
        ("", "everyday use:"),
    ],
)
def test_an_unknown_command_or_flag_suggests_the_nearest(words, remedy, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert remedy in capsys.readouterr().err
