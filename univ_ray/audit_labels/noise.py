"""The probability that a label is wrong, under a model of how labels go wrong.

A classifier's doubt is not that probability: where few labels are wrong, most of its confident
disagreements are its own mistakes. So the rate of wrong labels and the classifier's confidence are
fitted together, to the labels as they were given, and Bayes' rule does the rest.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit, softmax

_PRIOR_RATE, _PRIOR_ROWS = 0.05, 20


@dataclass(frozen=True)
class NoiseModel:
    """A wrong label is any other class or, if multi-label, a missing or an extra one."""

    confidence: float  # multiplies the classifier's logits
    rates: tuple[float, ...]  # of wrong labels; if multi-label, of missing and of extra ones

    @classmethod
    def fit(cls, logits: np.ndarray, y_given: np.ndarray) -> "NoiseModel":
        """Maximise the likelihood of the labels, given out-of-fold logits."""

        def build(values: np.ndarray) -> NoiseModel:
            return cls(float(np.exp(values[0])), tuple(expit(values[1:]).tolist()))

        def loss(values: np.ndarray) -> float:
            right, wrong = build(values)._split_likelihood(logits, y_given)
            prior = _PRIOR_RATE * log_expit(values[1:]) + (1 - _PRIOR_RATE) * log_expit(-values[1:])
            return -float(np.log(right + wrong).sum() + _PRIOR_ROWS * prior.sum())

        start = [0.0, *[logit(_PRIOR_RATE)] * y_given.ndim]
        bounds = [(-2.0, 1.5), *[(-12.0, 0.0)] * y_given.ndim]
        return build(minimize(loss, start, method="L-BFGS-B", bounds=bounds).x)

    def probability_wrong(self, logits: np.ndarray, y_given: np.ndarray) -> np.ndarray:
        """Return it for each row or, if multi-label, for each row and class."""
        right, wrong = self._split_likelihood(logits, y_given)
        return wrong / (right + wrong)

    def _split_likelihood(
        self, logits: np.ndarray, y_given: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each label's probability of being given and right, and given and wrong."""
        scaled = self.confidence * logits.astype(float)
        if y_given.ndim == 1:
            given = softmax(scaled, axis=1)[np.arange(len(y_given)), y_given]
            (rate,) = self.rates
            return (1 - rate) * given, rate * (1 - given) / (logits.shape[1] - 1)
        given = expit(np.where(y_given == 1, scaled, -scaled))
        missing, extra = self.rates
        kept = np.where(y_given == 1, 1 - missing, 1 - extra)
        changed = np.where(y_given == 1, extra, missing)
        is_ignored = y_given < 0
        return np.where(is_ignored, 1, kept * given), np.where(is_ignored, 0, changed * (1 - given))
