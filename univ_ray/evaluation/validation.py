"""The rows on which a large target's head is scored: several of every class, the same for all."""

import math
from dataclasses import dataclass

import numpy as np

from univ_ray.evaluation.folds import LEARNING_EXPONENT

MOST_SCORED = 20_000  # unless the classes need more
_LEAST_A_CLASS, _USUAL_A_CLASS = 3, 10


@dataclass(frozen=True)
class Validation:
    """Masks over a target's rows."""

    scored: np.ndarray
    folds: list[np.ndarray]  # Each has some of the scored rows, with the rest of their groups.

    @property
    def shortfall(self) -> float:
        """The share of the error that may be due to learning without a fold."""
        return -LEARNING_EXPONENT * math.log(1 - np.mean([fold.mean() for fold in self.folds]))

    def of(self, rows: np.ndarray) -> "Validation":
        return Validation(self.scored[rows], [fold[rows] for fold in self.folds])


def draw_validation(
    y_true: np.ndarray, splits: np.ndarray, groups: np.ndarray | None, count: int, folds: int
) -> Validation:
    """Choose about `count` rows to score, or more if that leaves a class with too few.

    They come from the val split, on which no network is tuned, so frozen and tuned networks are
    compared on the same rows. If it has under a third of them, or lacks a class, training rows are
    added, and all are dealt into `folds`.
    Rows must be in their stored order, which is shuffled. The first ones are taken.
    """
    strata = assign_strata(y_true)
    groups = np.arange(len(strata)) if groups is None else groups
    sizes = np.bincount(strata)
    classes = np.count_nonzero(sizes)
    per_class = int(np.clip(MOST_SCORED // classes, _LEAST_A_CLASS, _USUAL_A_CLASS))
    is_val = splits == "val"
    is_apart = ~np.isin(groups, groups[~is_val])
    has_every_class = np.isin(np.flatnonzero(sizes > _LEAST_A_CLASS), strata[is_apart]).all()
    if has_every_class and is_apart.sum() >= max(count / 3, _LEAST_A_CLASS * classes):
        scored = take_of_each_class(strata, np.flatnonzero(is_apart), count, per_class)
        return Validation(scored, [np.isin(groups, groups[scored])])

    scored = take_of_each_class(strata, np.argsort(~is_val, kind="stable"), count, per_class)
    names, firsts = np.unique(groups[scored], return_index=True)
    by_class = names[np.lexsort((firsts, strata[scored][firsts]))]
    dealt = (by_class[fold::folds] for fold in range(min(folds, len(names))))
    return Validation(scored, [np.isin(groups, fold) for fold in dealt])


def take_of_each_class(
    strata: np.ndarray, order: np.ndarray, count: int, per_class: int
) -> np.ndarray:
    """Mask each class's first `per_class` rows in `order`, and the next ones up to `count`."""
    by_class = np.argsort(strata[order], kind="stable")
    in_classes = strata[order][by_class]
    is_needed = np.empty(len(order), bool)
    is_needed[by_class] = (
        np.arange(len(order)) - np.searchsorted(in_classes, in_classes) < per_class
    )
    mask = np.zeros(len(strata), bool)
    mask[order[is_needed]] = True
    mask[order[~is_needed][: max(0, count - is_needed.sum())]] = True
    return mask


def assign_strata(y_true: np.ndarray) -> np.ndarray:
    """Return each row's class or, of a multi-label matrix, its rarest."""
    if y_true.ndim == 1:
        return y_true
    positives = y_true == 1
    rarest_first = np.argsort(positives.sum(0), kind="stable")
    strata = rarest_first[positives[:, rarest_first].argmax(1)]
    return np.where(positives.any(1), strata, rarest_first[-1])
