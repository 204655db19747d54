"""A job that is run again, after its data has changed or its files were damaged."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
from PIL import Image

import univ_ray
from tests.helpers import (
    COLOURS,
    class_folders,
    picture,
    read_csv,
    scores,
    small_model,
    stages,
    write,
)
from univ_ray.cli import main
from univ_ray.data.shards import fuse
from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.spec import ModelSpec
from univ_ray.storage import Location
from univ_ray.training.stage import Train

pytestmark = pytest.mark.usefixtures("ray_session")


def transfer(root, *more, targets=("data",), model="model", out="out"):
    paths = [root / target for target in targets]
    words = ["transfer", "--model", root / model, "--target", *paths, "--out", root / out, *more]
    return main(list(map(str, words)))


@pytest.fixture(scope="module")
def first(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    class_folders(root / "data", COLOURS, 20, noise=90)
    small_model(root / "model")
    assert transfer(root) == 0
    return root


@pytest.fixture
def root(first, tmp_path):
    """A copy with new dates, as `cp -r` makes it."""
    skipped = shutil.ignore_patterns("mlflow.db", "mlartifacts")
    return shutil.copytree(first, tmp_path / "copy", ignore=skipped, copy_function=shutil.copy)


def by_id(folder):
    tables = (pq.read_table(file).to_pylist() for file in folder.glob("*.parquet"))
    return {row["id"]: row for table in tables for row in table}


def test_a_copy_reuses_every_stage(root, capsys):
    assert transfer(root) == 0
    assert "0 stages to run" in capsys.readouterr().err


def test_new_images_alone_are_read_and_embedded_and_give_what_a_fresh_run_does(root, monkeypatch):
    from univ_ray.data.shards import Codec
    from univ_ray.models.extractor import Extractor

    before = stages(root / "out")
    (root / "data/red/0.png").unlink()
    write(root / "data/blue/broken.png", b"?")
    for number in range(3):
        write(root / f"data/red/new {number}.png", picture(number))
    done = SimpleNamespace(read=[], embedded=[])
    encode, embed = Codec.encode, Extractor.from_pixels
    with monkeypatch.context() as patch:
        patch.setattr(
            "univ_ray.models.features.run_remotely", lambda _, function, *given: function(*given)
        )
        patch.setattr(Codec, "encode", lambda c, file: done.read.append(1) or encode(c, file))
        patch.setattr(Extractor, "from_pixels", lambda e, x: done.embedded.extend(x) or embed(e, x))
        assert transfer(root) == 0
    assert (len(done.read), len(done.embedded)) == (4, 3)

    assert transfer(root, out="fresh") == 0
    for kind, column in (("ingest", "image"), ("features", "features")):
        (ours,) = map(by_id, stages(root / "out", kind).keys() - before.keys())
        (theirs,) = map(by_id, stages(root / "fresh", kind))
        assert ours.keys() == theirs.keys()
        for name, row in ours.items():
            assert row.pop(column) == pytest.approx(theirs[name].pop(column), abs=0.01)
            assert row == theirs[name]


def test_cut_weights_and_zeroed_features_are_made_again(root, capsys):
    (weights,) = root.glob("out/stages/import/*/*.safetensors")
    (shard,) = root.glob("out/stages/features/*/train-*")
    good = weights.read_bytes(), shard.read_bytes()
    weights.write_bytes(good[0][:1000])
    shard.write_bytes(good[1][:5000] + bytes(500) + good[1][5500:])
    assert transfer(root, "probe.protocol=logistic") == 0
    assert capsys.readouterr().err.count("is damaged") == 2
    assert (weights.read_bytes(), shard.read_bytes()) == good
    assert (root / "out/models/model/network-0.safetensors").read_bytes() == good[0]


def test_a_failed_write_leaves_the_model_whole(root, monkeypatch):
    def contents():
        return {file.name: file.read_bytes() for file in (root / "out/models/model").iterdir()}

    def full(*_):
        raise OSError("No space left on device")

    before = contents()
    monkeypatch.setattr(ModelSpec, "write", full)
    assert transfer(root, "probe.lam=0.5") == 1
    assert contents() == before


def test_other_targets_probes_stay_as_long_as_the_network_does(root, capsys):
    saved = Location.of(root / "out/models/model")
    class_folders(root / "shops", ["red", "blue"], 12)
    assert transfer(root, targets=["shops"]) == 0
    assert ModelSpec.read(saved).probes == ["data", "shops"]
    assert [len(Classifier.load(saved / f"probe-{n}.safetensors").classes) for n in (0, 1)] == [
        6,
        2,
    ]

    change_a_weight(root / "model", 0.5)
    before = stages(root / "out")
    assert transfer(root, targets=["shops"]) == 2
    assert "its classifiers for 'data' would be lost" in capsys.readouterr().err
    assert (ModelSpec.read(saved).probes, stages(root / "out")) == (["data", "shops"], before)
    assert transfer(root, targets=["shops", "data"]) == 0


def change_a_weight(model, value):
    weights = safetensors.torch.load((model / "network-0.safetensors").read_bytes())
    weights["backbone.0.weight"].view(-1)[0] = value
    (model / "network-0.safetensors").write_bytes(safetensors.torch.save(weights))


@pytest.mark.parametrize(
    ("value", "status", "cause"),
    [(np.nan, 2, "model: its weights 'backbone.0.weight'"), (3e38, 1, "by model failed: the feat")],
)
def test_a_model_that_is_not_finite_fails_by_name(root, capsys, value, status, cause):
    change_a_weight(root / "model", value)
    assert transfer(root, "probe.protocol=knn") == status
    assert cause in capsys.readouterr().err


def test_a_diverged_training_fails_and_a_damaged_one_takes_its_scores_along(
    root, capsys, monkeypatch
):
    monkeypatch.setattr(Train, "needs_trainer", lambda *_: False)
    job = ["muldip", "--source", root / "data", "--target", root / "data", "--out", root / "out"]
    job = [*map(str, job), "image_size=16", "train.epochs=2", "methods=[]"]
    assert main([*job, "train.learning_rate=100", "train.weight_decay=0"]) == 1
    assert "train original failed: its loss ended at" in capsys.readouterr().err

    assert main(job) == 0
    before = stages(root / "out")
    (weights,) = root.glob("out/stages/train/*/*.safetensors")
    weights.write_bytes(b"")  # It is a hard link, so the saved model is damaged too.
    assert main(job) == 0
    model = root / "out/models/reference"
    assert (model / "network-0.safetensors").samefile(weights)
    assert [file.read_bytes() for file in model.glob("*.damaged-*")] == [b""]
    again = [s["kind"] for path, s in stages(root / "out").items() if before[path] != s]
    assert sorted(again) == ["features", "probe", "train"]


def test_leaked_test_images_are_counted_and_left_out_of_the_score(root, capsys):
    """Labels that say nothing of the pictures can only be remembered."""
    for number in range(120):
        image, label = picture(number, "grey", noise=60), "ab"[number % 2]
        for split in ["train", "test"] if number < 40 else [["train", "test"][number >= 80]]:
            write(root / "noise" / split / label / f"{number}.png", image)
    write(root / "noise/val/a/0.png", picture("val"))
    assert transfer(root, "probe.protocol=knn", targets=["noise"]) == 0
    tested = pq.read_table(root / "out/predictions.parquet")["id"].to_pylist()
    assert sorted(int(Path(name).stem) for name in tested) == list(range(80, 120))
    assert 25 < scores(root / "out")["model", "noise"] < 70  # With the leaked half it would be 75.
    for text in (capsys.readouterr().out, (root / "out/report.html").read_text()):
        assert "40 of its 80 test images" in text


def test_corrected_test_labels_are_scored_against_both(root):
    for split, count in (("train", 10), ("test", 5)):
        class_folders(root / "given" / split, ["red", "green"], count, noise=10)
    (root / "given/test/red/0.png").rename(root / "given/test/green/red.png")
    fixes = write(root / "fixes.csv", "id,label\ntest/green/red.png,red\n")
    assert transfer(root, f"corrections={fixes}", targets=["given"]) == 0
    found = {row["metric"]: float(row["score"]) for row in read_csv(root / "out/seeds.csv")}
    assert (found["accuracy"], found["accuracy_on_given_labels"]) == (100, 90)


def test_predict_reads_images_as_they_were_scored(root, capsys):
    for file in (root / "data").glob("*/*"):
        twelve_bits = np.asarray(Image.open(file).convert("L"), np.uint16) * 16
        write(root / "deep" / file.relative_to(root / "data"), Image.fromarray(twelve_bits))
    assert transfer(root, "precision=bf16", targets=["deep"], out="deep out") == 0
    assert "black to white over 0 to 4095" in capsys.readouterr().err
    model = root / "deep out/models/model"
    assert univ_ray.load(model)[1](root / "deep/yellow/0.png").mean() > 0.4

    assert main(["predict", "--model", str(model), "--top-k", "1", str(root / "deep")]) == 0
    predicted = {row["id"]: row for row in read_csv(capsys.readouterr().out)}
    (scored,) = map(by_id, stages(root / "deep out", "features"))
    probe = Classifier.load(Location.of(model / "probe-0.safetensors"))
    for name, row in scored.items():
        expected = probe.probabilities(fuse([np.array([row["features"]])], True)).max()
        assert float(predicted[name]["probability"]) == pytest.approx(expected, abs=1e-3)
