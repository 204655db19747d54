"""From a classifier's margins to probabilities that mean what they say, and to decisions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, softmax

_BINS = 10
_SHARPNESSES = (-5.0, 6.0)  # their logarithms, for margins of unit spread
_LEAST_THRESHOLD = 0.1


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling (Guo et al., 2017); with several labels an image, Platt's sigmoid."""

    sharpness: float
    offset: float = 0.0
    thresholds: list[float] | None = None  # for each class's probability, if multi-label

    def probabilities(self, margins: np.ndarray) -> np.ndarray:
        logits = margins * self.sharpness + self.offset
        return expit(logits) if self.thresholds else softmax(logits, axis=1)

    def chosen(self, margins: np.ndarray) -> np.ndarray:
        """Mask each row's predicted classes. With one label a row, the first of equals wins."""
        if self.thresholds:
            return self.probabilities(margins) >= np.array(self.thresholds)
        return np.arange(margins.shape[1]) == margins.argmax(1)[:, None]

    @classmethod
    def fit(cls, margins: np.ndarray, truth: np.ndarray) -> Calibration:
        """Fit on held-out margins. `truth` is class indices, or a matrix of 1, 0 and -1."""
        if truth.ndim == 1:
            return cls(_temperature(margins, truth))
        slope, offset = _sigmoid(margins[truth >= 0], truth[truth >= 0] == 1)
        # The threshold with the best F1 is half of that F1 (Lipton et al., 2014).
        columns = zip(margins.T, truth.T, strict=True)
        best = (_best_f1(own[known >= 0], known[known >= 0] == 1) for own, known in columns)
        return cls(slope, offset, [max(_LEAST_THRESHOLD, f1 / 2) for f1 in best])


def reliability(probabilities: np.ndarray, right: np.ndarray) -> list[tuple[float, float, int]]:
    """Give the mean probability, the share that is right and the count, in each tenth."""
    bins = np.minimum(_BINS - 1, (probabilities * _BINS).astype(int))
    members = (bins == one for one in np.unique(bins))
    return [(float(probabilities[m].mean()), float(right[m].mean()), int(m.sum())) for m in members]


def calibration_error(bins: list[tuple[float, float, int]]) -> float:
    said, found, counts = np.transpose(bins)
    return float(np.average(np.abs(said - found), weights=counts))


def _temperature(margins: np.ndarray, truth: np.ndarray) -> float:
    """Fit the likeliest class's probability. The loss over all classes leaves it too high."""
    from scipy.optimize import minimize_scalar

    can_be_right = np.isfinite(margins[np.arange(len(truth)), truth])
    margins, truth = margins[can_be_right].astype(float), truth[can_be_right]
    if not len(truth):
        return 1.0
    spread = float(margins[np.isfinite(margins)].std()) or 1.0
    # As in Platt's rule, one more row is taken to be wrong, lest few rows prove certainty.
    right = (margins.argmax(1) == truth) * len(truth) / (len(truth) + 1)

    def loss(log_sharpness: float) -> float:
        chances = softmax(margins * np.exp(log_sharpness) / spread, axis=1).max(1)
        chances = chances.clip(max=1 - 1e-12)
        return -float(np.mean(right * np.log(chances) + (1 - right) * np.log1p(-chances)))

    best = minimize_scalar(loss, bounds=_SHARPNESSES, method="bounded", options={"xatol": 0.01})
    return float(np.exp(best.x) / spread)


def _sigmoid(margins: np.ndarray, present: np.ndarray) -> tuple[float, float]:
    from scipy.optimize import minimize

    margins = margins.astype(float)
    spread = float(margins.std()) or 1.0
    wanted = np.where(present, 1 - 1 / (present.sum() + 2), 1 / ((~present).sum() + 2))

    def loss(values: np.ndarray) -> float:
        logits = margins * np.exp(values[0]) / spread + values[1]
        return -float(np.mean(wanted * log_expit(logits) + (1 - wanted) * log_expit(-logits)))

    best = minimize(loss, np.zeros(2), bounds=[_SHARPNESSES, (None, None)]).x
    return float(np.exp(best[0]) / spread), float(best[1])


def _best_f1(margins: np.ndarray, present: np.ndarray) -> float:
    if not present.any():
        return 1.0
    found = np.cumsum(present[np.argsort(-margins)])
    return float(np.max(2 * found / (np.arange(1, len(found) + 1) + found[-1])))
