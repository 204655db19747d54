"""Fitting one probe again and again on subsets of its rows: for folds, and for learning curves."""

import numpy as np
import torch

from univ_ray.linear.solver import Design, Problem, solve

_TOLERANCE = 3e-3


class Refits:
    """`penalty` is `lam` times the number of rows, so every subset has the same cost C."""

    def __init__(
        self,
        features: np.ndarray,
        truth: np.ndarray,
        classes: int,
        loss: str = "squared_hinge",
        penalty: float = 1.0,
        device: str = "cpu",
    ) -> None:
        self.design = Design(torch.as_tensor(features, device=device))
        labels = torch.as_tensor(truth, device=device)
        self.problem = Problem(self.design.rows, self.design.variances, labels, classes, loss)
        self.truth = truth
        self.classes = classes
        self.penalty = penalty
        self.device = device

    def fit(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit on the masked rows. Give coefficients, features x classes, and intercepts."""
        own = self.problem.of(torch.as_tensor(rows, device=self.device))
        weights = solve(own, self.penalty / len(own.rows), own.zeros(), _TOLERANCE)
        coefficients, intercepts = (part.cpu().numpy() for part in self.design.unproject(weights))
        if self.truth.ndim == 1:
            intercepts[np.bincount(self.truth[rows], minlength=self.classes) == 0] = -np.inf
        return coefficients, intercepts

    def margins(self, rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """Fit on the masked rows, and score the `asked` features."""
        coefficients, intercepts = self.fit(rows)
        return asked @ coefficients + intercepts
