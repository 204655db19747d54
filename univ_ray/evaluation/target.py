"""What a protocol is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import Task, truth_of
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import Answers, Measured
from univ_ray.models.spec import probe_file
from univ_ray.storage import Location


@dataclass(frozen=True)
class Target:
    features: np.ndarray
    truth: np.ndarray  # class indices, or a multi-label matrix of 1, 0 and -1 (ignored)
    splits: np.ndarray
    classes: list[str]
    task: Task

    @classmethod
    def from_table(
        cls, table: pa.Table, features: np.ndarray, classes: list[str], task: Task
    ) -> Target:
        truth = truth_of(table, len(classes), task)
        return cls(features, truth, table["split"].to_numpy().astype(str), classes, task)

    def positives(self, rows: np.ndarray) -> np.ndarray:
        """Give a matrix, rows x classes, with 1 where the row has the class."""
        truth = self.truth[rows]
        matrix = truth == 1 if truth.ndim == 2 else truth[:, None] == np.arange(len(self.classes))
        return matrix.astype(np.float32)

    def answers(self, split: str, scores: np.ndarray) -> Answers:
        return Answers.of(self.truth[self.splits == split], scores, self.task)


@dataclass(frozen=True, kw_only=True)
class Scored(Measured):
    """The result of a stage that scores one method on one target."""

    details: dict[str, float]
    has_classifier: bool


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
