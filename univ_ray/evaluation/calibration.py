"""From a classifier's margins to probabilities that mean what they say, and to decisions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax

_BINS = 10
_LOG_RANGE = (-5.0, 6.0)  # of the inverse temperature, for margins of unit spread
_LEAST_THRESHOLD = 0.1
_PRIOR_STRENGTH = 1.0  # in rows; it holds the weight of the classes' frequencies near one


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling (Guo et al., 2017); with several labels an image, Platt's sigmoid."""

    inverse_temperature: float
    offset: float | list[float] = 0.0  # of the logits; for each class, its log prior
    thresholds: list[float] | None = None  # for each class's probability, if multi-label

    def logits(self, margins: np.ndarray) -> np.ndarray:
        return margins * self.inverse_temperature + np.asarray(self.offset, np.float32)

    def probabilities(self, margins: np.ndarray) -> np.ndarray:
        logits = self.logits(margins)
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
        best = (
            _best_f1(scores[labels >= 0], labels[labels >= 0] == 1) for scores, labels in columns
        )
        return cls(slope, offset, [max(_LEAST_THRESHOLD, f1 / 2) for f1 in best])


def correct_for_unequal_classes(
    margins: np.ndarray, truth: np.ndarray, class_sizes: np.ndarray
) -> tuple[Calibration, np.ndarray]:
    """Calibrate held-out margins, and find the shift of each class that makes decisions balanced.

    The class with the greatest shifted margin is then the one under which the image is likeliest,
    however rare that class is. This maximises the mean recall (Menon et al., 2021). Probabilities
    add the classes' frequencies again, so they stay calibrated.
    """
    from scipy.optimize import minimize

    log_priors = np.log(class_sizes.clip(min=1) / class_sizes.sum())
    rows = np.isfinite(margins).all(1, where=class_sizes > 0)
    if not rows.any():
        rows = np.isfinite(margins[np.arange(len(truth)), truth])
    margins, truth = margins[rows].astype(float), truth[rows]
    if not len(truth):
        return Calibration(1.0, log_priors.tolist()), np.zeros(len(class_sizes), np.float32)
    is_finite = np.isfinite(margins)
    spread = float(margins[is_finite].std()) or 1.0
    # As in Platt's rule, one more row of each class is taken to be wrong.
    doubt = 1 / (np.bincount(truth)[truth] + 2)

    def loss(values: np.ndarray) -> float:
        log_scale, prior_weight = values
        logs = log_softmax(margins * np.exp(log_scale) / spread + prior_weight * log_priors, axis=1)
        right, any_class = logs[np.arange(len(truth)), truth], logs.mean(1, where=is_finite)
        likelihood = np.sum((1 - doubt) * right + doubt * any_class)
        return float(_PRIOR_STRENGTH * (prior_weight - 1) ** 2 - likelihood)

    log_scale, prior_weight = minimize(loss, [0, 1], bounds=[(-2, _LOG_RANGE[1]), (-1, 2)]).x
    inverse_temperature = float(np.exp(log_scale) / spread)
    shift = (prior_weight - 1) * (log_priors - log_priors.mean()) / inverse_temperature
    return Calibration(inverse_temperature, log_priors.tolist()), shift.astype(np.float32)


def reliability(probabilities: np.ndarray, right: np.ndarray) -> list[tuple[float, float, int]]:
    """Return the mean probability, the share that is right and the count, in each tenth."""
    bins = np.minimum(_BINS - 1, (probabilities * _BINS).astype(int))
    members = (bins == number for number in np.unique(bins))
    return [(float(probabilities[m].mean()), float(right[m].mean()), int(m.sum())) for m in members]


def calibration_error(bins: list[tuple[float, float, int]]) -> float:
    predicted, observed, counts = np.transpose(bins)
    return float(np.average(np.abs(predicted - observed), weights=counts))


def _temperature(margins: np.ndarray, truth: np.ndarray) -> float:
    """Fit the inverse temperature to the top class alone. The full log loss is overconfident."""
    from scipy.optimize import minimize_scalar

    can_be_right = np.isfinite(margins[np.arange(len(truth)), truth])
    margins, truth = margins[can_be_right].astype(float), truth[can_be_right]
    if not len(truth):
        return 1.0
    spread = float(margins[np.isfinite(margins)].std()) or 1.0
    # As in Platt's rule, one more row counts as wrong, so that few rows cannot give certainty.
    right = (margins.argmax(1) == truth) * len(truth) / (len(truth) + 1)

    def loss(log_scale: float) -> float:
        chances = softmax(margins * np.exp(log_scale) / spread, axis=1).max(1)
        chances = chances.clip(max=1 - 1e-12)
        return -float(np.mean(right * np.log(chances) + (1 - right) * np.log1p(-chances)))

    best = minimize_scalar(loss, bounds=_LOG_RANGE, method="bounded", options={"xatol": 0.01})
    return float(np.exp(best.x) / spread)


def _sigmoid(margins: np.ndarray, present: np.ndarray) -> tuple[float, float]:
    from scipy.optimize import minimize

    margins = margins.astype(float)
    spread = float(margins.std()) or 1.0
    wanted = np.where(present, 1 - 1 / (present.sum() + 2), 1 / ((~present).sum() + 2))

    def loss(values: np.ndarray) -> float:
        logits = margins * np.exp(values[0]) / spread + values[1]
        return -float(np.mean(wanted * log_expit(logits) + (1 - wanted) * log_expit(-logits)))

    best = minimize(loss, np.zeros(2), bounds=[_LOG_RANGE, (None, None)]).x
    return float(np.exp(best[0]) / spread), float(best[1])


def _best_f1(margins: np.ndarray, present: np.ndarray) -> float:
    if not present.any():
        return 1.0
    hits = np.cumsum(present[np.argsort(-margins)])
    return float(np.max(2 * hits / (np.arange(1, len(hits) + 1) + hits[-1])))
