"""Finding near duplicates and outliers, by each image's distance to its nearest others."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from univ_ray.data.copies import components, equal_pairs

_DUPLICATE_DISTANCE = 0.1  # as a share of the usual distance to the nearest image
_OUTLIER_NEIGHBOURS = 3
_OUTLIER_DEVIATIONS = 3.0


def duplicate_sets(pictures: np.ndarray, cosines: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Number the rows so that copies of a picture, and images of nearly equal features, agree."""
    distances = 1 - cosines
    others = np.where(pictures[near] != pictures[:, None], distances, np.inf).min(1)
    usual = np.median(others[np.isfinite(others)]) if np.isfinite(others).any() else 0
    rows, ranks = np.nonzero(distances < _DUPLICATE_DISTANCE * usual)
    return components(len(pictures), [equal_pairs(pictures), (rows, near[rows, ranks])])


def duplicates(sets: np.ndarray, pictures: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield each row that repeats an earlier one, that row, and how certain it is."""
    for row, first in zip(*equal_pairs(sets), strict=True):
        if row != first:
            yield row, first, 1.0 if pictures[row] == pictures[first] else 0.5


def outliers(
    sets: np.ndarray, cosines: np.ndarray, near: np.ndarray
) -> Iterator[tuple[int, float]]:
    """Yield the rows that lie unusually far from all others, and how certain each is."""
    apart = np.sort(np.where(sets[near] != sets[:, None], 1 - cosines, np.nan), axis=1)
    nearest = apart[:, :_OUTLIER_NEIGHBOURS]
    rows = np.flatnonzero(np.isfinite(nearest).all(1))
    if not len(rows):
        return
    distances = nearest[rows].mean(1)
    low, usual, high = np.quantile(distances, [0.25, 0.5, 0.75])
    deviations = (distances - usual) / max((high - low) / 1.35, 1e-6)
    for index in np.flatnonzero(deviations > _OUTLIER_DEVIATIONS):
        yield rows[index], float(0.9 * expit(deviations[index] - _OUTLIER_DEVIATIONS))
