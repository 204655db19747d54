"""What changes for a large data set, shown on small ones by lowering the limits."""

import shutil
import time

import numpy as np
import pyarrow as pa
from PIL import Image

from tests.helpers import COLOURS, class_folders
from univ_ray.data import catalogue, contents, splits
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.samples import INDICES, Samples
from univ_ray.storage import Location


def test_a_slow_first_scan_says_what_it_does_and_shows_its_progress(tmp_path, monkeypatch, capsys):
    scan = contents._scan
    monkeypatch.setattr(contents, "_scan", lambda *given: time.sleep(0.1) or scan(*given))
    monkeypatch.setattr(contents, "_IMAGES_AT_ONCE", 6)
    monkeypatch.setattr("univ_ray.data.scanner._QUIET_SECONDS", 0.01)
    monkeypatch.setattr("univ_ray.terminal._PLAIN_LINE_SECONDS", 0)
    Catalogue().targets([str(class_folders(tmp_path / "photos", COLOURS, 4))], 0)
    said = capsys.readouterr().err
    assert "Scanning the 24 images of photos" in said
    assert all(f"scan photos {percent}%" in said for percent in (0, 25, 100))


def test_a_large_target_holds_no_sketches_and_still_finds_its_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "MANY_IMAGES", 10)
    target = class_folders(tmp_path / "target", ["red", "green"], 10)
    source = class_folders(tmp_path / "source", ["blue", "yellow"], 5)
    (samples,) = (reader := Catalogue()).targets([str(target)], 0).values()
    assert "sketch" not in samples.table.column_names
    tested, trained = (
        samples.table["id"].filter(samples.splits() == s)[0] for s in ("test", "train")
    )
    Image.open(target / tested.as_py()).save(source / "blue/tested.bmp")
    shutil.copy(target / trained.as_py(), source / "blue/trained.png")
    kept = reader.examples(str(source), 0, [str(target)]).table["id"].to_pylist()
    assert "blue/trained.png" in kept and "blue/tested.bmp" not in kept


def test_a_large_target_holds_out_few_images_from_tuning_but_several_of_every_class():
    labels = np.repeat(np.arange(21), [50_000, *[60] * 20])
    hashes = np.random.default_rng(0).integers(2**63, size=len(labels), dtype=np.uint64)
    given = np.where(np.arange(len(labels)) % 100, "train", "test")
    columns = {"labels": pa.array(labels[:, None].tolist(), INDICES), "split": given}
    table = pa.table(columns | {"content": hashes, "group": hashes})
    samples = Samples(Location.of("."), table, tuple(map(str, range(21))), "single-label")
    with_test, without = splits.as_target(samples, 0, True), splits.as_cross_validated(samples, 0)
    for split, usual in ((with_test, 10), (without, 18)):
        held_out = np.bincount(labels[split.splits() == "val"])
        assert 4700 < held_out[0] < 5300
        assert held_out[1:].min() >= 3 and abs(held_out[1:].mean() - usual) < 2.5
    assert np.mean(splits.as_target(samples, 0).splits() == "val") > 0.19
