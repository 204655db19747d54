"""Each job's stages keep the keys that each release gave them, so an upgrade trains nothing again.

keys.json, of 0.1.0, and keys-0.2.0.json are what `python -m tests.stored.test_keys` printed at
those releases. Never rewrite them.
"""

import contextlib
import io
import json
import os
import re
import shlex
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.helpers import encoded, picture, write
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
    "transfer": f"transfer --target set --model {SAVED}+{RESNET}@32 namrank/models/ranking",
    "linear": "linear --target set --model bow:words=4:size=24 methods=[knn,w-ovr,war:pq=8]",
    "zeroshot": f"zeroshot --target set --model {SAVED} attributes=a.csv shots=1",
    "semantic": f"semantic --source set --target set --model {SAVED}",
    "semantic, saved bank": "semantic --source set --target set bank=semantic/models/topk",
    "semantic, timm bank": f"semantic --target set bank={RESNET}@32 methods=topk",
    "namrank": f"namrank --target set --model {SAVED} captions=c.csv methods=[namrank,cca,infonce]",
    "tune": f"tune {TRAIN} search.over=alpha",
}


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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("keys")):
        lay_out()
        yield Path.cwd()


@pytest.mark.parametrize("job", JOBS)
def test_planning_gives_the_released_keys_and_writes_nothing(folder, job, monkeypatch):
    """As in a folder where that release has ingested and imported everything."""
    from univ_ray.data.split_records import SplitRecords
    from univ_ray.models.names import NamedNetwork

    class Everything:
        def __contains__(self, fingerprint):
            return True

    identity = NamedNetwork.identity
    monkeypatch.setattr(SplitRecords, "released", Everything())
    monkeypatch.setattr(NamedNetwork, "identity", lambda n: n.released_identity() or identity(n))
    released = set(json.loads((HERE / "keys.json").read_text())[job].split())
    planned = set(keys(job).split())
    assert released <= planned
    # What has come since trains nothing: predictions, and the row of a frozen download.
    since = {"answers", *["ingest", "features", "probe"] * ("pretrained" in JOBS[job])}
    assert {key.partition("/")[0] for key in planned - released} <= since
    assert not (folder / "new").exists()


@pytest.mark.parametrize("job", JOBS)
def test_a_new_folder_gets_the_keys_of_0_2_0(folder, job):
    released = json.loads((HERE / "keys-0.2.0.json").read_text())[job]
    assert set(released.split()) <= set(keys(job).split())


def test_a_new_option_changes_a_key_only_when_it_is_set():
    from univ_ray.keys import keyed
    from univ_ray.training.settings import TrainSettings

    class Later(TrainSettings):
        mixup: float = 0

    assert keyed(Later()) == keyed(TrainSettings()) != keyed(Later(mixup=0.2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        lay_out()
        print(json.dumps({job: keys(job) for job in JOBS}, indent=1))
