"""What each release stored must open, whole. Never rewrite an archive to make this pass."""

import json
import tarfile
from pathlib import Path

import pytest

import univ_ray
from tests.helpers import picture, read_csv, scores, write
from tests.stored.write import MODELS, features
from univ_ray.cli import job_named, main
from univ_ray.migrate import convert_store
from univ_ray.muldip.settings import MuldipSettings
from univ_ray.runtime.stages import find_damaged_files
from univ_ray.storage import Location

SETTINGS = {"source": "data", "targets": "data", "out": "out", "image_size": 16}
SETTINGS |= {"methods": "reference", "train": {"width": 8}}


@pytest.fixture(autouse=True, params=["0.1.0", "0.2.0"])
def release(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


def test_models_give_the_same_features():
    for model, expected in json.loads(Path("features.json").read_text()).items():
        assert features(model) == pytest.approx(expected, abs=1e-4)


def test_a_probe_gives_the_same_labels(release, capsys):
    assert main(["predict", "--model", MODELS[0], "--top-k", "1", "data/green"]) == 0
    printed = capsys.readouterr()
    assert {row["label"] for row in read_csv(printed.out)} == {"green"}
    is_first = release == "0.1.0"
    assert ("not calibrated" in printed.err) == is_first
    assert main(["predict", "--model", MODELS[0], "--unknown", "data/green"]) == 2 * is_first


def test_a_classifier_of_photos_is_exported_for_8_bit_images(run):
    printed = run("export", "--model", MODELS[0], "--target", "data", "--out", "m.onnx")
    assert "image: height x width x 3, uint8" in printed.out


def test_every_stage_is_reused_and_can_be_read(release, ray_session):
    before = scores(Path("out"))
    comparison = job_named("muldip").plan(MuldipSettings(**SETTINGS))
    new = [stage.kind for stage in comparison.stages() if not stage.done]
    assert new == ["probe"]
    shards = [stage.shards for stage in comparison.stages() if hasattr(stage, "shards")]
    trained_on = {"0.1.0": 18, "0.2.0": 15}[release]
    assert sorted(len(one.read_all()[1]) for one in shards) == [trained_on, 30, 30]
    assert univ_ray.run("muldip", **SETTINGS) == {
        "reference": {"data": before["reference", "data"]}
    }
    assert univ_ray.load_classifier(MODELS[0]).predict(["data/red/0.png"], unknown=True) == ["red"]


def test_indexes_answer(capsys):
    for words in (
        f"--index sparse.parquet --model {MODELS[1]} --concept red",
        f"--index dense.parquet --model {MODELS[2]} --text red",
    ):
        assert main(["search", *words.split(), "--top-k", "3"]) == 0
        assert [row["id"][:3] for row in read_csv(capsys.readouterr().out)] == ["red"] * 3


def test_an_upgraded_folder_keeps_its_networks_through_a_touch_and_its_splits_through_growth(
    ray_session,
):
    def planned():
        stages = job_named("muldip").plan(MuldipSettings(**SETTINGS)).stages()
        table = [stage for stage in stages if stage.kind == "ingest"][-1].samples.table
        return stages, dict(zip(*table.select(["id", "split"]).to_pydict().values(), strict=True))

    univ_ray.run("muldip", **SETTINGS)
    before = planned()[1]
    for file in Path("data").glob("*/*"):
        file.touch()
    assert all(stage.done for stage in planned()[0])
    write(Path("data/red/new.png"), picture("new"))
    assert len(before) == 30
    assert before.items() < planned()[1].items()


@pytest.mark.parametrize("when", ["before", "after"])
def test_weights_that_were_cut_short_before_or_after_the_conversion_are_found(when):
    (file,) = Path("out/stages/train").glob("*/*.safetensors")
    if when == "after":
        convert_store(Location.of("out/stages"))
        assert not find_damaged_files(Location.of(file.parent))
    file.write_bytes(file.read_bytes()[:-1])
    convert_store(Location.of("out/stages"))
    assert find_damaged_files(Location.of(file.parent))
