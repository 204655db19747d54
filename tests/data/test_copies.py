"""Altered copies are found, different images are not joined, and nothing is searched twice."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.alterations import ALTERATIONS, crop, mix
from tests.data.test_images import as_tiff
from tests.data.test_leaks import sides, target
from tests.helpers import encoded, write
from univ_ray.data import alignment, copies, copy_search, discs
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.contents import scan_files
from univ_ray.data.copies import compact_hashes, copy_sets, matches
from univ_ray.data.demo import _write_characters
from univ_ray.data.layouts import read_samples
from univ_ray.data.scanner import Scanner


def photo(number, size=(96, 72)):
    """Detail at every scale, as in a photograph."""
    rng = np.random.default_rng(number)
    layers = (rng.normal(size=(cells, cells)).astype(np.float32) for cells in (4, 8, 16, 32))
    pixels = sum(np.asarray(Image.fromarray(layer).resize(size)) for layer in layers)
    return Image.fromarray((120 + 22 * pixels).clip(0, 255).astype(np.uint8)).convert("RGB")


def save(root, name, image, label=0):
    return write(root / "ab"[label % 2] / f"{name}.jpg", encoded(image, "JPEG", quality=90))


def sets_in(root, scanner=None):
    """The sets of copies, as the sorted names of their files."""
    samples = scan_files(read_samples(str(root), labelled=False))
    names = np.array([name.rpartition("/")[2][:-4] for name in samples.table["id"].to_pylist()])
    sets = copy_sets(samples, scanner)
    members = (sorted(names[sets == number].tolist()) for number in set(sets))
    return sorted(same for same in members if len(same) > 1)


def with_copies(root, alter, count=8, size=(96, 72), original=lambda image, _: image):
    rng = np.random.default_rng(0)
    for number in range(count):
        save(root, f"{number}", original(photo(number, size), rng), number)
        save(root, f"copy{number}", alter(photo(number, size), rng), number)
    return sorted([f"{number}", f"copy{number}"] for number in range(count))


def fixture_frames(root, numbers):
    """One fixture with sensor noise. The odd frames have a small defect."""
    fixture = np.asarray(photo(0, (96, 96)).convert("L"))
    for number in numbers:
        rng = np.random.default_rng(number)
        pixels = (fixture + rng.normal(0, 2, fixture.shape)).clip(0, 255)
        image = Image.fromarray(pixels.astype(np.uint8))
        if number % 2:
            ImageDraw.Draw(image).circle(rng.integers(4, 92, 2).tolist(), 2, fill=255)
        write(root / "ab"[number % 2] / f"{number}.png", image)
    return root


@pytest.mark.parametrize("size", [(64, 64), (200, 150), (90, 150)])
@pytest.mark.parametrize("how", ALTERATIONS)
def test_an_altered_copy_is_found(how, size, tmp_path):
    expected = with_copies(tmp_path, ALTERATIONS[how], size=size)
    assert sets_in(tmp_path) == expected


@pytest.mark.parametrize("alter", [crop, mix])
def test_two_copies_are_joined_without_their_original(alter, tmp_path):
    expected = with_copies(tmp_path, alter, original=alter)
    assert sets_in(tmp_path) == expected


def test_a_copy_whose_highlights_are_clipped_is_found(tmp_path):
    def with_glints(image, _):
        pixels = np.array(image)
        pixels[20:90:2, 20:120:2] = 250
        return Image.fromarray(pixels)

    def brighten(image, rng):
        return with_glints(image, rng).point(lambda level: 1.4 * level)

    expected = with_copies(tmp_path, brighten, 4, (256, 256), with_glints)
    assert sets_in(tmp_path) == expected


def test_a_search_through_many_cells_finds_them_too(tmp_path, monkeypatch):
    monkeypatch.setattr(discs, "_CELL_SIZE", 2)
    expected = with_copies(tmp_path, mix, 30)
    assert sets_in(tmp_path) == expected


def test_rays_workers_find_the_same(tmp_path, monkeypatch, ray_session):
    for name, value in (("MANY_IMAGES", 1), ("_QUERIES_PER_TASK", 1), ("_PAIRS_PER_TASK", 1)):
        monkeypatch.setattr(copy_search, name, value)
    expected = with_copies(tmp_path, mix, 12)
    assert sets_in(tmp_path, Scanner()) == expected


def test_a_set_augmented_before_the_split_keeps_each_picture_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(120):
        save(tmp_path, number, mix(photo(number % 20), rng), number)
    assert sides(target(tmp_path), lambda name: int(name[2:-4]) % 20) == 1


def test_a_source_leaves_out_altered_copies_of_what_is_scored(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        save(
            tmp_path / "target" / ("train", "val", "test")[number // 4],
            number,
            photo(number),
            number,
        )
    for number in range(30):
        save(tmp_path / "source", number, mix(photo(number), rng), number)
    kept = Catalogue().source(str(tmp_path / "source"), 0, [str(tmp_path / "target")]).table["id"]
    assert sorted(int(name[2:-4]) for name in kept.to_pylist()) == [*range(4), *range(12, 30)]


def test_a_large_set_with_splits_is_searched_from_its_held_out_images(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_MAX_FULL_SEARCH", 1)
    with_copies(tmp_path / "train", crop, 4)
    save(tmp_path / "test", "scored", mix(photo(1), np.random.default_rng(0)), 1)
    samples = scan_files(read_samples(str(tmp_path)))
    sets = dict(zip(samples.table["id"].to_pylist(), copy_sets(samples), strict=True))
    assert sets["test/b/scored.jpg"] == sets["train/b/1.jpg"]
    assert sets["train/a/0.jpg"] != sets["train/a/copy0.jpg"]


def test_only_what_changed_is_searched_again(tmp_path, monkeypatch):
    expected = with_copies(tmp_path, crop)
    assert sets_in(tmp_path) == expected
    read, decode = [], alignment.grey_levels
    monkeypatch.setattr(
        alignment,
        "grey_levels",
        lambda *args, **options: read.append(1) or decode(*args, **options),
    )
    assert sets_in(tmp_path) == expected
    assert not read
    save(tmp_path, "new", ALTERATIONS["mirrored"](photo(0), None))
    assert sets_in(tmp_path) == [["0", "copy0", "new"], *expected[1:]]
    assert 2 <= len(read) <= 3
    (tmp_path / "a/0.jpg").unlink()
    assert sets_in(tmp_path) == [*expected[1:], ["copy0", "new"]]


def test_a_damaged_cache_is_searched_anew(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected = with_copies(tmp_path / "data", crop, 3)
    sets_in(tmp_path / "data")
    (file,) = (tmp_path / "cache").rglob("*.npz")
    file.write_bytes(file.read_bytes()[:200])
    assert sets_in(tmp_path / "data") == expected


def test_frames_of_a_fixed_camera_are_different_images(tmp_path):
    samples = target(fixture_frames(tmp_path / "old", range(40)))
    assert len(set(samples.table["group"].to_pylist())) == 40
    new = target(fixture_frames(tmp_path / "new", range(38, 60))).table
    known = new["id"].filter(matches(new, compact_hashes(samples.table)))
    assert known.to_pylist() == ["a/38.png", "b/39.png"]


def test_a_true_copy_is_found_among_parts_with_small_defects(tmp_path):
    fixture_frames(tmp_path, range(1, 24, 2))
    save(tmp_path, "again", Image.open(tmp_path / "b/5.png").resize((72, 72)))
    assert sets_in(tmp_path) == [["5", "again"]]


def test_simple_pictures_are_not_chained(tmp_path):
    _write_characters("Oo", 48, tmp_path)
    for number in range(20):
        wave = np.sin(np.arange(64) * (0.45 + number / 200) + number) > 0
        stripes = Image.fromarray(np.tile(40 + 170 * wave, (64, 1)).astype(np.uint8))
        write(tmp_path / f"stripes/{number}.png", stripes.rotate(90 * number))
        write(tmp_path / f"flat/{number}.png", Image.new("L", (64, 64), 12 * number))
    assert sets_in(tmp_path) == []


def test_a_copy_is_found_among_files_of_many_bands(tmp_path):
    for number in range(12):
        bands = np.stack([np.asarray(photo(number))[..., 0]] * 5)
        for name, planes in ((f"{number}", bands), (f"{number}m", bands[..., ::-1])):
            write(tmp_path / "ab"[number % 2] / f"{name}.tif", as_tiff(planes))
    samples = target(tmp_path, bands=[4, 3, 2], group_column="none")
    assert len(np.unique(samples.table["picture"])) == 12
