"""Fitting a student's head to a teacher's answers on unlabelled images, without a leak.

The teacher's head is fitted again without each fold of the labelled images. The student that is
scored on a fold learns only from the answers of the teacher that has not seen that fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.ridge import CrossValidatedRidge
from univ_ray.evaluation.stacking import combine
from univ_ray.storage import Location

FOLDS = 5
MOST_UNLABELLED = 2000  # With the labelled rows, the time grows with their cube.
_PENALTIES = (0.5, 2.0)  # for the kernel of all layers; each other kernel gets the first
_LEAST_MASS = 0.1  # of a class among the answers, over its share of the labels


@dataclass(frozen=True)
class Answers:
    """A teacher's probabilities for unlabelled images."""

    fold_of_row: np.ndarray  # for the labelled rows, sorted by id
    # Without each fold and, last, with every label; each is images x classes.
    probabilities: np.ndarray

    def save(self, file: Location) -> None:
        file.write_bytes(safetensors.numpy.save(vars(self)))

    @classmethod
    def load(cls, file: Location) -> "Answers":
        return cls(**safetensors.numpy.load(file.read_bytes()))


@dataclass(frozen=True)
class Lesson:
    """The student's features of the unlabelled images, with the teacher's answers."""

    features: np.ndarray
    answers: Answers

    def of_classes(self, classes: np.ndarray) -> "Lesson":
        probabilities = self.answers.probabilities[:, :, classes]
        return replace(self, answers=replace(self.answers, probabilities=probabilities))


@dataclass(frozen=True)
class Taught:
    """A linear classifier that has learnt from the labels and the answers."""

    matrix: np.ndarray  # classes x features
    offsets: np.ndarray
    out_of_fold: np.ndarray  # labelled rows x classes
    mixture: np.ndarray  # its kernel, as a weight for each group of layers
    share: float  # of the prior weight of all taught classifiers


def fit_on_answers(
    features: np.ndarray,
    positives: np.ndarray,
    row_weights: np.ndarray,
    lesson: Lesson,
    layers: LayerGroups,
    multi_label: bool,
) -> list[Taught]:
    """Regress the labels and the answers together, for each group of layers.

    The labelled `features` and the lesson's must be centred and scaled alike.
    """
    rows = np.concatenate([features, lesson.features])
    fold_of_row = lesson.answers.fold_of_row
    folds = [np.flatnonzero(fold_of_row == fold) for fold in range(fold_of_row.max() + 1)]
    weights = np.append(row_weights, np.ones(len(lesson.features)))
    shares = np.average(positives, axis=0, weights=row_weights)
    *fold_targets, targets = (
        np.concatenate([positives, answers if multi_label else _rebalance(answers, shares)])
        - shares
        for answers in lesson.answers.probabilities
    )
    kernels = np.stack([rows[:, span] @ rows[:, span].T for span in layers.columns])
    widths = [span.stop - span.start for span in layers.columns]
    taught = []
    for index, (mixture, share) in enumerate(layers.mixtures(outputs_only=False)):
        penalties: Sequence[float] = _PENALTIES[:1] if index else _PENALTIES
        for penalty in penalties:
            ridge = CrossValidatedRidge(combine(mixture, kernels), penalty, targets, weights, folds)
            out_of_fold = np.empty(positives.shape)
            for fold, without_fold in zip(folds, fold_targets, strict=True):
                out_of_fold[fold] = ridge.regress(without_fold).out_of_fold[fold]
            duals = ridge.regress(targets).duals
            matrix = duals.T.astype(np.float32) @ rows * np.repeat(mixture, widths)
            taught.append(
                Taught(matrix, duals.sum(0), out_of_fold, mixture, share / len(penalties))
            )
    return taught


def _rebalance(probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Give each class its share among the labels, on which the score is estimated."""
    masses = np.maximum(probabilities.mean(0), _LEAST_MASS * shares)
    return probabilities * (shares / masses.clip(min=1e-9))
