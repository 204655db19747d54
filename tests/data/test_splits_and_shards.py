from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import class_folders, encoded, picture
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.images import View
from univ_ray.data.layouts import read_samples
from univ_ray.data.resplit import without_test
from univ_ray.data.samples import File, Listing, Sample, collect, single_labels
from univ_ray.data.shards import (
    Codec,
    FusedShards,
    Piece,
    Shards,
    VectorCodec,
    mixed_batches,
    shuffle_samples,
    write_shards,
)
from univ_ray.data.splits import as_examples, as_source, as_target
from univ_ray.errors import InputError
from univ_ray.storage import Location


def listing(**splits):
    rows = [
        Sample(f"{split}/{name}/{i}", File("", ""), [name], split)
        for split, counts in splits.items()
        for name, count in counts.items()
        for i in range(count)
    ]
    return as_if_scanned(collect(Location.of("data"), Listing("", rows)))


def as_if_scanned(samples):
    table = samples.table.append_column("sketch", pa.nulls(len(samples), pa.binary()))
    for name in ("content", "picture", "group"):
        table = table.append_column(name, pa.array(range(len(samples)), pa.uint64()))
    return replace(samples, table=table)


def counts(samples):
    return Counter(
        zip(samples.splits().tolist(), single_labels(samples.table).tolist(), strict=True)
    )


def test_a_target_without_splits_gets_a_seeded_stratified_one():
    samples = listing(unsplit={"a": 5000, "b": 3, "c": 1})
    assert counts(as_target(samples, 0)) == {
        ("train", 0): pytest.approx(2800, abs=100),  # three standard deviations
        ("val", 0): pytest.approx(700, abs=75),
        ("test", 0): pytest.approx(1500, abs=100),
        **{("train", 1): 1, ("val", 1): 1, ("test", 1): 1},
        ("train", 2): 1,
    }
    assert as_target(samples, 0).table == as_target(samples, 0).table
    assert as_target(samples, 0).table != as_target(samples, 1).table


@pytest.mark.parametrize("held", ["val", "test"])
def test_given_held_out_images_are_the_test_split_and_nothing_else(held):
    target = as_target(listing(train={"a": 10, "b": 10}, **{held: {"a": 3, "b": 3}}), 0)
    for row in target.table.to_pylist():
        assert (row["split"] == "test") == row["id"].startswith(held)
    assert 0 < counts(target)["val", 0] < 5


def test_detectors_learn_from_the_training_split_alone():
    found = as_examples(listing(train={"a": 4, "b": 4}, val={"a": 1}, test={"b": 5}))
    assert Counter(single_labels(found.table).tolist()) == {0: 4, 1: 4}


def test_a_sources_test_split_is_left_alone():
    source = as_source(listing(train={"a": 4, "b": 4}, val={"a": 1}, test={"b": 5}), 0)
    assert Counter(source.splits().tolist()) == {"train": 8, "val": 1}


@pytest.mark.parametrize(
    ("splits", "cause"),
    [
        ({"train": {"a": 5, "b": 5}, "test": {"A": 2}}, "no training images for 'A'"),
        ({"unsplit": {"a": 9}}, "two classes"),
        ({"unsplit": {"a": 2, "b": 2}}, "too few images"),
        ({"val": {"a": 3, "b": 3}, "test": {"a": 3}}, "no train split"),
    ],
)
def test_unusable_targets_are_refused(splits, cause):
    with pytest.raises(InputError, match=cause):
        as_target(listing(**splits), 0)


def test_a_test_split_with_its_labels_withheld_is_refused():
    rows = [Sample(str(i), File("", ""), ["a", "b"], "train") for i in range(9)]
    rows.append(Sample("x", File("", ""), [], "test"))
    with pytest.raises(InputError, match="no test image has a label"):
        as_target(
            as_if_scanned(collect(Location.of("data"), Listing("", rows, task="multi-label"))), 0
        )


def test_files_sorted_by_class_give_mixed_batches_in_a_new_order_each_epoch():
    labels = single_labels(shuffle_samples(listing(train={"a": 400, "b": 400}), seed=0))
    chunks = [(np.arange(start, start + 50), labels[start:][:50]) for start in range(0, 800, 50)]
    first, second = (
        list(mixed_batches(chunks, 32, window=100, rng=np.random.default_rng(epoch)))
        for epoch in range(2)
    )
    assert all(0 < batch.mean() < 1 for _, batch in first)
    assert all(np.array_equal(labels[rows], batch) for rows, batch in first)
    assert sorted(np.concatenate([rows for rows, _ in first])) == list(range(800))
    assert set(first[0][0]) != set(second[0][0])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 5))
def test_ranks_take_equal_steps_over_different_rows(sizes, ranks, batch):
    pieces = tuple(Piece(str(index), "train", 0, size) for index, size in enumerate(sizes))
    shards = Shards(Location.of("."), Codec(View(8, 8)), pieces)
    steps, seen = sum(sizes) // (ranks * batch), []
    for rank in range(ranks):
        rng = np.random.default_rng(0)
        share = shards.share(rank, steps * batch, rng)
        rows = [100 * int(p.file) + np.arange(p.start, p.stop) for p in share.pieces]
        batches = list(mixed_batches(zip(rows, rows, strict=True), batch, 7, rng))
        assert len(batches) == steps
        seen += [row for rows, _ in batches for row in rows]
    assert len(set(seen)) == steps * batch * ranks


