"""From a classifier's margins to its scores, its calibration and its predictions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.evaluation.calibration import Calibration, correct_for_unequal_classes
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import PER_CLASS, Grouping, Measured, Predictions
from univ_ray.evaluation.mistakes import Batch, Mistakes, tabulate_predictions
from univ_ray.evaluation.target import Target
from univ_ray.models.spec import probe_file
from univ_ray.storage import Location

PREDICTIONS_FILE = "predictions.parquet"
ON_GIVEN_LABELS = "_on_given_labels"  # ends the name of the score against uncorrected labels


@dataclass(frozen=True)
class Diagnostics:
    held_out: float  # the score on held-out training rows, in percent
    mistakes: Mistakes
    # The score against the mean number of labels in a class.
    curve: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Scored(Measured):
    """The result of a stage that scores one method on one target."""

    details: dict[str, float]
    has_classifier: bool
    diagnostics: Diagnostics | None = None  # of anything that predicts classes
    labels: int = 0  # how many images the classifier learnt from, where that is recorded
    cross_validated: bool = False  # whether the scores are out of fold, and not of a test split
    is_one_shot: bool = False  # Most classes have one label, so only the names could be tested.


@dataclass(frozen=True)
class Outcome:
    """All that evaluating one method on one target gives."""

    measured: Measured
    details: dict[str, float] = field(default_factory=dict)
    classifier: Classifier | None = None
    diagnostics: Diagnostics | None = None
    predictions: pa.Table | None = None
    labels: int = 0
    cross_validated: bool = False
    is_one_shot: bool = False

    def saved(self, folder: Location) -> Scored:
        """Write the classifier and the predictions into a stage's folder, and return the rest."""
        if self.classifier:
            self.classifier.save(probe_file(folder))
        if self.predictions is not None:
            file = folder / PREDICTIONS_FILE
            pq.write_table(self.predictions, file.path, filesystem=file.fs)
        return Scored(
            **vars(self.measured),
            details=self.details,
            has_classifier=self.classifier is not None,
            diagnostics=self.diagnostics,
            labels=self.labels,
            cross_validated=self.cross_validated,
            is_one_shot=self.is_one_shot,
        )


def calibrate_and_test(
    held_out: tuple[Target, np.ndarray],
    tests: Iterable[tuple[Target, np.ndarray]],
    metric: str,
    classifier: Classifier | None,
    class_sizes: np.ndarray | None = None,
    calibration: Calibration | None = None,
) -> Outcome:
    """Calibrate on held-out training rows, and only then score and predict the test rows.

    Both come as rows with their margins; the test rows in any number of batches. With a per-class
    metric and the training set's `class_sizes`, decisions weigh every class alike. A given
    `calibration` is kept.
    """
    held, margins = held_out
    shift = np.zeros(1, np.float32)
    is_per_class = metric == PER_CLASS and held.task == "single-label"
    if not calibration and is_per_class and class_sizes is not None:
        calibration, shift = correct_for_unequal_classes(margins, held.truth, class_sizes)
    elif not calibration:
        calibration = Calibration.fit(margins, held.truth)
    answers, given_answers, groups = [], [], []

    def batches() -> Iterator[Batch]:
        for rows, unshifted in tests:
            test_margins = unshifted + shift
            answers.append(Predictions.of(rows.truth, test_margins, rows.task))
            if rows.given_truth is not None:
                given_answers.append(Predictions.of(rows.given_truth, test_margins, rows.task))
            if rows.groups is not None:
                groups.append(rows.groups)
            ids = np.arange(len(rows.truth)).astype(str) if rows.ids is None else rows.ids
            yield ids.tolist(), test_margins, rows.truth

    predictions, mistakes = tabulate_predictions(batches(), held.classes, calibration)
    tested = Predictions.joined(answers)
    measured = tested.measured(metric, Grouping(np.concatenate(groups)) if groups else None)
    if given_answers and not np.array_equal(
        (as_given := Predictions.joined(given_answers)).truth, tested.truth
    ):
        name = next(iter(measured.scores)) + ON_GIVEN_LABELS
        measured = replace(measured, scores=measured.scores | {name: as_given.score(metric)})
    if classifier:
        classifier = replace(classifier, biases=classifier.biases + shift, calibration=calibration)
    held_out_score = held.score(margins + shift, metric)
    return Outcome(measured, {}, classifier, Diagnostics(held_out_score, mistakes), predictions)
