"""Copies, groups and changes: what a split keeps together, and what never moves it."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from tests.helpers import encoded, feature_file, write
from univ_ray.cli import main
from univ_ray.data import contents, leaks
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.copies import compact_hashes, copy_sets, matches
from univ_ray.data.draws import stratified_choice
from univ_ray.data.layouts import read_samples
from univ_ray.data.settings import DataSettings
from univ_ray.data.splits import for_joint_tuning
from univ_ray.errors import InputError
from univ_ray.migrate import EarlierStore
from univ_ray.storage import Location


def scene(number):
    blotches = np.random.default_rng(number).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((40, 40), Image.Resampling.BICUBIC)


def scenes(root, numbers):
    for number in numbers:
        write(root / "ab"[number % 2] / f"{number}.png", scene(number))
    return root


def target(path, store=None, images=True, **settings):
    catalogue = Catalogue(store and Location.of(store), DataSettings(**settings))
    (samples,) = catalogue.targets([str(path)], 0, images).values()
    catalogue.check()
    if store:
        catalogue.records.save()
    return samples


def splits(samples):
    return dict(zip(samples.table["id"].to_pylist(), samples.splits().tolist(), strict=True))


def sides(samples, group_of):
    found = {}
    for name, split in splits(samples).items():
        found.setdefault(group_of(name), set()).add(split)
    assert set().union(*found.values()) == {"train", "val", "test"}
    return max(map(len, found.values()))


COPIES = {
    "the same bytes": encoded,
    "another format": lambda image: encoded(image, "BMP"),
    "saved again": lambda image: encoded(image, "JPEG", quality=85),
    "resized": lambda image: encoded(image.resize((100, 100)), "JPEG"),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_stay_on_one_side(how, tmp_path):
    for number in range(60):
        copy = scenes(tmp_path, [number]) / "ab"[number % 2] / f"{number}.copy.jpg"
        write(copy, COPIES[how](scene(number)))
    samples = target(tmp_path)
    assert sides(samples, lambda name: name.partition(".")[0]) == 1
    assert "Copies or near copies of other images: 60." in samples.notes


def test_copies_in_given_splits_are_counted_and_clashing_labels_named(tmp_path, capsys):
    scenes(tmp_path / "train", range(20))
    scenes(tmp_path / "test", range(16, 30))
    write(tmp_path / "train/a/wrong.png", scene(1))
    warnings = " ".join(target(tmp_path).warnings)
    assert "4 of its 14 test images are copies" in warnings
    assert "It has 1 picture under different labels" in warnings
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [len(found[kind]) for kind in ("copies", "duplicates", "conflicts")] == [5, 4, 1]


def test_a_source_leaves_out_a_targets_test_images_wherever_they_lie(tmp_path):
    scenes(tmp_path / "target/train", range(10))
    scenes(tmp_path / "target/val", range(10, 12))
    scenes(tmp_path / "target/test", range(12, 16))
    source = scenes(tmp_path / "source", [*range(20, 40), 0, 12])
    write(source / "a/small.jpg", COPIES["resized"](scene(13)))
    (source / "a/link.png").symlink_to(tmp_path / "target/test/a/14.png")
    for role in (Catalogue().source, Catalogue().examples):
        kept = role(str(source), 0, [str(tmp_path / "target")]).table["id"].to_pylist()
        assert sorted(int(name[2:-4]) for name in kept) == [0, *range(20, 40)]


@pytest.mark.parametrize(
    ("header", "settings"),
    [
        ("path,label,group", {}),
        ("Path,Label,Patient ID", {}),
        ("path,label,site", {"group_column": "Site"}),
        ("path,label,remark", {"group_pattern": r"(\d+)\d\.png"}),
    ],
)
def test_a_group_stays_on_one_side(header, settings, tmp_path):
    scenes(tmp_path, range(10, 200))
    rows = (f"{'ab'[n % 2]}/{n}.png,{'ab'[n % 2]},{n // 10}\n" for n in range(10, 200))
    samples = target(write(tmp_path / "m.csv", f"{header}\n{''.join(rows)}"), **settings)
    assert sides(samples, lambda name: name[2:-5]) == 1
    assert "Its images lie in 19 groups." in samples.notes


def test_ready_features_have_groups_too(tmp_path):
    file = feature_file(tmp_path / "f.parquet", split=["train"] * 900, group=np.arange(900) // 9)
    assert sides(target(file, images=False), lambda name: int(name[4:]) // 9) == 1


def test_a_column_of_kinds_of_class_is_no_group_and_a_mistyped_one_is_refused(tmp_path):
    scenes(tmp_path, range(40))
    rows = "".join(f"{'ab'[n % 2]}/{n}.png,{'ab'[n % 2]},{'xy'[n % 2]}\n" for n in range(40))
    file = write(tmp_path / "m.csv", f"path,label,group\n{rows}")
    assert "passed over" in target(file).notes[0]
    with pytest.raises(InputError, match="group_column=grup: it puts no image in a group"):
        target(file, group_column="grup")
    with pytest.raises(InputError, match="nor in one group"):
        target(file, group_column="group")


def test_a_fold_keeps_groups_whole_and_every_class_a_row():
    strata, groups = np.append(np.arange(60) % 2, 2), np.append(np.arange(60) // 3, 0)
    for seed in range(20):
        chosen = stratified_choice(strata, 0.5, np.random.default_rng(seed), groups)
        assert not set(groups[chosen]) & set(groups[~chosen])
        assert chosen.any()
        assert set(strata[~chosen]) == {0, 1, 2}


def test_classes_too_small_to_test_are_named(tmp_path):
    write(scenes(tmp_path, range(200)) / "rare/0.png", scene(999))
    (warning,) = target(tmp_path).warnings
    assert warning.startswith("It has no test image of 1 of its 3 classes")
    assert "'rare'" in warning


def test_no_split_moves_when_others_come_or_go(tmp_path):
    before = splits(target(scenes(tmp_path, range(300))))
    assert 70 < list(before.values()).count("test") < 110
    for number in range(0, 100, 2):
        (tmp_path / f"a/{number}.png").unlink()
    after = splits(target(scenes(tmp_path, range(300, 350))))
    assert all(after.get(name, split) == split for name, split in before.items())


def test_the_store_holds_a_split_in_tiny_classes_and_when_a_near_copy_comes(tmp_path):
    data, store = scenes(tmp_path / "data", range(6)), tmp_path / "store"
    before = splits(target(data, store))
    for number in range(6):
        write(data / "ab"[number % 2] / f"{number}.jpg", COPIES["resized"](scene(number)))
    scenes(data, range(6, 60))
    assert before.items() < splits(target(data, store)).items()
    assert not before.items() < splits(target(data)).items()


def test_a_second_run_keeps_the_splits_where_test_images_have_copies_in_train(tmp_path):
    data, store = tmp_path / "data", tmp_path / "store"
    scenes(data / "train", range(60))
    scenes(data / "test", range(30, 70))
    first = target(data, store)
    assert target(data, store).fingerprint == first.fingerprint


def test_the_key_follows_the_content_and_an_unchanged_set_is_not_read_again(tmp_path, monkeypatch):
    for folder, first in (("one", 0), ("other", 100)):
        for number in range(20):
            content = encoded(scene(first + number), "BMP")
            os.utime(write(tmp_path / folder / "ab"[number % 2] / f"{number}.bmp", content), (1, 1))
    key = target(tmp_path / "one").fingerprint
    assert target(tmp_path / "other").fingerprint != key
    copy = shutil.copytree(tmp_path / "one", tmp_path / "copy", copy_function=shutil.copy)
    assert target(copy).fingerprint == key

    read, look = [], contents._scan_image
    monkeypatch.setattr(contents, "_scan_image", lambda *given: read.append(1) or look(*given))
    write(copy / "a/0.bmp", encoded(scene(7000), "BMP"))
    assert target(copy).fingerprint != key
    assert len(read) == 1


def test_real_pictures_are_rarely_taken_for_copies(real_data):
    samples = read_samples(str(real_data / "eurosat"))
    samples = contents.scan_files(replace(samples, table=samples.table.take(np.arange(0, 3000, 5))))
    assert len(set(copy_sets(samples))) > 0.99 * len(samples)


ALTERED = {
    "mirrored": lambda image: encoded(ImageOps.mirror(image), "JPEG"),
    "on its side": lambda image: encoded(image.rotate(90)),
    "darker": lambda image: encoded(image.point(lambda value: 0.7 * value)),
}


@pytest.mark.parametrize("how", COPIES | ALTERED)
def test_compact_hashes_know_an_image_again(how, tmp_path):
    hashes = compact_hashes(target(scenes(tmp_path / "trained", range(40))).table)
    assert hashes.nbytes == 28 * 40
    for number in range(30, 70):
        copy = (COPIES | ALTERED)[how](scene(number))
        write(tmp_path / "new" / "ab"[number % 2] / f"{number}.jpg", copy)
    table = target(tmp_path / "new").table
    known = table["id"].filter(matches(table, hashes)).to_pylist()
    assert sorted(int(name[2:-4]) for name in known) == list(range(30, 40))
    assert not matches(table, hashes[:0]).any()


def patients(root, numbers):
    """Write a manifest in which the last digit of a scene's number is its frame."""
    rows = (f"{'ab'[n % 2]}/{n}.png,{'ab'[n % 2]},p{n // 10}\n" for n in numbers)
    return str(write(scenes(root, numbers) / "m.csv", f"path,label,patient\n{''.join(rows)}"))


