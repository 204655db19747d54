"""`predict` and `embed` over many files: on Ray, resumed, and from a compressed tar."""

import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile

import univ_ray
from tests.export.conftest import CLASSES, save_classifier
from tests.helpers import class_folders, picture, read_csv, write
from univ_ray.data import reading
from univ_ray.evaluation.calibration import Calibration
from univ_ray.jobs import inference
from univ_ray.models.extractor import Extractor
from univ_ray.runtime.plan import ON_THE_DRIVER


@pytest.fixture(scope="module")
def model(network, tmp_path_factory):
    calibration = Calibration(3.0, -0.5, [0.4, 0.5, 0.6])
    return save_classifier(tmp_path_factory.mktemp("model"), network, calibration)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Thirty images and a broken file, which are read eight at a time."""
    monkeypatch.setattr(inference, "IMAGES_AT_ONCE", 8)
    monkeypatch.setattr(inference, "plan_in_process", lambda *_, **__: ON_THE_DRIVER)
    write(tmp_path / "photos/green/broken.png", b"?")
    return class_folders(tmp_path / "photos", CLASSES, 10)


def assert_same_rows(file, other):
    ours, theirs = (pq.read_table(path).to_pydict() for path in (file, other))
    for name in ours.keys() & {"probability", "features"}:
        np.testing.assert_allclose(ours.pop(name), theirs.pop(name), atol=1e-4)
    assert ours == theirs


def test_files_hold_what_is_printed_and_what_python_gives(model, photos, run, tmp_path):
    write(photos / "black.png", picture("black").point(lambda _: 3))
    given = ["predict", "--model", model, "--top-k", "2", "--unknown", photos]
    printed = run(*given)
    assert "skipped green/broken.png" in printed.err
    assert not run(*given, "--out", tmp_path / "p.csv").out
    assert (tmp_path / "p.csv").read_text() == printed.out
    run(*given, "--out", tmp_path / "p.parquet")
    declined, *rows = pq.read_table(tmp_path / "p.parquet").to_pylist()
    assert list(declined.values()) == ["black.png", 1, "unknown", None, None]
    assert list(read_csv(printed.out)[0].values()) == ["black.png", "1", "unknown", "", ""]

    classifier = univ_ray.load_classifier(model)
    rows = [row for row in rows if row["label"] != "unknown"]
    assert len(rows) > 40 and [row["rank"] for row in rows] == [1, 2] * (len(rows) // 2)
    files = [photos / row["id"] for row in rows]
    expected = zip(classifier.predict(files), classifier.predict_proba(files), strict=True)
    for row, (labels, probabilities) in zip(rows, expected, strict=True):
        place = CLASSES.index(row["label"])
        assert place == np.argsort(-probabilities)[row["rank"] - 1]
        assert row["probability"] == pytest.approx(probabilities[place], abs=1e-4)
        assert row["present"] == (row["label"] in labels)

    mine = write(tmp_path / "mine.csv", "mine")
    for out, cause in ((mine, "not replaced"), (photos / "p.csv", "among"), ("p.txt", ".csv")):
        assert cause in run(*given, "--out", out, status=2).err


@pytest.mark.parametrize("command", [["predict"], ["embed", "precision=fp32"]])
def test_an_interrupted_run_goes_on(command, model, photos, run, tmp_path, monkeypatch):
    given = [*command, "--model", model, photos, "--out"]
    computed, embed = [], Extractor.embed

    def embed_until_interrupted(self, images):
        computed.append(len(images[0]))
        if len(computed) == 3:
            raise KeyboardInterrupt
        return embed(self, images)

    monkeypatch.setattr(Extractor, "embed", embed_until_interrupted)
    out = tmp_path / "out/rows.parquet"
    run(*given, out, status=130)
    assert (computed, out.exists()) == ([8, 8, 7], False)
    write(photos / "blue/0.png", picture("changed", "red", side=25))
    (photos / "blue/1.png").unlink()
    assert "after the 14 images" in run(*given, out).err
    assert sum(computed[3:]) == 29 - 14
    assert not list(out.parent.glob("*.unfinished"))

    run(*given, tmp_path / "whole.parquet")
    for file in (out, tmp_path / "whole.parquet"):
        pq.write_table(pq.read_table(file).sort_by("id"), file)
    assert_same_rows(out, tmp_path / "whole.parquet")


def fill_the_disk(*_, **__):
    raise OSError("No space left on device")


def test_rows_of_other_settings_are_not_resumed(model, photos, run, tmp_path, monkeypatch):
    given = ["predict", "--model", model, photos, "--out", tmp_path / "p.parquet", "--top-k"]
    with monkeypatch.context() as patch:
        patch.setattr("univ_ray.tools.predict.check_unreadable", fill_the_disk)
        run(*given, "1", status=1)
    assert list(tmp_path.glob(".p.parquet.unfinished/*"))
    run(*given, "2")
    assert len(pq.read_table(tmp_path / "p.parquet")) == 60


def write_tar(file, photos):
    with tarfile.open(file, "w:gz") as tar:
        for image in sorted(photos.glob("*/?.png")):
            tar.add(image, f"{image.parent.name}-{image.name}")
    return file


def test_a_compressed_tar_is_read_in_one_pass(model, photos, run, tmp_path, monkeypatch):
    tar, passes, read = write_tar(tmp_path / "photos.tar.gz", photos), [], reading.tar_images
    monkeypatch.setattr(reading, "tar_images", lambda *given: passes.append(1) or read(*given))
    rows = read_csv(run("predict", "--model", model, "--top-k", "1", tar).out)
    assert len(passes) == 1
    assert len(rows) == 30 and all(f"#{row['label']}-" in row["id"] for row in rows)


def test_ray_gives_the_same_rows(ray_session, model, photos, run, tmp_path, monkeypatch):
    paths = [photos, write_tar(tmp_path / "photos.tar.gz", photos)]
    run("predict", "--model", model, *paths, "--out", tmp_path / "here.parquet")
    monkeypatch.setattr(inference, "SMALL_COST", 1)
    monkeypatch.setitem(inference._TASK_AND_STEP, "cpu", (16, 4))
    monkeypatch.setattr(Extractor, "embed", lambda *_: pytest.fail("It ran in this process."))
    on_ray = ["--out", tmp_path / "ray.parquet", "resources.concurrent=1", "resources.threads=1"]
    assert "skipped" in run("predict", "--model", model, *paths, *on_ray).err
    assert len(pq.read_table(tmp_path / "ray.parquet")) == 3 * 60
    assert_same_rows(tmp_path / "ray.parquet", tmp_path / "here.parquet")


def test_a_saved_model_takes_bands(model, run, tmp_path):
    blue_to_red = np.asarray(picture("red", "red"))[:, :, [2, 2, 2, 1, 0]]
    tifffile.imwrite(tmp_path / "a.tif", blue_to_red, photometric="minisblack", planarconfig=1)
    given = ["predict", "--model", model, "--top-k", "1", tmp_path / "a.tif"]
    assert "bands=" in run(*given, status=2).err
    assert read_csv(run(*given, "bands=[5,4,3]").out)[0]["label"] == "red"
    assert read_csv(run(*given, "bands=[3,4,5]").out)[0]["label"] == "blue"
