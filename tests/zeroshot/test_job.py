from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import read_csv, scores, write
from univ_ray.cli import main

RNG = np.random.default_rng(0)
VECTORS, MIXING = RNG.random((25, 6)), RNG.normal(size=(6, 16))
NAMES = [f"kind {letter}" for letter in "abcdefghijklmnopqrstuvwxy"]


def features(path, labels, seed=0):
    rows = VECTORS[labels] @ MIXING + 0.2 * np.random.default_rng(seed).normal(
        size=(len(labels), 16)
    )
    ids = [f"{seed} {index}" for index in range(len(labels))]
    path.parent.mkdir(exist_ok=True)
    pq.write_table(
        pa.table({"id": ids, "label": np.array(NAMES)[labels], "features": list(rows)}), path
    )
    return str(path)


def attributes(path, classes, columns=range(6)):
    rows = [["class", *(f"a{c}" for c in columns)]]
    rows += [[NAMES[n], *(str(VECTORS[n, c]) for c in columns)] for n in classes]
    return write(path, "".join(",".join(row) + "\n" for row in rows))


def run(root, unseen_labels, *settings):
    """Classes 0 to 19 are seen, 20 to 23 unseen, and 24 is in no file."""
    features(root / "data/seen.parquet", np.arange(600) % 20)
    features(root / "data/unseen.parquet", unseen_labels, seed=len(unseen_labels))
    table = attributes(root / "a.csv", np.random.default_rng(0).permutation(24))
    unseen = write(root / "unseen.txt", "\n".join(NAMES[20:24]))
    files = f"attributes={table}", f"unseen={unseen}"
    arguments = ["--target", str(root / "data"), "--out", str(root / "out"), "embedding.epochs=10"]
    assert main(["zeroshot", *arguments, *files, *settings]) == 0
    return root / "out"


@pytest.fixture(scope="module")
def job(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("zeroshot")
    out = run(root, 20 + np.arange(160) % 4, "methods=[ale,identity]", "shots=[1,8]", "draws=1")
    return SimpleNamespace(root=root, out=out, model=str(out / "models/ale"))


def test_side_information_is_what_recognises_unseen_classes(job):
    found = scores(job.out)
    assert found["ale", "data"] > 80 > 50 > found["identity", "data"]
    assert found["ale", "data generalised"] > 50 > found["identity", "data generalised"]
    assert found["identity", "data 8-shot"] > 80
    every = {
        r["metric"]: float(r["score"])
        for r in read_csv(job.out / "seeds.csv")
        if r["method"] == "ale"
    }
    seen, unseen = every["seen_accuracy"], every["unseen_accuracy"]
    assert every["harmonic_mean"] == pytest.approx(2 * seen * unseen / (seen + unseen), abs=1e-3)
    assert every["attribute_auc"] > 70
    assert "by shots" in (job.out / "report.html").read_text("utf-8")


def test_no_unseen_image_or_label_affects_the_fit_or_its_calibration(job, tmp_path):
    other = run(tmp_path, 20 + np.random.default_rng(0).permutation(90) % 4, "methods=ale")
    for probe in ("models/ale/probe-0.safetensors", "models/ale/probe-1.safetensors"):
        assert (other / probe).read_bytes() == (job.out / probe).read_bytes()


def test_validation_reads_seen_classes_only(job, tmp_path):
    settings = "methods=ale", "score_on=val", "generalised=false"
    found = [scores(run(tmp_path, 20 + np.arange(count) % 4, *settings)) for count in (40, 50)]
    assert found[0] == found[1]
    assert 60 < found[0]["ale", "data"] < 100


def test_a_class_is_added_from_its_attributes_and_then_predicted(job, tmp_path, capsys):
    row, new = attributes(tmp_path / "new.csv", [24], [5, 3, 1, 0, 2, 4]), str(tmp_path / "model")
    assert main(["add-classes", "--model", job.model, "--attributes", str(row), "--out", new]) == 0
    assert main(["add-classes", "--model", new, "--attributes", str(row), "--out", new + "2"]) == 2
    assert "twice" in capsys.readouterr().err
    rows = features(tmp_path / "rows.parquet", np.repeat([24, 21], 10))
    assert main(["predict", "--model", new, "--target", "data", "--top-k", "1", rows]) == 0
    found = np.array([row["label"] for row in read_csv(capsys.readouterr().out)])
    assert np.mean(found == np.repeat([NAMES[24], NAMES[21]], 10)) >= 0.8
