"""`fit` under a limit on latency or size: its timings, its students and what they learn from."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import univ_ray
from tests.helpers import WEAVES, download, picture, read_csv, stages, weave_folders
from univ_ray.cli import main
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.unlabelled import read_unlabelled
from univ_ray.models.int8 import open_session
from univ_ray.models.network import Network
from univ_ray.models.spec import NetworkSpec, default_view
from univ_ray.storage import Location


def fit(*words):
    return main(["fit", *map(str, words), "resources.threads=1"])


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The teacher is the student's twin with a wide last layer, and so a far larger file."""
    root = tmp_path_factory.mktemp("limit")
    student = download(root / "student")
    small = Network.load(Location.of(student))
    large = Network(NetworkSpec(backbone="small", view=default_view(32), neck=4000))
    large.backbone.load_state_dict(small.backbone.state_dict())
    (root / "large").mkdir()
    large.save(Location.of(root / "large"))
    every = weave_folders(root / "weaves", WEAVES, 70)
    (root / "archive").mkdir()
    for number, file in enumerate(f for c in WEAVES for f in sorted((every / c).iterdir())[10:]):
        file.rename(root / "archive" / f"{number}.png")
    megabytes = sum(w.nbytes for w in small.state_dict().values()) / 1e6
    return SimpleNamespace(
        job=[every, "--model", root / "large", f"students={student}"],
        labelled=every,
        archive=root / "archive",
        max_mb=megabytes + 0.5,
    )


def test_a_student_learns_from_the_teacher_and_its_export_meets_the_limit(no_ray, data, tmp_path):
    out = tmp_path / "out"
    job = [*data.job, "--unlabelled", data.archive, "--max-mb", data.max_mb, "--out", out]
    assert fit(*job, "--minutes", 600) == 0
    rows = read_csv(out / "candidates.csv")
    assert all(("over the limit" in r["note"]) == ("large" in r["candidate"]) for r in rows)
    assert sum("taught on 240 unlabelled images" in row["candidate"] for row in rows) == 2
    (training,) = stages(out, "train").values()
    assert training["inputs"]["teachers"] == 1  # There is time to ask it about each crop.
    losses = [point["loss"] for point in training["result"]["curve"]]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])

    summary = summary_of(out)
    target = summary["targets"]["weaves"]
    assert (target["labels"], target["tuned_on"]) == (40, 0)
    file = tmp_path / "m.onnx"
    assert main(["export", "--model", str(out), "--out", str(file)]) == 0
    assert 0.9 * summary["mb"] < file.stat().st_size / 1e6 < 1.01 * summary["mb"] < data.max_mb
    assert "the limit of" in (out / "report.html").read_text()

    before = stages(out)
    assert fit(*job, "--minutes", 600) == 0
    assert stages(out).keys() == before.keys()


def test_without_unlabelled_images_it_trains_on_labelled_ones_and_is_scored_on_others(
    no_ray, data, tmp_path
):
    many = weave_folders(tmp_path / "many", WEAVES, 90)
    job = [many, *data.job[1:], "--max-mb", data.max_mb, "--out", (out := tmp_path / "out")]
    assert fit(*job, "--minutes", 600, "trials=0", "finetune.epochs=2") == 0
    trained = [
        r for r in read_csv(out / "candidates.csv") if "teacher's features" in r["candidate"]
    ]
    assert len(trained) == 1
    tuned_on = summary_of(out)["targets"]["many"]["tuned_on"]
    scored = {len(stage["result"]["ids"]) for stage in stages(out, "cv").values()}
    assert scored == {360, 360 - tuned_on}


def test_a_student_in_int8_is_saved_and_exported_so(no_ray, data, tmp_path, monkeypatch):
    monkeypatch.setattr("univ_ray.models.int8.LEAST_AGREEMENT", 0.5)
    max_mb, out = data.max_mb / 2, tmp_path / "out"
    assert fit(*data.job, "--max-mb", max_mb, "--out", out) == 0
    file = tmp_path / "m.onnx"
    assert main(["export", "--model", str(out), "--out", str(file)]) == 0
    assert file.stat().st_size / 1e6 < max_mb
    files = sorted(data.labelled.glob("*/*"))
    session = open_session(file)
    labels = [session.run(["labels"], {"image": np.array(Image.open(f))})[0][0] for f in files]
    assert np.mean(np.array(labels) == univ_ray.load_classifier(out).predict(files)) > 0.8

    assert fit(*data.job, "--out", out) == 0  # A model without the limit replaces it whole.
    assert not (out / summary_of(out)["model"] / "int8.onnx").exists()


def test_a_limit_that_nothing_meets_is_refused_with_the_least(no_ray, data, tmp_path, capsys):
    assert fit(*data.job, "--max-ms", 0.001, "--out", tmp_path) == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "No model meets the limit of 0.001 ms. The least is" in message
    assert not stages(tmp_path, "pass")


def test_the_best_model_is_recommended_if_it_meets_the_limit(no_ray, data, tmp_path):
    assert fit(*data.job, "--max-ms", 1e4, "--unlabelled", data.archive, "--out", tmp_path) == 0
    assert not stages(tmp_path, "teacher")
    assert not (tmp_path / "models/teacher").exists()


def test_the_timing_includes_the_resizing(no_ray, data, tmp_path):
    for side in (32, 3000):
        assert fit(*data.job[:3], "--out", tmp_path / str(side), f"image_size=[{side},{side}]") == 0
    assert summary_of(tmp_path / "3000")["ms"] > 3 * summary_of(tmp_path / "32")["ms"]


def test_copies_and_groups_of_labelled_images_are_left_out_of_the_unlabelled(tmp_path):
    def save(path, key):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(key, side=48, noise=120).save(path)

    for patient in range(24):
        for frame in range(3):
            save(tmp_path / f"set/{'ab'[patient % 2]}/p{patient}_{frame}.png", f"{patient} {frame}")
    archive = tmp_path / "archive"
    for patient in (0, 1, *range(50, 70)):
        for frame in (7, 8):
            save(archive / f"p{patient}_{frame}.png", f"{patient} {frame}")
    shutil.copy(tmp_path / "set/a/p4_0.png", archive / "copy.png")
    Image.open(tmp_path / "set/b/p5_0.png").transpose(0).save(archive / "mirror.png")

    catalogue = Catalogue()
    targets = catalogue.targets([str(tmp_path / "set")], 0)
    kept = read_unlabelled(str(archive), targets, catalogue).table["id"].to_pylist()
    assert sorted(kept) == [f"p{p}_{frame}.png" for p in range(50, 70) for frame in (7, 8)]
