"""One random data set, written in each layout, reads back the same."""

import csv
import io
import json
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import contents, encoded, picture, write
from univ_ray.data.layouts import read_samples

NAMES = [
    "owl",
    "Blue jay",
    "0",
    "17",
    "bär",
    "鷺",
    "o'hare",
    "a.b",
    "n0123",
    "freight_train",
    "x-1",
]


@st.composite
def data_sets(draw):
    """Rows of a name, a class and a split. Every class is in train, and twice."""
    classes = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=5, unique=True))
    held = draw(st.lists(st.sampled_from(["val", "test"]), min_size=1, unique=True))
    pairs = [(name, "train") for name in classes * 2]
    pairs += [(draw(st.sampled_from(classes)), split) for split in held * draw(st.integers(1, 3))]
    prefix = draw(st.sampled_from(["", "IMG_", "é "]))
    numbers = draw(st.permutations(range(100, 100 + len(pairs))))
    return [(f"{prefix}{number}", *pair) for number, pair in zip(numbers, pairs, strict=True)]


def images(root, rows, pattern):
    for key, name, split in rows:
        write(root / pattern.format(key=key, name=name, split=split), picture(key, side=4))


def table(file, rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    write(file, buffer.getvalue())


def by_split(rows):
    return {split: [row for row in rows if row[2] == split] for *_, split in rows}.items()


def folders(root, rows):
    images(root, rows, "{split}/{name}/{key}.png")


def zipped(root, rows):
    folders(root.with_name("plain"), rows)
    shutil.make_archive(root / "all", "zip", root.with_name("plain"))


def one_table(root, rows):
    images(root, rows, "photos/{key}.png")
    table(root / "x.csv", [("id", "label", "split"), *rows], delimiter=";")


def table_for_each_split(root, rows):
    images(root, rows, "{split}/{key}.png")
    for split, own in by_split(rows):
        cells = ((f"/home/me/{split}/{key}.png", name) for key, name, _ in own)
        table(root / f"{split}.csv", [("file", "species"), *cells])


def lists_of_splits(root, rows):
    images(root, rows, "images/{name}/{key}.png")
    for split, own in by_split(rows):
        write(root / f"meta/{split}.txt", "\n".join(f"{name}/{key}.png" for key, name, _ in own))


def json_list(root, rows):
    images(root, rows, "{key}.png")
    records = [{"image": f"{key}.png", "label": name, "set": split} for key, name, split in rows]
    write(root / "export.json", json.dumps(records))


def coco(root, rows):
    images(root, rows, "{split}/{key}.png")
    for split, own in by_split(rows):
        content = {
            "images": [{"id": key, "file_name": f"{split}/{key}.png"} for key, _, _ in own],
            "categories": [{"id": index, "name": name} for index, name in enumerate(NAMES)],
            "annotations": [{"image_id": key, "category_id": NAMES.index(n)} for key, n, _ in own],
        }
        write(root / f"{split}2021.json", json.dumps(content))


def parquet(root, rows):
    root.mkdir()
    for split, own in by_split(rows):
        records = [{"image": encoded(picture(key, side=4)), "label": name} for key, name, _ in own]
        pq.write_table(pa.Table.from_pylist(records), root / f"{split}-0.parquet")


def webdataset(root, rows):
    root.mkdir()
    for split, own in by_split(rows):
        with tarfile.open(root / f"{split}-0.tar", "w") as tar:
            for key, name, _ in own:
                members = {"png": encoded(picture(key, side=4)), "cls": name.encode()}
                for suffix, content in members.items():
                    info = tarfile.TarInfo(f"{key}.{suffix}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))


@pytest.mark.parametrize(
    "layout",
    [
        *(folders, zipped, one_table, table_for_each_split, lists_of_splits, json_list),
        *(coco, parquet, webdataset),
    ],
)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(data_sets())
def test_a_data_set_reads_back_as_it_was_written(layout, rows):
    with tempfile.TemporaryDirectory() as scratch:
        layout(root := Path(scratch, "set"), rows)
        samples = read_samples(str(root))
        written = [(zlib.crc32(picture(k, side=4).tobytes()), [name], s) for k, name, s in rows]
        assert (contents(samples), samples.task) == (sorted(written), "single-label")
        assert samples.skipped == samples.warnings == ()