@pytest.mark.parametrize(("jpeg", "error"), [(False, 0), (True, 4)])
def test_a_codec_returns_the_pixels(jpeg, error):
    codec = Codec(View(16, 16), jpeg)
    files = [
        encoded(picture(i, colour, noise=5)) for i, colour in enumerate(["red", "blue", "cyan"])
    ]
    column = pa.chunked_array([[codec.encode(file) for file in files]]).slice(1)
    expected = np.stack([codec.view.read(file) for file in files[1:]]).astype(int)
    assert np.abs(codec.decode(column) - expected).mean() <= error


def feature_shards(folder, values, rows_per_shard):
    folder.mkdir()
    rows = pa.table(
        {"row": range(10), "id": list("abcdefghij"), "split": ["train"] * 7 + ["val"] * 3}
        | {"labels": [[0]] * 10, "ignored": [[0]] * 10, "features": VectorCodec.encode(values)}
    )
    parts = (rows.slice(start, rows_per_shard) for start in range(0, 10, rows_per_shard))
    pieces = [
        piece for part in parts for piece in write_shards(Location.of(folder), part, "features")
    ]
    return Shards(Location.of(folder), VectorCodec(1), tuple(pieces))


def test_features_that_are_cut_into_other_shards_are_fused_row_by_row(tmp_path):
    values = np.arange(10, dtype=np.float32)[:, None]
    members = [feature_shards(tmp_path / str(size), size * values, size) for size in (4, 3)]
    fused = FusedShards.of_members(members, 2, normalize=False)
    assert np.array_equal(fused.read_all()[1], values * [4, 3])
    rows, features = fused.of("train").share(1, 3, np.random.default_rng(0)).read_all()
    assert np.array_equal(features, rows["row"].to_numpy()[:, None] * [4, 3])


def test_without_test_data_the_rows_that_choose_are_not_those_that_score(tmp_path):
    splits = ["test"] * 4 + ["train"] * 40 + ["val"] * 6
    labels = pa.array([[int(row >= 34)] for row in range(50)])
    columns = {"row": range(50), "id": range(50), "split": splits, "labels": labels}
    features = VectorCodec.encode(np.arange(50, dtype=np.float32)[:, None])
    table = pa.table(columns | {"ignored": labels, "features": features})
    folder = Location.of(tmp_path)
    pieces = [p for n in (0, 25) for p in write_shards(folder, table.slice(n, 25), "features")]
    shards = without_test(Shards(folder, VectorCodec(1), tuple(pieces)), 2, "single-label")
    found = {}
    for split in ("train", "val", "test"):
        rows, values = shards.of(split).read_all()
        found[split] = rows["row"].to_pylist()
        assert values[:, 0].tolist() == found[split]
        assert set(rows["split"].to_pylist()) == {split}
    assert found["test"] == list(range(44, 50))
    assert sorted(found["train"] + found["val"]) == list(range(4, 44))
    assert [row >= 34 for row in found["val"]] == [False] * 6 + [True] * 2
    share = shards.of("train").share(1, 10, np.random.default_rng(0)).read_all()[1]
    assert len(set(share[:, 0]) & set(found["train"])) == 10


def test_detectors_never_learn_from_what_a_target_holds_out(tmp_path):
    samples = Catalogue().read(read_samples(str(class_folders(tmp_path, ["red", "blue"], 10))))
    target = as_target(samples, 0)
    trained = target.table.filter(target.splits() == "train")["id"]
    assert as_examples(samples, [target]).table["id"].to_pylist() == trained.to_pylist()


@pytest.mark.parametrize("path", ["photos", "link", "list.csv"])
def test_a_source_never_trains_on_what_a_target_holds_out(tmp_path, path):
    photos = class_folders(tmp_path / "photos", ["red", "blue"], 20)
    (tmp_path / "link").symlink_to(photos)
    rows = (f"photos/{c}/{n}.png,{c}\n" for c in ("red", "blue") for n in range(20))
    (tmp_path / "list.csv").write_text("path,label\n" + "".join(rows))
    catalogue = Catalogue()
    (target,) = catalogue.targets([str(photos)], 0).values()
    source = catalogue.source(str(tmp_path / path), 0, [str(photos)])
    used = {name.removeprefix("photos/") for name in source.table["id"].to_pylist()}
    assert used == set(target.table.filter(target.splits() == "train")["id"].to_pylist())
    assert f"leaves out {40 - len(used)} " in source.notes[0]


def test_a_source_that_is_a_targets_test_split_is_refused(tmp_path):
    for split in ("train", "test"):
        class_folders(tmp_path / split, ["red", "blue"], 6)
    with pytest.raises(InputError, match="none is left to train on"):
        Catalogue().source(str(tmp_path / "test"), 0, [str(tmp_path)])
