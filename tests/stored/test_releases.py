"""What each release stored must open, whole. Never rewrite an archive to make this pass."""

import json
import tarfile
from pathlib import Path

import pytest

import univ_ray
from tests.helpers import read_csv, scores
from tests.stored.write import MODELS, features
from univ_ray.cli import job_named, main
from univ_ray.muldip.settings import MuldipSettings

SETTINGS = {"source": "data", "targets": "data", "out": "out", "image_size": 16}
SETTINGS |= {"methods": "reference", "train": {"width": 8}}


@pytest.fixture(autouse=True, params=["0.1.0"])
def release(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_models_give_the_same_features():
    for model, expected in json.loads(Path("features.json").read_text()).items():
        assert features(model) == pytest.approx(expected, abs=1e-4)


def test_a_probe_gives_the_same_labels(capsys):
    assert main(["predict", "--model", MODELS[0], "--top-k", "1", "data/green"]) == 0
    assert {row["label"] for row in read_csv(capsys.readouterr().out)} == {"green"}


def test_every_stage_is_reused_and_can_be_read():
    before = scores(Path("out"))
    comparison = job_named("muldip").plan(MuldipSettings(**SETTINGS))
    assert all(stage.done for stage in comparison.stages())
    shards = [stage.shards for stage in comparison.stages() if hasattr(stage, "shards")]
    assert sorted(len(one.read_all()[1]) for one in shards) == [18, 30, 30]
    assert univ_ray.run("muldip", **SETTINGS) == {
        "reference": {"data": before["reference", "data"]}
    }


def test_indexes_answer(capsys):
    for words in (
        f"--index sparse.parquet --model {MODELS[1]} --concept red",
        f"--index dense.parquet --model {MODELS[2]} --text red",
    ):
        assert main(["search", *words.split(), "--top-k", "3"]) == 0
        assert [row["id"][:3] for row in read_csv(capsys.readouterr().out)] == ["red"] * 3
