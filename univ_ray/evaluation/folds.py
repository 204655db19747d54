"""The folds on which the stacked head is weighed and scored."""

import math
from dataclasses import dataclass

import numpy as np

from univ_ray.errors import InputError

_MOST_FOLDS = 10
LEARNING_EXPONENT = 0.3  # The error falls about as the number of labels to the minus this.


@dataclass(frozen=True)
class Folds:
    masks: list[np.ndarray]  # Each row is in one.
    is_learnable: np.ndarray  # for each row, whether its class is in another fold too
    is_one_shot: bool  # Most classes have one image, or one group, so no probe can be tested.

    @property
    def shortfall(self) -> float:
        """The share of the error that may be due to learning without a fold."""
        if self.is_one_shot:
            return LEARNING_EXPONENT
        return LEARNING_EXPONENT * math.log(len(self.masks) / (len(self.masks) - 1))


def draw_folds(y_true: np.ndarray, groups: np.ndarray | None) -> Folds:
    """Draw stratified folds of whole groups, the same for the same rows.

    There are no more folds than a usual class has groups. Otherwise a fold would take a row from
    only some classes, and a left-out row's own class would be the one with the fewest examples.
    """
    from univ_ray.linear.base import stratified_folds

    numbers = (
        np.arange(len(y_true)) if groups is None else np.unique(groups, return_inverse=True)[1]
    )
    if numbers.max() == 0:
        raise InputError(
            "All of a target's images are copies of each other or in one group, so no score would "
            "be honest. Add other images or, if the groups are wrong, set group_column=none."
        )
    count, is_one_shot = _MOST_FOLDS, False
    if y_true.ndim == 1:
        usual_size = count_usual_groups(y_true, numbers)
        count, is_one_shot = int(np.clip(usual_size, 2, _MOST_FOLDS)), bool(usual_size == 1)
    masks = [] if is_one_shot else stratified_folds(y_true, count, groups, seed=0)
    if len(masks) < 2:
        masks = [numbers % _MOST_FOLDS == fold for fold in np.unique(numbers % _MOST_FOLDS)]
    is_learnable = np.ones(len(y_true), bool)
    if y_true.ndim == 1:
        for mask in masks:
            is_learnable[mask] = np.isin(y_true[mask], y_true[~mask])
    return Folds(masks, is_learnable, is_one_shot)


def count_usual_groups(strata: np.ndarray, groups: np.ndarray | None) -> float:
    """Count the groups of the median class. Both must be numbered from zero."""
    groups = np.arange(len(strata)) if groups is None else groups
    step = int(groups.max()) + 1
    classes_of_groups = np.unique(strata.astype(np.int64) * step + groups) // step
    return float(np.median(np.unique(classes_of_groups, return_counts=True)[1]))
