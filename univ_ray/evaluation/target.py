"""A target's features and labels: in memory, and as shards that a worker reads."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from univ_ray.data.resplit import Resplit
from univ_ray.data.samples import Task, truth_of, with_column
from univ_ray.data.shards import Piece, Shards
from univ_ray.evaluation.metrics import Grouping, Measured, Predictions
from univ_ray.threads import ahead

_READERS = 4
_MOST_BYTES_IN_MEMORY = 2**30


@dataclass(frozen=True)
class Target:
    """A target's rows. Every array has one entry for each."""

    features: np.ndarray
    truth: np.ndarray  # class indices, or a multi-label matrix of 1, 0 and -1 (ignored)
    splits: np.ndarray
    classes: list[str]
    task: Task
    groups: np.ndarray | None = None  # unless every row stands alone
    ids: np.ndarray | None = None
    trained_on: np.ndarray | None = None  # whether a network behind the features learnt from it
    given_truth: np.ndarray | None = None  # the labels before corrections, if any changed

    def of(self, rows: np.ndarray) -> Target:
        """Select rows, by a mask or by their numbers."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: v[rows] for name, v in values.items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def weigh_columns(self, factors: np.ndarray) -> Target:
        """Multiply the features by their factors, and drop those whose factor is zero."""
        return replace(self, features=_weigh_columns(self.features, factors))

    def positives(self, rows: np.ndarray) -> np.ndarray:
        """Return a matrix, rows x classes, with 1 where the row has the class."""
        truth = self.truth[rows]
        matrix = truth == 1 if truth.ndim == 2 else truth[:, None] == np.arange(len(self.classes))
        return matrix.astype(np.float32)

    def members(self, rows: np.ndarray) -> list[np.ndarray]:
        """List, for each class, the positions of its examples among the selected rows."""
        truth = self.truth[rows]
        if truth.ndim == 2:
            return [np.flatnonzero(column == 1) for column in truth.T]
        ends = np.cumsum(np.bincount(truth, minlength=len(self.classes)))
        return np.split(np.argsort(truth, kind="stable"), ends[:-1])

    def class_sizes(self) -> np.ndarray:
        return np.array([len(rows) for rows in self.members(np.arange(len(self.truth)))])

    def score(self, margins: np.ndarray, metric: str) -> float:
        """Score a classifier's margins of all the rows."""
        return Predictions.of(self.truth, margins, self.task).score(metric)

    def grouping(self, scored: np.ndarray | None = None) -> Grouping | None:
        """Return the groups of the test rows, or of those of them that a mask keeps."""
        test = np.flatnonzero(self.splits == "test")
        rows = test if scored is None else test[scored]
        return Grouping.of(self.groups, rows, self.splits != "test")

    def measure(self, margins: np.ndarray, metric: str) -> Measured:
        """Score a classifier's margins of the test rows, with the bootstrap's resamples."""
        return self.answers("test", margins).measured(metric, self.grouping())

    def answers(self, split: str, margins: np.ndarray) -> Predictions:
        return Predictions.of(self.truth[self.splits == split], margins, self.task)


@dataclass(frozen=True)
class StoredTarget:
    """A target's shards, with what they do not hold. Each array is indexed by a shard's `row`.

    Test rows that have `leaked` are dropped as they are read, so nothing can be scored on them.
    """

    shards: Shards
    classes: list[str]
    task: Task
    groups: np.ndarray | None
    leaked: np.ndarray
    trained_on: np.ndarray
    given_labels: pa.ChunkedArray | None
    cross_validated: bool = False  # Then a stored test split was drawn, and is read as `val`.

    @property
    def learnt_shards(self) -> Shards:
        """The shards of the rows that a classifier may learn from."""
        return self.shards if self.cross_validated else self.shards.of("train", "val")

    @cached_property
    def listing(self) -> Target:
        """The rows that may be learnt from, in their stored order. They have no features yet."""
        rows = self.learnt_shards.listing()
        return self._as_target(rows, np.empty((len(rows), 0), np.float32))

    def read_rows(self, wanted: np.ndarray, factors: np.ndarray | None = None) -> Target:
        """Read the masked rows of the `listing`, from only the shards that hold some.

        `factors` weigh the columns. Features of over 1 GiB are kept in a temporary file.
        """
        pieces = self.learnt_shards.pieces
        masks = np.split(wanted, np.cumsum([piece.stop - piece.start for piece in pieces])[:-1])
        needed = [(piece, mask) for piece, mask in zip(pieces, masks, strict=True) if mask.any()]

        def read(part: tuple[Piece, np.ndarray]) -> np.ndarray:
            piece, mask = part
            features = self.shards.read(piece)[1][mask]
            return features if factors is None else _weigh_columns(features, factors)

        features, end = np.empty(0), 0
        for block in ahead(read, needed, _READERS, _READERS):
            if not end:
                features = allocate_features(int(wanted.sum()), block.shape[1])
            end += len(block)
            features[end - len(block) : end] = block
        return replace(self.listing.of(wanted), features=features)

    def read(self) -> Target:
        """Read all of it."""
        rows, features = self.shards.read_all()
        if isinstance(self.shards, Resplit):  # SGD's batches follow from the stored order.
            order = np.argsort(rows["row"].to_numpy())
            rows, features = rows.take(order), features[order]
        return self._as_target(rows, features)

    def first_rows(self, count: int) -> Target:
        """Read up to `count` rows of each split. They are stored shuffled, so this is a sample."""
        spans = (self.shards.of(split).span(0, count) for split in ("train", "val", "test"))
        pieces = tuple(piece for span in spans for piece in span.pieces)
        return self._as_target(*replace(self.shards, pieces=pieces).read_all())

    def stream(self, split: str) -> Iterator[Target]:
        """Read a split, one shard at a time."""
        shards = (self._as_target(*self.shards.read(p)) for p in self.shards.of(split).pieces)
        return (shard for shard in shards if len(shard.truth))

    def _as_target(self, rows: pa.Table, features: np.ndarray) -> Target:
        numbers = rows["row"].to_numpy()
        given_truth = None
        if self.given_labels is not None:
            given = with_column(rows, "labels", self.given_labels.take(numbers))
            given_truth = truth_of(given, len(self.classes), self.task)
        splits = rows["split"].to_numpy().astype(str)
        if self.cross_validated:
            splits[splits == "test"] = "val"
        target = Target(
            features,
            truth_of(rows, len(self.classes), self.task),
            splits,
            self.classes,
            self.task,
            None if self.groups is None else self.groups[numbers],
            rows["id"].to_numpy(),
            self.trained_on[numbers],
            given_truth,
        )
        leaked = self.leaked[numbers]
        return target.of(~leaked) if leaked.any() else target


def _weigh_columns(features: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return features[:, factors > 0] * factors[factors > 0]


def allocate_features(rows: int, width: int, dtype: type[np.floating] = np.float32) -> np.ndarray:
    """Make an empty matrix: in memory or, above 1 GiB, in a temporary file."""
    if rows * width * np.dtype(dtype).itemsize <= _MOST_BYTES_IN_MEMORY:
        return np.empty((rows, width), dtype)
    with tempfile.TemporaryFile() as file:  # The mapping outlives it.
        return np.memmap(file, dtype, shape=(rows, width))
