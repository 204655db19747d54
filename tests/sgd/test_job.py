import numpy as np
import pyarrow.parquet as pq
import pytest

import univ_ray
from tests.helpers import class_folders, feature_file, read_csv, scores, stages
from univ_ray.cli import main
from univ_ray.data import shards
from univ_ray.linear import LinearProbe

pytestmark = pytest.mark.usefixtures("ray_session")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 250 * 16 * 4)
    return feature_file(tmp_path / "rows.parquet", rows=3000)


def best_possible(file):
    table = pq.read_table(file)
    features, labels = np.stack(table["features"].to_numpy()), table["label"].to_numpy()
    return 100 * LinearProbe().fit(features[:2000], labels[:2000]).score(
        features[2000:], labels[2000:]
    )


def test_objectives_and_codes_on_ready_features_and_prediction(file, tmp_path, capsys):
    out, methods = tmp_path / "out", "methods=[svm,w-ovr:rho=0.3,war,war:pq=2]"
    assert main(["linear", "--target", str(file), "--out", str(out), methods]) == 0
    assert list(scores(out).values()) == pytest.approx([best_possible(file)] * 4, abs=4)
    sizes = [
        stage["result"]["details"]["bytes_per_row"] for stage in stages(out, "descent").values()
    ]
    assert sorted(sizes) == [8, 64, 64]

    capsys.readouterr()
    assert main(["predict", "--model", str(out / "models/war"), str(file), "--top-k", "1"]) == 0
    labels = [row["label"] for row in read_csv(capsys.readouterr().out)]
    right = np.array(labels) == pq.read_table(file)["label"].to_numpy()
    assert 100 * right[2000:].mean() == pytest.approx(scores(out)["war", "rows"], abs=0.11)
    with pytest.raises(ValueError, match="cannot read images"):
        univ_ray.load(out / "models/war")


def test_two_workers_learn_from_streamed_shards(file, tmp_path):
    settings = ["methods=mul", "resources.workers=2", "resources.hold_gb=0", "probe.epochs=2"]
    assert main(["linear", "--target", str(file), "--out", str(tmp_path), *settings]) == 0
    (stage,) = stages(tmp_path, "descent").values()
    assert stage["result"]["workers"] == 2
    assert scores(tmp_path)["mul", "rows"] == pytest.approx(best_possible(file), abs=3)


def test_descriptors_are_models_like_any_other(tmp_path):
    images, out = class_folders(tmp_path / "images", ["red", "blue", "pink"], 12), tmp_path / "out"
    models = ["fisher:words=2:size=24:dimensions=8", "bow:words=8:size=24:dimensions=8"]
    arguments = ["--model", *models, "--target", str(images), "--out", str(out)]
    assert main(["linear", *arguments, "methods=w-ovr", "score_on=val"]) == 0
    assert len(scores(out)) == 2
    assert min(scores(out).values()) > 80
    assert univ_ray.load(out / "models" / models[0] / "w-ovr")[0].width == 2 * 2 * 8 * 4 * 2
