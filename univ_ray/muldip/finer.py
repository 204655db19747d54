"""Sub-classes: k-means inside each class, in passes over features that need not fit in memory."""

from collections.abc import Callable, Iterable

import numpy as np

from univ_ray.data.shards import Batch
from univ_ray.training.clustering import class_means

_PASSES = 8


def first_rows(batches: Iterable[Batch], classes: int, count: int) -> list[np.ndarray]:
    """Take up to `count` rows of each class. Shards are shuffled, so this is a random sample."""
    rows: list[list[np.ndarray]] = [[] for _ in range(classes)]
    for features, labels in batches:
        for row, label in zip(features, labels.tolist(), strict=True):
            if len(rows[label]) < count:
                rows[label].append(row.copy())
    return [np.array(kept).reshape(len(kept), features.shape[1]) for kept in rows]


def subclass_centres(passes: Callable[[], Iterable[Batch]], classes: int, each: int) -> np.ndarray:
    """Find centres, classes x `each` x features, by Lloyd's algorithm for all classes together."""
    starts = first_rows(passes(), classes, each)
    centres = np.stack([np.resize(rows, (each, rows.shape[1])) for rows in starts])
    for _ in range(_PASSES):
        assigned = ((rows, subclasses(centres, rows, labels)) for rows, labels in passes())
        centres = class_means(assigned, centres.reshape(classes * each, -1)).reshape(centres.shape)
    return centres


def subclasses(centres: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Find each row's nearest sub-class. Those of class c are numbered from `c * each`."""
    each = centres.shape[1]
    distances = [np.square(centres[labels, k] - features).sum(1) for k in range(each)]
    return labels * each + np.argmin(distances, axis=0)
