"""What a protocol is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import Task, truth_of
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import Answers, Grouping, Measured
from univ_ray.models.spec import probe_file
from univ_ray.storage import Location


@dataclass(frozen=True)
class Target:
    features: np.ndarray
    truth: np.ndarray  # class indices, or a multi-label matrix of 1, 0 and -1 (ignored)
    splits: np.ndarray
    classes: list[str]
    task: Task
    groups: np.ndarray | None = None  # unless every row stands alone

    @classmethod
    def from_table(
        cls,
        table: pa.Table,
        features: np.ndarray,
        classes: list[str],
        task: Task,
        groups: np.ndarray | None = None,
    ) -> Target:
        """Build it from shards' rows. `groups` goes by their `row` column."""
        own = None if groups is None else groups[table["row"].to_numpy()]
        truth = truth_of(table, len(classes), task)
        return cls(features, truth, table["split"].to_numpy().astype(str), classes, task, own)

    def of(self, rows: np.ndarray) -> Target:
        groups = None if self.groups is None else self.groups[rows]
        own = self.features[rows], self.truth[rows], self.splits[rows]
        return Target(*own, self.classes, self.task, groups)

    def positives(self, rows: np.ndarray) -> np.ndarray:
        """Give a matrix, rows x classes, with 1 where the row has the class."""
        truth = self.truth[rows]
        matrix = truth == 1 if truth.ndim == 2 else truth[:, None] == np.arange(len(self.classes))
        return matrix.astype(np.float32)

    def members(self, rows: np.ndarray) -> list[np.ndarray]:
        """List each class's places among the rows."""
        truth = self.truth[rows]
        if truth.ndim == 2:
            return [np.flatnonzero(column == 1) for column in truth.T]
        ends = np.cumsum(np.bincount(truth, minlength=len(self.classes)))
        return np.split(np.argsort(truth, kind="stable"), ends[:-1])

    def grouping(self, scored: np.ndarray | None = None) -> Grouping | None:
        """Give the groups of the test rows, or of those of them that a mask keeps."""
        test = np.flatnonzero(self.splits == "test")
        rows = test if scored is None else test[scored]
        return Grouping.of(self.groups, rows, self.splits != "test")

    def tested(self, scores: np.ndarray, metric: str) -> Measured:
        return self.answers("test", scores).measured(metric, self.grouping())

    def answers(self, split: str, scores: np.ndarray) -> Answers:
        return Answers.of(self.truth[self.splits == split], scores, self.task)


@dataclass(frozen=True, kw_only=True)
class Scored(Measured):
    """The result of a stage that scores one method on one target."""

    details: dict[str, float]
    has_classifier: bool


@dataclass(frozen=True)
class Choice:
    """What cross-validation made of a target's vectors. Parts go by their features' stage."""

    shares: dict[str, list[float]]  # of each part, in the vectors' variance
    factors: dict[str, list[float]]  # by which each part is multiplied
    losses: list[float]  # of each left-out row
    score: float


@dataclass(frozen=True)
class Outcome:
    measured: Measured
    details: dict[str, float] = field(default_factory=dict)
    classifier: Classifier | None = None

    def saved(self, folder: Location) -> Scored:
        """Write the classifier into a stage's folder, and return the rest."""
        if self.classifier:
            self.classifier.save(probe_file(folder))
        fitted = self.classifier is not None
        return Scored(**vars(self.measured), details=self.details, has_classifier=fitted)
