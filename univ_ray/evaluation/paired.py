"""The difference between two classifiers that have answered the same images, with its interval."""

import numpy as np
from scipy.special import ndtri

from univ_ray.evaluation.estimate import WIDENING
from univ_ray.evaluation.metrics import draw_resamples, mean_per_class, weighted_mean

# As in Bonett and Price's interval, one more image goes each way. Else a few images that all go
# the same way would seem to prove a gain.
_PSEUDO_DISAGREEMENTS = 2


def compare_answers(
    first_is_right: np.ndarray,
    second_is_right: np.ndarray,
    groups: np.ndarray,
    labels: np.ndarray | None = None,
    out_of_fold: bool = False,
) -> tuple[float, float, float]:
    """Return both scores in percent, and half the width of the 95% interval of their difference.

    The score is the accuracy or, with `labels`, the mean of the classes' accuracies.
    """

    def score(is_right: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if labels is None:
            return weighted_mean(is_right, counts)
        return mean_per_class(labels, is_right, counts)

    differences = [
        score(second_is_right, counts) - score(first_is_right, counts)
        for counts in draw_resamples(groups)
    ]
    variance = np.concatenate(differences).var(ddof=1) * (WIDENING**2 if out_of_fold else 1)
    variance += _PSEUDO_DISAGREEMENTS * (100 / len(np.unique(groups))) ** 2
    once = np.ones((1, len(groups)), int)
    first, second = (float(score(right, once)[0]) for right in (first_is_right, second_is_right))
    return first, second, float(ndtri(0.975) * np.sqrt(variance))