def test_a_source_leaves_out_other_images_of_a_targets_held_out_patients(tmp_path):
    scored = patients(tmp_path / "target", [n for n in range(200) if n % 10 < 2])
    source = patients(tmp_path / "source", [n for n in range(200) if n % 10 > 7])
    table = target(scored).table.to_pydict()
    pairs = zip(table["group_name"], table["split"], strict=True)
    kept = Catalogue().examples(source, 0, [scored]).table["group_name"].to_pylist()
    assert set(kept) == {name for name, split in pairs if split == "train"}


def test_a_saved_model_is_not_scored_on_other_images_of_its_patients(tmp_path):
    trained = target(patients(tmp_path / "trained", [n for n in range(100) if n % 10 < 2])).table
    write(
        tmp_path / "model" / leaks.TRAINING_IMAGES_FILE, leaks.training_images_file([trained], [])
    )
    new = target(patients(tmp_path / "new", [n for n in range(50, 200) if n % 10 > 7]))
    table = leaks.exclude_training_images(new, [str(tmp_path / "model")]).table
    marked = table["group_name"].filter(leaks.trained_on(table)).to_pylist()
    assert set(marked) == {"p5", "p6", "p7", "p8", "p9"}


def test_one_image_that_was_trained_on_takes_its_whole_group_out_of_the_scores(tmp_path):
    table = target(patients(tmp_path / "target", [n for n in range(200) if n % 10 < 2])).table
    row = table["split"].to_pylist().index("test")
    ungrouped = (
        table.slice(row, 1).select(["content", "picture"]).rename_columns(["content", "group"])
    )
    leaked = leaks.leaked(leaks.with_trained_on(table, [ungrouped]))
    assert table["group_name"].filter(leaked).to_pylist() == [table["group_name"][row].as_py()] * 2


def test_no_target_is_tuned_on_what_another_is_tested_on(tmp_path):
    for split, first, second in (("train", range(8), range(8, 16)), ("val", [20, 21], [22, 23])):
        scenes(tmp_path / "first" / split, first)
        scenes(tmp_path / "second" / split, second)
    scenes(tmp_path / "first/test", [30, 31])
    scenes(tmp_path / "second/test", [0, 1])
    targets = {name: target(tmp_path / name) for name in ("first", "second")}
    tuned = for_joint_tuning(targets)
    moved = {"train/a/0.png": "val", "train/b/1.png": "val"}
    assert splits(tuned["first"]) == splits(targets["first"]) | moved
    assert tuned["second"] is targets["second"]


def test_a_file_that_has_gone_since_the_first_release_is_a_change(tmp_path):
    today = pa.table({"id": ["a.png"], "content": [1], "stamp": [""]})
    store = EarlierStore(Location.of(tmp_path), {}, set())
    assert not store._same_images("key", today.select(["id"]), today)
