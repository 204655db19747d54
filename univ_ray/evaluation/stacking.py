"""Weighing several classifiers by the log loss of their out-of-fold scores (Wolpert, 1992)."""

import numpy as np
from scipy.special import expit

PRIOR_STRENGTH = 2.0  # in units of one row's loss
_MOST_STEPS = 30
_TOLERANCE = 3e-3  # of the summed loss
_LEAST_WEIGHT = 1e-6


def log_losses(logits: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return each row's loss: of a softmax or, for a matrix of 1, 0 and -1, of sigmoids."""
    if y_true.ndim == 2:
        return ((np.logaddexp(0, logits) - logits * (y_true == 1)) * (y_true >= 0)).sum(1)
    shifted = logits - logits.max(1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(y_true)), y_true]


def fit_stacking_weights(
    scores: np.ndarray,
    y_true: np.ndarray,
    row_weights: np.ndarray,
    prior: np.ndarray,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """Find the positive weights under which the summed scores are the best logits.

    The penalty is the weights' relative entropy to the `prior`. So classifiers that the rows
    cannot tell apart are averaged and none is picked, while a clearly better one can take nearly
    all the weight. The problem is convex, and Newton's method solves it.

    Args:
        scores: Classifiers x rows x classes.
        y_true: Class indices, or a multi-label matrix of 1, 0 and -1 (ignored).
        row_weights: How much each row counts; zero leaves it out.
        prior: The weights without any rows. One that is zero stays zero.
        start: Weights near the solution, which save steps.
    """
    used, rows = prior > 0, row_weights > 0
    result = prior.astype(float)
    if not (used.any() and rows.any()):
        return result
    scores, y_true = scores[np.ix_(used, rows)], y_true[rows]
    prior, row_weights = prior[used], row_weights[rows].astype(scores.dtype)

    def objective(weights: np.ndarray) -> float:
        losses = log_losses(combine(weights, scores), y_true).astype(float)
        entropy = np.sum(weights * np.log(weights / prior) - weights)
        return float(losses @ row_weights + PRIOR_STRENGTH * entropy)

    weights = prior if start is None else np.where(start[used] > 0, start[used], prior)
    value = objective(weights)
    for _ in range(_MOST_STEPS):
        gradient, hessian = _derivatives(scores, combine(weights, scores), y_true, row_weights)
        gradient = gradient + PRIOR_STRENGTH * np.log(weights / prior)
        step = -np.linalg.solve(hessian + np.diag(PRIOR_STRENGTH / weights), gradient)
        for length in 0.5 ** np.arange(12):
            moved = _move(weights, length * step)
            if (new_value := objective(moved)) <= value:
                break
        gain, value, weights = value - new_value, new_value, moved
        if gain < _TOLERANCE:
            break
    result[used] = weights
    return result


def combine(weights: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Sum the classifiers' weighted scores."""
    return np.tensordot(weights.astype(scores.dtype), scores, 1)


def _move(weights: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Take the step, but shrink a weight by a factor, so that it stays positive."""
    shrunk = weights * np.exp(np.minimum(step / weights, 0))
    return np.where(step > 0, weights + step, shrunk).clip(min=_LEAST_WEIGHT)


def _derivatives(
    scores: np.ndarray, logits: np.ndarray, y_true: np.ndarray, row_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and the Hessian of the summed loss, by the classifiers' weights."""
    flat = scores.reshape(len(scores), -1)
    if y_true.ndim == 2:
        probabilities, counted = expit(logits), (y_true >= 0) * row_weights[:, None]
        gradient = flat @ ((probabilities - (y_true == 1)) * counted).ravel()
        return gradient, (flat * (probabilities * (1 - probabilities) * counted).ravel()) @ flat.T
    probabilities = np.exp(logits - logits.max(1, keepdims=True))
    probabilities /= probabilities.sum(1, keepdims=True)
    means = np.einsum("erc,rc->er", scores, probabilities)
    gradient = (means - scores[:, np.arange(len(y_true)), y_true]) @ row_weights
    centred = (scores - means[:, :, None]) * np.sqrt(probabilities * row_weights[:, None])
    centred = centred.reshape(len(scores), -1)
    return gradient, centred @ centred.T
