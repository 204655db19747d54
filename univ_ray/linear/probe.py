"""The linear probe: one-vs-rest SVMs that choose their own regularisation."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from univ_ray.linear.base import LinearClassifier, Scorer, default_scorer
from univ_ray.linear.objectives import signs_of
from univ_ray.linear.solver import Design, Logistic, Loss, Softmax, SquaredHinge, solve

LAMBDAS = np.logspace(-1, -8, 15)
_PATIENCE = 2
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 1e-2, 3e-4


class LinearProbe(LinearClassifier):
    """Linear classifiers for all classes at once, on the CPU or a GPU.

    It minimises `lam / 2 * |W|^2 + mean loss` on features that are centred and scaled to a mean
    squared norm of one, so `lam` means the same at any scale.

    Args:
        lam: The penalty. By default it is chosen on validation rows, from strong to weak until
            the score falls; the classifiers are then fitted on all rows.
        loss: `squared_hinge` is `LinearSVC`'s. `logistic` is softmax regression, or one logistic
            regression per class for multi-label data.
        device: A torch device, such as `cuda`.
        random_state: Seeds the choice of validation rows, where `fit` is not told them.

    Attributes:
        lam_: The penalty that was used.
        cost_: The `C` with which `LinearSVC` or `LogisticRegression` solves the same problem.
        validation_scores_: The score of each penalty that was tried.
    """

    def __init__(
        self,
        lam: float | None = None,
        loss: Literal["squared_hinge", "logistic"] = "squared_hinge",
        device: str = "cpu",
        random_state: int | None = 0,
    ) -> None:
        self.lam = lam
        self.loss = loss
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        validation: ArrayLike | None = None,
        scorer: Scorer | None = None,
    ) -> LinearProbe:
        """Fit to class labels, or to a multi-label matrix of 1, 0, and -1 for "does not count".

        `validation` is a mask of the rows on which to choose `lam`; by default a fifth of each
        class. `scorer` rates their scores, rows x classes; by default with accuracy or mAP.
        """
        if self.loss not in ("squared_hinge", "logistic"):
            raise ValueError(f"loss={self.loss!r}; choose 'squared_hinge' or 'logistic'.")
        if self.lam is not None and not self.lam > 0:
            raise ValueError(f"lam={self.lam!r}; it must be positive, or None to have it chosen.")
        features, truth = self._checked(X, y)
        design = Design(features)
        weights = design.rows.new_zeros(design.rows.shape[1], len(self.classes_))

        self.validation_scores_: dict[float, float] = {}
        self.lam_ = self.lam or 1 / len(truth)
        if self.lam is None:
            held = self._held_out(truth, validation, 0.2)
            if held.any():
                rate = scorer or default_scorer(truth[held])
                self.lam_, weights = self._search(design, truth, held, rate, weights)

        loss = self._loss(truth)
        weights = solve(design.rows, design.variances, loss, self.lam_, weights, _FINAL_TOLERANCE)
        coefficients, intercepts = design.unproject(weights)
        self.coef_, self.intercept_ = coefficients.T.cpu().numpy(), intercepts.cpu().numpy()
        self.cost_ = 1 / (self.lam_ * len(truth) * design.scale**2)
        return self

    def _search(
        self, design: Design, truth: np.ndarray, held: np.ndarray, rate: Scorer, weights: Tensor
    ) -> tuple[float, Tensor]:
        """Walk down the penalties, each solve starting from the last one's weights."""
        mask = torch.as_tensor(held, device=self.device)
        rows, held_rows = design.rows[~mask], design.rows[mask]
        loss = self._loss(truth[~held])
        best, best_rank = (self.lam_, weights), (-np.inf, 0.0)
        falls = 0
        for lam in LAMBDAS.tolist():
            weights = solve(rows, design.variances, loss, lam, weights, _SEARCH_TOLERANCE)
            score = self.validation_scores_[lam] = rate((held_rows @ weights).cpu().numpy())
            # A tie goes to the penalty nearest to the usual default, a cost of one.
            rank = (score, -abs(np.log(lam * len(rows))))
            if rank > best_rank:
                best, best_rank = (lam, weights), rank
                falls = 0
            # Under a strong penalty the score can be flat or noisy long before it peaks.
            elif lam * len(rows) < 1 and (falls := falls + 1) == _PATIENCE:
                break
        return best

    def _loss(self, truth: np.ndarray) -> Loss:
        logistic = Logistic if self.multi_label_ else Softmax
        signs = signs_of(torch.as_tensor(truth, device=self.device), len(self.classes_))
        return (SquaredHinge if self.loss == "squared_hinge" else logistic)(signs)
