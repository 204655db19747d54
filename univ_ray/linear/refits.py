"""Fitting one probe again and again on subsets of its rows: for folds, and for learning curves."""

import numpy as np
import torch

from univ_ray.linear.probe import loss_named
from univ_ray.linear.solver import Design, solve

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
        self.truth = truth
        self.classes = classes
        self.loss = loss
        self.penalty = penalty
        self.device = device

    def fit(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit on the masked rows. Give coefficients, features x classes, and intercepts."""
        design = self.design
        own = design.rows[torch.as_tensor(rows, device=self.device)]
        loss = loss_named(self.loss, self.truth[rows], self.classes, self.device)
        start = own.new_zeros(own.shape[1], self.classes)
        weights = solve(own, design.variances, loss, self.penalty / len(own), start, _TOLERANCE)
        coefficients, intercepts = (part.cpu().numpy() for part in design.unproject(weights))
        if self.truth.ndim == 1:
            intercepts[np.bincount(self.truth[rows], minlength=self.classes) == 0] = -np.inf
        return coefficients, intercepts

    def margins(self, rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """Fit on the masked rows, and score the `asked` features."""
        coefficients, intercepts = self.fit(rows)
        return asked @ coefficients + intercepts
