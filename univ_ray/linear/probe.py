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
from univ_ray.linear.solver import Design, Problem, solve

LAMBDAS = np.logspace(-1, -8, 15)
_PATIENCE = 2
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 5e-3, 3e-4
_MOST_HELD = 50_000  # rows that are drawn for validation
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
        per_class: Whether each class counts alike in the choice of `lam`, rather than each row.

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
        per_class: bool = False,
    ) -> None:
        self.lam = lam
        self.loss = loss
        self.device = device
        self.random_state = random_state
        self.per_class = per_class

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
        is_free = self.lam is None and validation is None and scorer is None
        by_folds = is_free and cross_validates(len(truth), len(self.classes_))
        held = np.zeros(len(truth), bool)
        if self.lam is None and not by_folds:
            held = self._held_out(truth, validation, min(0.2, _MOST_HELD / len(truth)), groups)
        order = np.argsort(held, kind="stable")  # The search then takes slices, and no copies.
        design = Design(features, torch.as_tensor(order, device=self.device))
        labels = torch.as_tensor(truth[order], device=self.device)
        problem = Problem(design.rows, design.variances, labels, len(self.classes_), self.loss)

        self.validation_scores_: dict[float, float] = {}
        self.lam_ = self.lam or 1 / len(truth)
        weights = problem.zeros()
        if by_folds:
            folds = stratified_folds(truth, _FOLDS, groups, self._seed())
            self.lam_ = self._cross_validate(problem, truth, folds)
        elif held.any():
            rate = scorer or default_scorer(truth[held], self._row_weights(truth[held]))
            self.lam_, weights = self._search(problem, int((~held).sum()), rate)

        weights = solve(problem, self.lam_, weights, _FINAL_TOLERANCE)
        coefficients, intercepts = design.unproject(weights)
        self.coef_, self.intercept_ = coefficients.T.cpu().numpy(), intercepts.cpu().numpy()
        self.cost_ = 1 / (self.lam_ * len(truth) * design.scale**2)

    def _row_weights(self, truth: np.ndarray) -> np.ndarray | None:
        return 1 / np.bincount(truth)[truth] if self.per_class and not self.multi_label_ else None

    def _cross_validate(
        self, problem: Problem, truth: np.ndarray, folds: list[np.ndarray]
    ) -> float:
        """Walk down the penalties in all folds together, and judge their pooled scores."""
        scored = np.zeros(len(truth), bool)
        for held in folds:
            # No penalty gets a class right that the other folds lack.
            scored[held] = self.multi_label_ or np.isin(truth[held], truth[~held])
        if not scored.any():
            return self.lam_
        weights = self._row_weights(truth[scored])
        rate = default_scorer(truth[scored], weights)
        masks = [torch.as_tensor(held, device=self.device) for held in folds]
        paths = [_path(problem.of(~mask)) for mask in masks]
        pooled = np.zeros((len(truth), len(self.classes_)), np.float32)
        merits: dict[float, float] = {}
        falls = 0
        for lam in LAMBDAS.tolist():
            for held, mask, path in zip(folds, masks, paths, strict=True):
                pooled[held] = (problem.rows[mask] @ next(path)).cpu().numpy()
            score = self.validation_scores_[lam] = rate(pooled[scored])
            merit = score if self.multi_label_ else -_brier(pooled[scored], truth[scored], weights)
            gains = merit > max(merits.values(), default=-np.inf)
            merits[lam] = merit
            if gains:
                falls = 0
            elif lam * len(truth) < 1 and (falls := falls + 1) == _PATIENCE:
                break
        usual = _USUAL[self.loss] / len(truth)
        return max(merits, key=lambda lam: merits[lam] - _PRIOR * abs(np.log10(lam / usual)))

    def _search(self, problem: Problem, count: int, rate: Scorer) -> tuple[float, Tensor]:
        """Fit on the first `count` rows, and walk down the penalties until the rest score less."""
        best, best_rank = (self.lam_, problem.zeros()), (-np.inf, 0.0)
        falls = 0
        for lam, weights in zip(LAMBDAS.tolist(), _path(problem.of(slice(count))), strict=True):
            score = rate((problem.rows[count:] @ weights).cpu().numpy())
            self.validation_scores_[lam] = score
            # A tie goes to the penalty nearest to the usual default, a cost of one.
            rank = (score, -abs(np.log(lam * count)))
            if rank > best_rank:
                best, best_rank = (lam, weights), rank
                falls = 0
            # Under a strong penalty the score can be flat or noisy long before it peaks.
            elif lam * count < 1 and (falls := falls + 1) == _PATIENCE:
                break
        return best


def _path(problem: Problem) -> Iterator[Tensor]:
    """Yield each penalty's weights. A solve starts where the last two point."""
    weights = start = problem.zeros()
    for number, lam in enumerate(LAMBDAS.tolist()):
        before, weights = weights, solve(problem, lam, start, _SEARCH_TOLERANCE)
        start = 2 * weights - before if number else weights
        yield weights


def _brier(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray | None) -> float:
    """Compute the squared error of the scores' softmax, at the temperature that suits them best.

    Accuracy jumps with single rows. This is smooth, and as blind to the scale of the scores.
    """
    centred = torch.as_tensor(scores - scores.mean(1, keepdims=True))
    centred /= centred.std().clamp(min=1e-30)
    wanted = signs_of(torch.as_tensor(truth), scores.shape[1]).clamp_(min=0)
    errors = ((centred * sharpness).softmax(1) - wanted for sharpness in _SHARPNESSES)
    return min(
        float(np.average(error.square_().sum(1).numpy(), weights=weights)) for error in errors
    )
