"""The table of samples that every layout is read into."""

from __future__ import annotations

import hashlib
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.tables import normalize_unicode
from univ_ray.errors import InputError, count_of
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.migrate import EarlierStore

MAX_CLASSES = 100_000
INDICES = pa.list_(pa.int32())  # the type of `labels` and `ignored`
UNSPLIT = "unsplit"
SPLITS = ("train", "val", "test")
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_KEYED = ("id", "split", "labels", "ignored", "content", "group")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}

# "voc2007" is multi-label too, but scored with that year's 11-point average precision.
Task = Literal["single-label", "multi-label", "voc2007"]


class File(NamedTuple):
    path: str  # relative to the data set's root, unless it lies outside
    stamp: str  # size and time of change; empty if the file is missing

    @property
    def size(self) -> int:
        return int(self.stamp.partition(":")[0] or 0)


class Sample(NamedTuple):
    id: str
    file: File
    labels: Sequence[str]
    split: str = UNSPLIT
    ignored: Sequence[str] = ()  # classes for which it counts neither way: VOC's "difficult"
    part: int | None = None  # its row or member, if the file holds many images
    group: str = ""  # such as its patient


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True)
class Samples:
    """A data set's names and labels, no pixels. Labels index `classes`."""

    root: Location
    table: pa.Table  # the columns of `collect`, and those that `contents` and `groups` add
    classes: tuple[str, ...]
    task: Task
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # what makes its scores less than they seem
    pixel_scale: PixelScale | None = None  # of its scientific images
    how: str = ""  # completes "It is read"
    infer_groups: bool = True  # from its paths; PATH:group=none turns that off
    refusal_to_score: str = ""  # why no drawn test split would be honest, and the remedy
    earlier: EarlierStore | None = None  # what an earlier release left in the job's stage store

    def __len__(self) -> int:
        return self.table.num_rows

    @property
    def packed(self) -> bool:
        """Whether the images lie inside Parquet or tar files, which are read in their own order."""
        return self.table["part"].null_count < len(self)

    def sentence(self, name: str) -> str:
        """Say how it was read, and what that gave."""
        counts = Counter(self.table["split"].to_pylist())
        splits = ", ".join(f"{counts[split]:,} {split}" for split in SPLITS if counts[split])
        text = f"{name} is read {self.how}: {count_of(len(self), 'image')}"
        if self.classes:
            text += f" in {count_of(len(self.classes), 'class')}"
            if self.task != "single-label":
                text += " that may come together"
        left_out = f"; {len(self.skipped):,} left out" if self.skipped else ""
        return f"{text} ({splits or 'no splits'}){left_out}."

    def splits(self) -> np.ndarray:
        # By their codes, since a Python string for each row would take ten times as long.
        coded = self.table["split"].combine_chunks().dictionary_encode()
        return np.array(coded.dictionary.to_pylist(), "U7")[coded.indices.to_numpy()]

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes with an image, a label or a split, and not when the folder moves."""
        return self._hash(_KEYED)

    @cached_property
    def scoring_fingerprint(self) -> str:
        """A hash that also changes with the rows that may be scored, and their given labels."""
        return self.fingerprint[:32] + self._hash(("trained_on", "given_labels"))[:32]

    def _hash(self, columns: Sequence[str]) -> str:
        hasher = hashlib.sha256(repr((self.classes, self.task)).encode())
        table = self.table.select([name for name in self.table.column_names if name in columns])
        for batch in table.combine_chunks().to_batches(65536):
            hasher.update(repr(batch.to_pydict()).encode())
        return hasher.hexdigest()


@dataclass
class Listing:
    """What a layout has found."""

    how: str  # completes "It is read"
    samples: list[Sample] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    task: Task = "single-label"
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def has_splits(self) -> bool:
        return any(sample.split != UNSPLIT for sample in self.samples)

    def set_splits(self, splits: Sequence[str]) -> None:
        pairs = zip(self.samples, splits, strict=True)
        self.samples = [sample._replace(split=split) for sample, split in pairs]


def collect(root: Location, listing: Listing) -> Samples:
    rows = sorted(listing.samples, key=lambda sample: sample.id)
    if not rows:
        raise InputError(f"{root}: no labelled images found. See docs/data.md for the layouts.")
    for first, other in itertools.pairwise(rows):
        if first.id == other.id:
            raise InputError(
                f"{root}: {first.id!r} is listed twice ({first.split}, {other.split}). Keep one."
            )
    spellings = sorted({name for row in rows for name in (*row.labels, *row.ignored)})
    classes = {
        name: place for place, name in enumerate(dict.fromkeys(map(normalize_unicode, spellings)))
    }
    check_class_count(root, len(classes))
    index = {name: classes[normalize_unicode(name)] for name in spellings}
    columns = {
        "id": [row.id for row in rows],
        "split": [row.split for row in rows],
        "labels": pa.array([sorted({index[n] for n in row.labels}) for row in rows], INDICES),
        "ignored": pa.array([[index[n] for n in row.ignored] for row in rows], INDICES),
        "file": [row.file.path for row in rows],
        "stamp": [row.file.stamp for row in rows],
        "part": pa.array([row.part for row in rows], pa.int64()),
        "group_name": [row.group for row in rows],
    }
    remarks = tuple(listing.skipped), tuple(listing.notes), tuple(listing.warnings)
    return Samples(root, pa.table(columns), tuple(classes), listing.task, *remarks, how=listing.how)


def merge_samples(first: Samples, second: Samples) -> Samples:
    """Merge two single-label data sets. Classes of the same name become one class."""
    if first.root.scheme != second.root.scheme:
        raise InputError(f"{second.root}: it must be on the same file system as {first.root}.")
    classes = sorted({*first.classes, *second.classes})
    tables = []
    for samples in (first, second):
        table = samples.table.drop_columns({"given_labels"} & set(samples.table.column_names))
        renumbered = np.searchsorted(classes, samples.classes).astype(np.int32)
        labels = renumbered[single_labels(table)]
        offsets = np.arange(len(table) + 1)
        table = with_column(table, "labels", pa.ListArray.from_arrays(offsets, labels))
        if samples is second:
            paths = [(second.root / file).path for file in table["file"].to_pylist()]
            depth = "../" * (first.root.path.strip("/").count("/") + 1)
            files = pa.array([depth + path.lstrip("/") for path in paths])
            ids = pc.binary_join_element_wise("(added)", table["id"], "/")
            table = with_column(with_column(table, "file", files), "id", ids)
        tables.append(table)
    both = Samples(first.root, pa.concat_tables(tables), tuple(classes), first.task)
    return replace(both, pixel_scale=first.pixel_scale or second.pixel_scale, earlier=first.earlier)


def with_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    """Replace a column in its place, or add it."""
    if name not in table.column_names:
        return table.append_column(name, column)
    return table.set_column(table.column_names.index(name), name, column)


def check_class_count(where: Location, count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"{where}: {count:,} classes, more than the limit of {MAX_CLASSES:,}. "
            "Check that the labels are class names."
        )


def split_named(word: str) -> str | None:
    return _SPLIT_NAMES.get(word.strip().casefold())


def parse_split(cell: object, where: str) -> str:
    if split := split_named(str(cell)):
        return split
    raise InputError(f"{where}: {cell!r} is not a split. Write train, val or test.")


def split_within(name: str) -> str | None:
    """Find the split in a name such as `seg_train`, `instances_val2017` or `test-00000.parquet`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = list(filter(None, map(split_named, words)))
    return "train" if splits == ["train", "val"] else next(reversed(splits), None)


def split_of_file(path: str) -> str:
    """Find the split that a file's name gives or, failing that, the nearest folder's."""
    return next(filter(None, map(split_within, reversed(path.split("/")))), UNSPLIT)


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def single_labels(table: pa.Table) -> np.ndarray:
    return pc.list_flatten(table["labels"]).to_numpy().astype(np.int64)


def truth_of(table: pa.Table, classes: int, task: Task) -> np.ndarray:
    """Return class indices, or a multi-label matrix of 1, 0, and -1 where a row does not count."""
    if task == "single-label":
        return single_labels(table)
    truth = indicator(table["labels"], classes).astype(np.int8)
    truth[indicator(table["ignored"], classes)] = -1
    return truth


def indicator(column: pa.ChunkedArray, classes: int) -> np.ndarray:
    """Turn lists of class indices into a rows x classes matrix of booleans."""
    lists = column.combine_chunks()
    matrix = np.zeros((len(lists), classes), dtype=bool)
    matrix[pc.list_parent_indices(lists).to_numpy(), lists.flatten().to_numpy()] = True
    return matrix
