"""A target's features and labels: in memory, and as shards that a worker reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from univ_ray.data.resplit import Resplit
from univ_ray.data.samples import Task, truth_of, with_column
from univ_ray.data.shards import Shards
from univ_ray.evaluation.metrics import Grouping, Measured, Predictions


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

    def read_rows(self, numbers: np.ndarray) -> Target:
        """Read these of the rows that may be learnt from, with one shard in memory at a time."""
        tables, arrays = [], []
        for rows, features in map(self.shards.read, self.learnt_shards.pieces):
            is_wanted = np.isin(rows["row"].to_numpy(), numbers)
            tables.append(rows.filter(is_wanted))
            arrays.append(features[is_wanted])
        return self._as_target(pa.concat_tables(tables), np.concatenate(arrays))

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
