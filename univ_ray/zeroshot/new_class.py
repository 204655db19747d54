"""One more row for a trained linear head, from a name's embedding or a few images.

The old rows stay as they are. The new one starts from a direction: the name's, or that from the
training rows' mean to the images' mean. Ridge regression removes what the training rows, which are
all of other classes, share with it. It is then scaled so that those rows score like a wrong class,
and an image of the new class like a right one.
"""

from typing import NamedTuple

import numpy as np

from univ_ray.evaluation.classifier import Classifier

# These were chosen by leaving classes out of four data sets; see benchmarks/new_classes.py.
_RIDGE_FOR_NAMES, _RIDGE_FOR_IMAGES = 3.0, 0.3  # of the rows' mean squared length
_DEVIATIONS = 3.0  # So far above the training rows, an image scores like a right class.
_OVERSHOOT, _OVERSHOOT_OF_ONE = 1.2, 1.8


class Row(NamedTuple):
    weights: np.ndarray
    bias: float


class ClassAdder:
    """Builds rows for a head whose detector keeps a sample of its training rows.

    It works on the features as the head was fitted on them: each is multiplied by its factor.
    """

    def __init__(self, head: Classifier) -> None:
        assert head.detector
        self.used = head.detector.signs != 0
        self.factors = head.detector.signs[self.used].astype(float)
        self.rows = head.detector.sample.astype(float)
        margins = (self.rows / self.factors) @ head.weights[:, self.used].T + head.biases
        margins = np.sort(margins[:, np.isfinite(head.biases)], axis=1)
        self.right, self.wrong = margins[:, -1].mean(), margins[:, :-1].mean()

    def from_name(self, vector: np.ndarray) -> Row:
        """Build a row from a name's weights for the model's features."""
        direction = vector[self.used] / self.factors
        weights, centre, left_out = _remove_shared(direction, self.rows, _RIDGE_FOR_NAMES)
        return self._scale(weights, centre, _DEVIATIONS * np.sqrt(np.mean(left_out**2)))

    def from_images(self, features: np.ndarray) -> Row:
        """Build a row from the features of some images of the class."""
        direction = features[:, self.used].mean(0) * self.factors - self.rows.mean(0)
        weights, centre, _ = _remove_shared(direction, self.rows, _RIDGE_FOR_IMAGES)
        # The given images score higher than others of their class will: the fewer, the more.
        overshoot = _OVERSHOOT + _OVERSHOOT_OF_ONE / len(features)
        return self._scale(weights, centre, direction @ weights / overshoot)

    def _scale(self, weights: np.ndarray, centre: np.ndarray, typical: float) -> Row:
        """Map a score of zero to a wrong class's margin, and a `typical` one to a right class's."""
        weights = weights * (self.right - self.wrong) / max(typical, 1e-12)
        whole = np.zeros(len(self.used), np.float32)
        whole[self.used] = weights * self.factors
        return Row(whole, float(self.wrong - weights @ centre))


def _remove_shared(
    direction: np.ndarray, rows: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Subtract from a direction the ridge regression, with an intercept, of its scores on the rows.

    Returns the rest, the point at which that scores zero, and each row's score if it is left out.
    """
    centre = rows.mean(0)
    centred = rows - centre
    kernel = centred @ centred.T
    penalty = ridge * max(np.trace(kernel) / len(rows), 1e-12)
    inverse = np.linalg.inv(kernel + penalty * np.eye(len(rows)))
    inverse -= 1 / (penalty * len(rows))  # The intercept has no penalty.
    duals = inverse @ (centred @ direction)
    return direction - centred.T @ duals, centre, duals / np.diag(inverse)
