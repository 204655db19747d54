"""The linear probe: one-vs-rest SVMs that choose their own regularisation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from univ_ray.linear.base import (
    LinearClassifier,
    Scorer,
    default_scorer,
    full_precision,
    numbered_groups,
    stratified_folds,
)
from univ_ray.linear.objectives import signs_of
from univ_ray.linear.solver import Design, Logistic, Loss, Softmax, SquaredHinge, solve

LAMBDAS = np.logspace(-1, -8, 15)
_PATIENCE = 2
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 1e-2, 3e-4
_FOLDS = 5
_SCARCE_ROWS = 2000
_SCARCE_SCORES = 100_000  # rows times classes, with which the cost of a fold grows
_USUAL = {"squared_hinge": 1.0, "logistic": 0.1}  # a good penalty, times the number of rows
_PRIOR = 0.005  # what each decade away from it must gain, so that noise does not pick an edge
_SHARPNESSES = np.logspace(-0.5, 1.5, 21).tolist()


def cross_validates(rows: int, classes: int) -> bool:
    """Tell whether data is so scarce that one split is too noisy, and folds are cheap."""
    return rows <= _SCARCE_ROWS and rows * classes <= _SCARCE_SCORES


class LinearProbe(LinearClassifier):
    """Linear classifiers for all classes at once, on the CPU or a GPU.

    It minimises `lam / 2 * |W|^2 + mean loss` on features that are centred and scaled to a mean
    squared norm of one, so `lam` means the same at any scale.

    Args:
        lam: The penalty. By default it is chosen on validation rows or by cross-validation, from
            strong to weak until the score falls; the classifiers are then fitted on all rows.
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
        groups: ArrayLike | None = None,
    ) -> LinearProbe:
        """Fit to class labels, or to a multi-label matrix of 1, 0, and -1 for "does not count".

        `validation` is a mask of the rows on which to choose `lam`. `scorer` rates their scores,
        rows x classes; by default with accuracy or mAP. Without either, scarce data is
        cross-validated; otherwise a fifth of each class is drawn. `groups` names each row's
        group, such as a patient, which folds and drawn splits keep whole.
        """
        with full_precision(self.device):
            self._fit(X, y, validation, scorer, groups)
        return self

    def _fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        validation: ArrayLike | None,
        scorer: Scorer | None,
        groups: ArrayLike | None,
    ) -> None:
        if self.loss not in ("squared_hinge", "logistic"):
            raise ValueError(f"loss={self.loss!r}; choose 'squared_hinge' or 'logistic'.")
        if self.lam is not None and not self.lam > 0:
            raise ValueError(f"lam={self.lam!r}; it must be positive, or None to have it chosen.")
        features, truth = self._checked(X, y)
        groups = numbered_groups(groups, len(truth))
        design = Design(features)
        weights = design.rows.new_zeros(design.rows.shape[1], len(self.classes_))

        self.validation_scores_: dict[float, float] = {}
        self.lam_ = self.lam or 1 / len(truth)
        is_free = self.lam is None and validation is None and scorer is None
        if is_free and cross_validates(len(truth), len(self.classes_)):
            folds = stratified_folds(truth, _FOLDS, groups, self._seed())
            self.lam_ = self._cross_validate(design, truth, folds)
        elif self.lam is None:
            held = self._held_out(truth, validation, 0.2, groups)
            if held.any():
                rate = scorer or default_scorer(truth[held])
                self.lam_, weights = self._search(design, truth, held, rate, weights)

        loss = self._loss(truth)
        weights = solve(design.rows, design.variances, loss, self.lam_, weights, _FINAL_TOLERANCE)
        coefficients, intercepts = design.unproject(weights)
        self.coef_, self.intercept_ = coefficients.T.cpu().numpy(), intercepts.cpu().numpy()
        self.cost_ = 1 / (self.lam_ * len(truth) * design.scale**2)

    def _cross_validate(self, design: Design, truth: np.ndarray, folds: list[np.ndarray]) -> float:
        """Walk down the penalties in all folds together, and judge their pooled scores."""
        scored = np.zeros(len(truth), bool)
        for held in folds:
            # No penalty gets a class right that the other folds lack.
            scored[held] = self.multi_label_ or np.isin(truth[held], truth[~held])
        if not scored.any():
            return self.lam_
        rate = default_scorer(truth[scored])
        paths = [self._path(design, truth, held) for held in folds]
        pooled = np.zeros((len(truth), len(self.classes_)), np.float32)
        merits: dict[float, float] = {}
        falls = 0
        for lam in LAMBDAS.tolist():
            for held, path in zip(folds, paths, strict=True):
                pooled[held] = next(path)[1]
            score = self.validation_scores_[lam] = rate(pooled[scored])
            merit = score if self.multi_label_ else -_brier(pooled[scored], truth[scored])
            gains = merit > max(merits.values(), default=-np.inf)
            merits[lam] = merit
            if gains:
                falls = 0
            elif lam * len(truth) < 1 and (falls := falls + 1) == _PATIENCE:
                break
        usual = _USUAL[self.loss] / len(truth)
        return max(merits, key=lambda lam: merits[lam] - _PRIOR * abs(np.log10(lam / usual)))

    def _path(
        self, design: Design, truth: np.ndarray, held: np.ndarray
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yield each penalty's weights and `held` scores, each solve starting from the last."""
        mask = torch.as_tensor(held, device=self.device)
        rows = design.rows[~mask]
        held_rows = design.rows[mask]
        loss = self._loss(truth[~held])
        weights = rows.new_zeros(rows.shape[1], len(self.classes_))
        for lam in LAMBDAS.tolist():
            weights = solve(rows, design.variances, loss, lam, weights, _SEARCH_TOLERANCE)
            yield weights, (held_rows @ weights).cpu().numpy()

    def _search(
        self, design: Design, truth: np.ndarray, held: np.ndarray, rate: Scorer, weights: Tensor
    ) -> tuple[float, Tensor]:
        """Walk down the penalties until the score of the `held` rows falls."""
        count = int((~held).sum())
        best, best_rank = (self.lam_, weights), (-np.inf, 0.0)
        falls = 0
        path = self._path(design, truth, held)
        for lam, (weights, scores) in zip(LAMBDAS.tolist(), path, strict=True):
            score = self.validation_scores_[lam] = rate(scores)
            # A tie goes to the penalty nearest to the usual default, a cost of one.
            rank = (score, -abs(np.log(lam * count)))
            if rank > best_rank:
                best, best_rank = (lam, weights), rank
                falls = 0
            # Under a strong penalty the score can be flat or noisy long before it peaks.
            elif lam * count < 1 and (falls := falls + 1) == _PATIENCE:
                break
        return best

    def _loss(self, truth: np.ndarray) -> Loss:
        return loss_named(self.loss, truth, len(self.classes_), self.device)


def loss_named(name: str, truth: np.ndarray, classes: int, device: str) -> Loss:
    logistic = Logistic if truth.ndim == 2 else Softmax
    signs = signs_of(torch.as_tensor(truth, device=device), classes)
    return (SquaredHinge if name == "squared_hinge" else logistic)(signs)


def _brier(scores: np.ndarray, truth: np.ndarray) -> float:
    """Compute the squared error of the scores' softmax, at the temperature that suits them best.

    Accuracy jumps with single rows. This is smooth, and as blind to the scale of the scores.
    """
    centred = torch.as_tensor(scores - scores.mean(1, keepdims=True))
    centred /= centred.std().clamp(min=1e-30)
    wanted = signs_of(torch.as_tensor(truth), scores.shape[1]).clamp_(min=0)
    errors = ((centred * sharpness).softmax(1) - wanted for sharpness in _SHARPNESSES)
    return min(float(error.square_().sum(1).mean()) for error in errors)
