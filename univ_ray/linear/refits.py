"""Fitting one probe again and again on subsets of its rows: for folds, and for learning curves."""

from dataclasses import replace

import numpy as np
import torch

from univ_ray.linear.solver import Design, Problem, solve

_TOLERANCE = 3e-3


class Refits:
    """Fits a linear probe on any subset of the rows, with the preprocessing shared.

    `penalty` is `lam` times the number of rows, so every subset has the same cost C.
    If `balanced`, each class of a subset weighs the same.
    """

    def __init__(
        self,
        features: np.ndarray,
        y_true: np.ndarray,
        classes: int,
        loss: str = "squared_hinge",
        penalty: float = 1.0,
        device: str = "cpu",
        balanced: bool = False,
    ) -> None:
        self.design = Design(torch.as_tensor(features, device=device))
        labels = torch.as_tensor(y_true, device=device)
        self.problem = Problem(self.design.rows, self.design.variances, labels, classes, loss)
        self.y_true = y_true
        self.classes = classes
        self.penalty = penalty
        self.device = device
        self.balanced = balanced and y_true.ndim == 1

    def fit(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit on the masked rows. Return coefficients, features x classes, and intercepts."""
        subset = self.problem.of(torch.as_tensor(rows, device=self.device))
        if self.balanced:
            shares = 1 / subset.y_true.bincount()[subset.y_true]
            subset = replace(subset, weights=shares / shares.mean())
        weights = solve(subset, self.penalty / len(subset.rows), subset.zeros(), _TOLERANCE)
        coefficients, intercepts = (part.cpu().numpy() for part in self.design.unproject(weights))
        if self.y_true.ndim == 1:
            intercepts[np.bincount(self.y_true[rows], minlength=self.classes) == 0] = -np.inf
        return coefficients, intercepts

    def margins(self, rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """Fit on the masked rows, and score the `queries` features."""
        coefficients, intercepts = self.fit(rows)
        return queries @ coefficients + intercepts
