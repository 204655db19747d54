"""The stage that follows a score: it calibrates the classifier, and finds where it is wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import pyarrow.parquet as pq

from univ_ray.data.samples import Task
from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.familiarity import Familiarity
from univ_ray.evaluation.metrics import Answers
from univ_ray.evaluation.mistakes import Mistakes, Tested, answered
from univ_ray.evaluation.target import Target
from univ_ray.models.spec import probe_file
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.linear.refits import Refits

_SHOTS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_MOST_CURVE_ROWS = 20_000
_CURVE_DRAWS = 2


@dataclass(frozen=True)
class Exam:
    """A classifier's margins on rows that it was not fitted on."""

    classes: list[str]
    task: Task
    held: tuple[np.ndarray, np.ndarray]  # the margins and the truth of training rows
    tested: Iterable[Tested]
    classifier: Classifier | None
    familiarity: Familiarity | None = None
    curve: Iterable[tuple[float, float]] = ()


@runtime_checkable
class Examinable(Protocol):
    """A stage that scores a classifier."""

    vectors: Any  # its `Vectors`

    @property
    def classifies(self) -> bool: ...

    def exam(self) -> Callable[[str], Exam]:
        """Once it is done, give the work that a worker calls with its device."""


@dataclass(frozen=True)
class Examined:
    held_out: float  # the score on held-out training rows, in percent
    mistakes: Mistakes
    curve: list[tuple[float, float]]  # the score against the mean number of labels in a class


class Examination(Stage[Examined]):
    """Holds a scored classifier, calibrated, and its answer for each test image."""

    kind = "answers"

    def __init__(self, scorer: Stage) -> None:
        assert isinstance(scorer, Examinable)
        self.vectors = scorer.vectors
        self.exam = scorer.exam
        self.uses_gpu = scorer.uses_gpu
        needs = [scorer, *self.vectors.needs]
        super().__init__(scorer.store, scorer.label, {}, needs, len(self.vectors.data.samples))

    @property
    def predictions(self) -> Location:
        return self.folder / "predictions.parquet"

    def run(self, plan: Plan) -> Examined:
        return run_remotely(plan, _examine, self.exam(), plan.device, self.predictions)


def learning_curve(
    refits: Refits, target: Target, asked: np.ndarray, metric: str
) -> list[tuple[float, float]]:
    """Score the `asked` test features after fitting on ever more rows of each class."""
    known = target.splits != "test"
    members = [rows for rows in target.members(known) if len(rows)]
    usual = np.mean([len(rows) for rows in members])
    rng = np.random.default_rng(0)

    def point(rows: np.ndarray) -> tuple[float, float]:
        labels = sum(rows[own].sum() for own in members) / len(members)
        return labels, target.answers("test", refits.margins(rows, asked)).score(metric)

    def drawn(shots: int) -> np.ndarray:
        rows = np.concatenate([rng.permutation(own)[:shots] for own in members])
        return np.isin(np.arange(known.sum()), rows)

    counts = [k for k in _SHOTS if k < 0.75 * usual and k * len(members) <= _MOST_CURVE_ROWS]
    means = (np.mean([point(drawn(k)) for _ in range(_CURVE_DRAWS)], axis=0) for k in counts)
    return [(float(labels), float(score)) for labels, score in means]


def _examine(work: Callable[[str], Exam], device: str, predictions: Location) -> Examined:
    exam = work(device)
    margins, truth = exam.held
    calibration = Calibration.fit(margins, truth)
    table, mistakes = answered(exam.tested, exam.classes, calibration)
    pq.write_table(table, predictions.path, filesystem=predictions.fs)
    if exam.classifier:
        ready = replace(exam.classifier, calibration=calibration, familiarity=exam.familiarity)
        ready.save(probe_file(predictions.parent))
    held_out = Answers.of(truth, margins, exam.task).score("accuracy")
    return Examined(held_out, mistakes, list(exam.curve))
