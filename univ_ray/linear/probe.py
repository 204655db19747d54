"""The linear probe: one-vs-rest SVMs that choose their own regularisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import average_precision_score
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from univ_ray.data.splits import stratified_choice
from univ_ray.linear.solver import Design, Logistic, Loss, Softmax, SquaredHinge, solve

LAMBDAS = np.logspace(-1, -8, 15)
_PATIENCE = 2
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 3e-3, 3e-4


class LinearProbe(ClassifierMixin, BaseEstimator):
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
        scorer: Callable[[np.ndarray], float] | None = None,
    ) -> LinearProbe:
        """Fit to class labels, or to a multi-label matrix of 1, 0, and -1 for "does not count".

        `validation` is a mask of the rows on which to choose `lam`; by default a fifth of each
        class. `scorer` rates their scores, rows x classes; by default with accuracy or mAP.
        """
        if self.loss not in ("squared_hinge", "logistic"):
            raise ValueError(f"loss={self.loss!r}; choose 'squared_hinge' or 'logistic'.")
        if self.lam is not None and not self.lam > 0:
            raise ValueError(f"lam={self.lam!r}; it must be positive, or None to have it chosen.")
        several = y is not None and np.asarray(y).ndim == 2 and np.asarray(y).shape[1] > 1
        features, labels = validate_data(
            self, X, y, dtype=[np.float32, np.float64], multi_output=several
        )
        self.multi_label_ = several
        signs = self._signs(labels)
        design = Design(self._tensor(features))
        weights = design.rows.new_zeros(design.rows.shape[1], signs.shape[1])

        self.validation_scores_: dict[float, float] = {}
        self.lam_ = self.lam or 1 / len(signs)
        if self.lam is None:
            held = self._hold_out(signs) if validation is None else np.asarray(validation, bool)
            if held.shape != (len(signs),) or held.all():
                raise ValueError(f"validation must mask some of the {len(signs)} rows, not all.")
            if held.any():
                rate = scorer or (lambda scores: self._default_score(signs[held], scores))
                self.lam_, weights = self._search(design, signs, held, rate, weights)

        loss = self._loss(signs)
        weights = solve(design.rows, design.variances, loss, self.lam_, weights, _FINAL_TOLERANCE)
        coefficients, intercepts = design.unproject(weights)
        self.coef_, self.intercept_ = coefficients.T.cpu().numpy(), intercepts.cpu().numpy()
        self.cost_ = 1 / (self.lam_ * len(signs) * design.scale**2)
        return self

    def class_scores(self, X: ArrayLike) -> np.ndarray:
        """Rows x classes, also for two classes."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=[np.float32, np.float64], reset=False)
        return features @ self.coef_.T + self.intercept_

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """As `class_scores`, but one column for two classes, as scikit-learn expects."""
        scores = self.class_scores(X)
        binary = scores.shape[1] == 2 and not self.multi_label_
        return (scores[:, 1] - scores[:, 0]) / 2 if binary else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        scores = self.class_scores(X)
        return (scores > 0).astype(int) if self.multi_label_ else self.classes_[scores.argmax(1)]

    def _search(
        self,
        design: Design,
        signs: np.ndarray,
        held: np.ndarray,
        rate: Callable[[np.ndarray], float],
        weights: torch.Tensor,
    ) -> tuple[float, torch.Tensor]:
        """Walk down the penalties, each solve starting from the last one's weights."""
        mask = torch.as_tensor(held, device=self.device)
        rows, held_rows, loss = design.rows[~mask], design.rows[mask], self._loss(signs[~held])
        best, best_rank, falls = (self.lam_, weights), (-np.inf, 0.0), 0
        for lam in LAMBDAS.tolist():
            weights = solve(rows, design.variances, loss, lam, weights, _SEARCH_TOLERANCE)
            score = self.validation_scores_[lam] = rate((held_rows @ weights).cpu().numpy())
            # A tie goes to the penalty nearest to the usual default, a cost of one.
            rank = (score, -abs(np.log(lam * len(rows))))
            if rank > best_rank:
                best, best_rank, falls = (lam, weights), rank, 0
            # Under a strong penalty the score can be flat or noisy long before it peaks.
            elif lam * len(rows) < 1 and (falls := falls + 1) == _PATIENCE:
                break
        return best

    def _signs(self, labels: np.ndarray) -> np.ndarray:
        if self.multi_label_:
            if not np.isin(labels, (-1, 0, 1)).all() or not (labels == 0).any():
                raise ValueError("A multi-label matrix holds 1 (yes), 0 (no) and -1 (ignored).")
            self.classes_ = np.arange(labels.shape[1])
            return (labels == 1).astype(np.int8) - (labels == 0)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds only one class, and a classifier needs two.")
        return np.where(indices[:, None] == np.arange(len(self.classes_)), np.int8(1), np.int8(-1))

    def _loss(self, signs: np.ndarray) -> Loss:
        logistic = Logistic if self.multi_label_ else Softmax
        return (SquaredHinge if self.loss == "squared_hinge" else logistic)(self._tensor(signs))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(np.require(array, np.float32, ["C", "W"]), device=self.device)

    def _hold_out(self, signs: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        return stratified_choice(signs.argmax(1), 0.2, rng)

    def _default_score(self, signs: np.ndarray, scores: np.ndarray) -> float:
        if not self.multi_label_:
            return float(np.mean(scores.argmax(1) == signs.argmax(1)))
        precisions = [
            average_precision_score(truth[truth != 0] > 0, column[truth != 0])
            for truth, column in zip(signs.T, scores.T, strict=True)
            if (truth > 0).any()
        ]
        return float(np.mean(precisions or [0]))
