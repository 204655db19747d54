"""FTDG's choice of classes from a pool: large enough, visually coherent, and diverse."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from univ_ray.errors import InputError
from univ_ray.muldip.settings import FtdgSettings

_FOLDS = 5


def select_classes(
    examples: Sequence[np.ndarray], sizes: np.ndarray, settings: FtdgSettings, seed: int
) -> list[int]:
    """Choose classes from `examples`, some features of each, and `sizes`, their image counts."""
    rng = np.random.default_rng(seed)
    min_images = settings.min_images or np.median(sizes) / 2
    pool = np.concatenate(examples)
    owners = np.repeat(np.arange(len(sizes)), list(map(len, examples)))
    large = np.flatnonzero(sizes >= max(min_images, _FOLDS)).tolist()
    coherent = []
    for label in large:
        negatives = pool[rng.choice(np.flatnonzero(owners != label), len(examples[label]))]
        if _accuracy(examples[label], negatives) > settings.accuracy:
            coherent.append(label)
    if len(coherent) < 2:
        raise InputError(
            f"FTDG needs two classes. Of {len(sizes):,}, {len(large):,} are large enough, and "
            f"{len(coherent)} of those alike enough. Lower ftdg.min_images or ftdg.accuracy."
        )
    means = np.stack([examples[label].mean(0) for label in coherent])
    count = min(len(coherent), settings.classes or max(2, round(0.8 * len(coherent))))
    return [coherent[i] for i in most_diverse(means, count, int(rng.integers(len(coherent))))]


def most_diverse(points: np.ndarray, count: int, first: int) -> list[int]:
    """Choose points greedily, each the farthest on average from those already chosen."""
    chosen = [first]
    distances = np.zeros(len(points))
    while len(chosen) < count:
        distances += cdist(points[chosen[-1:]], points)[0]
        distances[chosen[-1]] = -np.inf
        chosen.append(int(distances.argmax()))
    return chosen


def _accuracy(positives: np.ndarray, negatives: np.ndarray) -> float:
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    rows, y_true = np.concatenate([positives, negatives]), np.repeat([1, 0], len(positives))
    return float(cross_val_score(SVC(kernel="linear"), rows, y_true, cv=_FOLDS).mean())
