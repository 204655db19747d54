"""In a folder that a release wrote, each job's trainings keep their keys and so are not repeated.

Each outline archive was written by `outline.py` at its release. Never rewrite one.
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.helpers import encoded, picture, write
from tests.pretrained import needs
from univ_ray.cli import main

HERE = Path(__file__).absolute().parent
CLASSES = "abcdefghi"
SAVED, RESNET = "out/models/reference", "timm/resnet18.a1_in1k"
TRAIN = "--source set --target set hierarchy.groups=groups.csv"
# Not `adding`: its keys hold the absolute path of the second data set.
EVERY = (
    "ensemble,mucale,muldip,splitting,categorical,clustering,names,random,finer,multi-task,"
    "multi-label,recursive,fsft,frozen,sft,growbrain,growbrain-deeper,ftdg,readout,reduced,best,"
    "best-control,distilled"
)
JOBS = {
    "muldip": f"muldip {TRAIN} methods=[{EVERY}]",
    "muldip, set": f"muldip {TRAIN} seeds=[3] image_size=128 train.optimizer=sgd score_on=val",
    "muldip, saved": f"muldip {TRAIN} train.backbone={SAVED} train.pretrained=true",
    "muldip, timm": f"muldip {TRAIN} train.backbone={RESNET} train.pretrained=true image_size=32",
    "analyze": f"analyze {TRAIN} probe.protocol=kshot",
    "linear": "linear --target set --model bow:words=4:size=24 methods=[knn,w-ovr,war:pq=8]",
    "namrank": f"namrank --target set --model {SAVED} captions=c.csv methods=[namrank,cca,infonce]",
    "tune": f"tune {TRAIN} search.over=alpha",
}
TRAININGS = ("train", "top", "align", "descent")
TRAINING_JOBS = ["muldip", "muldip, set", "muldip, saved", "analyze", "linear", "namrank", "tune"]


def lay_out():
    with tarfile.open(HERE / "0.1.0.tar.xz") as archive:
        archive.extractall(filter="data")
    names = [f"{name}/{index}.bmp" for name in CLASSES for index in range(8)]
    for name in names:  # A BMP's size, which is part of a key, is the same with any Pillow.
        os.utime(write(Path("set", name), encoded(picture(name), "BMP")), (10**9, 10**9))
    write(Path("groups.csv"), "".join(f"{c},g{n % 2}\n" for n, c in enumerate(CLASSES)))
    write(Path("a.csv"), "class,x,y\n" + "".join(f"{c},{n},1\n" for n, c in enumerate(CLASSES)))
    write(Path("c.csv"), "image,caption\n" + "".join(f"{name},a {name[0]}\n" for name in names))


def keys(job):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*shlex.split(JOBS[job]), "--out", "new", "--dry-run"]) == 0
    found = re.findall(r"(?:cached|to run) +(\w+) .* ([0-9a-f]{16}) *$", printed.getvalue(), re.M)
    return " ".join(sorted(f"{kind}/{key[:8]}" for kind, key in found))


@pytest.fixture(scope="module", params=["0.1.0", "0.2.0"])
def folder(request, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("keys")):
        lay_out()
        with tarfile.open(HERE / f"outline-{request.param}.tar.xz") as archive:
            archive.extractall(filter="data")
        yield Path.cwd()


def trainings(job):
    return {key for key in keys(job).split() if key.partition("/")[0] in TRAININGS}


def stored_trainings():
    folders = (folder for kind in TRAININGS for folder in Path("new/stages", kind).glob("*"))
    return {f"{folder.parent.name}/{folder.name[:8]}" for folder in folders}


@pytest.mark.parametrize("job", [*TRAINING_JOBS, pytest.param("muldip, timm", marks=needs(RESNET))])
def test_no_network_is_trained_again_and_planning_writes_nothing(folder, job):
    before = sorted(Path("new").rglob("*"))
    planned = trainings(job)
    assert planned
    assert planned <= stored_trainings()
    assert sorted(Path("new").rglob("*")) == before


def test_networks_are_kept_where_today_s_groups_would_draw_other_splits(folder, monkeypatch):
    monkeypatch.setitem(JOBS, "grouped", f"muldip {TRAIN} 'group_pattern=(.)/[012]'")
    assert trainings("grouped") <= stored_trainings()


@pytest.mark.parametrize("change", ["added", "replaced"])
def test_a_changed_source_is_trained_on_anew(folder, change, tmp_path, monkeypatch):
    shutil.copytree("set", tmp_path / "set")
    for name in CLASSES:
        file = tmp_path / "set" / name / ("8.bmp" if change == "added" else "0.bmp")
        write(file, encoded(picture(f"another {name}"), "BMP"))
    monkeypatch.setitem(JOBS, "changed", f"muldip --source {tmp_path}/set --target {tmp_path}/set")
    assert trainings("changed").isdisjoint(stored_trainings())


def test_a_new_option_changes_a_key_only_when_it_is_set():
    from univ_ray.keys import key_values
    from univ_ray.training.settings import TrainSettings

    class Later(TrainSettings):
        mixup: float = 0

    assert key_values(Later()) == key_values(TrainSettings()) != key_values(Later(mixup=0.2))
