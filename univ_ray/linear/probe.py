"""The linear probe: one-vs-rest SVMs that choose their own regularisation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import expit, softmax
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
_MAX_HELD_OUT = 50_000  # rows that are drawn for validation
_FOLDS = 5
_SCARCE_ROWS = 2000
_SCARCE_SCORES = 100_000  # rows times classes, with which the cost of a fold grows
_USUAL_PENALTY = {"squared_hinge": 1.0, "logistic": 0.1}  # a good penalty, times the number of rows
_GAIN_PER_DECADE = 0.005  # away from the usual penalty, so that noise picks no extreme
_USUAL_INVERSE_TEMPERATURE = {"squared_hinge": 4.0, "logistic": 1.0}
_INVERSE_TEMPERATURES = np.logspace(-0.5, 1.5, 21).tolist()


def cross_validates(rows: int, classes: int) -> bool:
    """Return whether the data is so small that one split is too noisy, and folds are cheap."""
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
        inverse_temperature_: What `predict_proba` multiplies the scores by.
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
        sample_weight: ArrayLike | None = None,
    ) -> LinearProbe:
        """Fit to class labels, or to a multi-label matrix of 1, 0, and -1 for "does not count".

        `validation` is a mask of the rows on which to choose `lam`. `scorer` rates their scores,
        rows x classes; by default with accuracy or mAP. Without either, scarce data is
        cross-validated; otherwise a fifth of each class is drawn. `groups` names each row's
        group, such as a patient, which folds and drawn splits keep whole. `sample_weight` weighs
        each row in the loss, in the choice of `lam` and in the calibration; only the ratios matter.
        """
        with full_precision(self.device):
            self._fit(X, y, validation, scorer, groups, sample_weight)
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return each class's probability, rows x classes.

        The scores go through a softmax at the temperature that suited the held-out rows, or at a
        usual one if `lam` was given. Multi-label scores each go through a sigmoid.
        """
        logits = self.class_scores(X) * self.inverse_temperature_
        return expit(logits) if self.multi_label_ else softmax(logits, axis=1)

    def _fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        validation: ArrayLike | None,
        scorer: Scorer | None,
        groups: ArrayLike | None,
        sample_weight: ArrayLike | None,
    ) -> None:
        if self.loss not in ("squared_hinge", "logistic"):
            raise ValueError(f"loss={self.loss!r}; choose 'squared_hinge' or 'logistic'.")
        if self.lam is not None and not self.lam > 0:
            raise ValueError(f"lam={self.lam!r}; it must be positive, or None to have it chosen.")
        features, y_true = self._check_data(X, y)
        groups = numbered_groups(groups, len(y_true))
        row_weights, mean_weight = _normalize_weights(sample_weight, len(y_true))
        may_choose_split = self.lam is None and validation is None and scorer is None
        by_folds = may_choose_split and cross_validates(len(y_true), len(self.classes_))
        held_out = np.zeros(len(y_true), bool)
        if self.lam is None and not by_folds:
            held_out = self._validation_mask(
                y_true, validation, min(0.2, _MAX_HELD_OUT / len(y_true)), groups
            )
        if row_weights is not None and not row_weights[held_out].any():
            held_out[:] = False  # Rows without weight cannot choose a penalty.
        order = np.argsort(held_out, kind="stable")  # The search then takes slices, and no copies.
        design = Design(features, torch.as_tensor(order, device=self.device))
        labels = torch.as_tensor(y_true[order], device=self.device)
        problem = Problem(design.rows, design.variances, labels, len(self.classes_), self.loss)
        if row_weights is not None:
            ordered = torch.as_tensor(row_weights[order], device=self.device)
            problem = replace(problem, weights=ordered)
        if self.per_class and not self.multi_label_:
            row_weights = (1 if row_weights is None else row_weights) / np.bincount(y_true)[y_true]
        self.inverse_temperature_ = _USUAL_INVERSE_TEMPERATURE[self.loss]

        self.validation_scores_: dict[float, float] = {}
        self.lam_ = self.lam or 1 / len(y_true)
        weights = problem.zeros()
        if by_folds:
            folds = stratified_folds(y_true, _FOLDS, groups, self._draw_seed())
            self.lam_ = self._cross_validate(problem, y_true, folds, row_weights)
        elif held_out.any():
            held_out_weights = None if row_weights is None else row_weights[held_out]
            score_of = scorer or default_scorer(y_true[held_out], held_out_weights)
            count = int((~held_out).sum())
            self.lam_, weights = self._search(problem, count, score_of)
            if not self.multi_label_:
                counted = np.arange(held_out.sum())
                if held_out_weights is not None:
                    counted = counted[held_out_weights > 0]
                sample = counted[:: -(-len(counted) // _SCARCE_ROWS)]
                scores = (problem.rows[count + sample] @ weights).cpu().numpy()
                sample_weights = None if held_out_weights is None else held_out_weights[sample]
                self.inverse_temperature_ = _calibrate(
                    scores, y_true[held_out][sample], sample_weights
                )

        weights = solve(problem, self.lam_, weights, _FINAL_TOLERANCE)
        coefficients, intercepts = design.unproject(weights)
        self.coef_, self.intercept_ = coefficients.T.cpu().numpy(), intercepts.cpu().numpy()
        self.cost_ = 1 / (self.lam_ * len(y_true) * mean_weight * design.scale**2)

    def _cross_validate(
        self,
        problem: Problem,
        y_true: np.ndarray,
        folds: list[np.ndarray],
        row_weights: np.ndarray | None,
    ) -> float:
        """Return the penalty with the best out-of-fold scores, and calibrate on those scores.

        Penalties are tried from strong to weak, until two in a row bring no gain.
        """
        scored = np.zeros(len(y_true), bool)
        for held_out in folds:
            # No penalty gets a class right that the other folds lack.
            scored[held_out] = self.multi_label_ or np.isin(y_true[held_out], y_true[~held_out])
        if row_weights is not None:
            scored &= row_weights > 0
        if not scored.any():
            return self.lam_
        weights = None if row_weights is None else row_weights[scored]
        score_of = default_scorer(y_true[scored], weights)
        masks = [torch.as_tensor(held_out, device=self.device) for held_out in folds]
        paths = [_regularization_path(problem.of(~mask)) for mask in masks]
        pooled = np.zeros((len(y_true), len(self.classes_)), np.float32)
        criteria: dict[float, float] = {}
        out_of_fold: dict[float, np.ndarray] = {}
        stalled = 0
        for lam in LAMBDAS.tolist():
            for held_out, mask, path in zip(folds, masks, paths, strict=True):
                pooled[held_out] = (problem.rows[mask] @ next(path)).cpu().numpy()
            scores = out_of_fold[lam] = pooled[scored]
            criterion = self.validation_scores_[lam] = score_of(scores)
            if not self.multi_label_:
                criterion = -_brier(scores, y_true[scored], weights)[0]
            improves = criterion > max(criteria.values(), default=-np.inf)
            criteria[lam] = criterion
            if improves:
                stalled = 0
            elif lam * len(y_true) < 1 and (stalled := stalled + 1) == _PATIENCE:
                break
        usual = _USUAL_PENALTY[self.loss] / len(y_true)
        best = max(
            criteria, key=lambda lam: criteria[lam] - _GAIN_PER_DECADE * abs(np.log10(lam / usual))
        )
        if not self.multi_label_:
            self.inverse_temperature_ = _calibrate(out_of_fold[best], y_true[scored], weights)
        return best

    def _search(self, problem: Problem, count: int, score_of: Scorer) -> tuple[float, Tensor]:
        """Fit each penalty on the first `count` rows, and return the best one on the others."""
        best, best_rank = (self.lam_, problem.zeros()), (-np.inf, 0.0)
        stalled = 0
        for lam, weights in zip(
            LAMBDAS.tolist(), _regularization_path(problem.of(slice(count))), strict=True
        ):
            score = score_of((problem.rows[count:] @ weights).cpu().numpy())
            self.validation_scores_[lam] = score
            # A tie goes to the penalty nearest to the usual default, a cost of one.
            rank = (score, -abs(np.log(lam * count)))
            if rank > best_rank:
                best, best_rank = (lam, weights), rank
                stalled = 0
            # Under a strong penalty the score can be flat or noisy long before it peaks.
            elif lam * count < 1 and (stalled := stalled + 1) == _PATIENCE:
                break
        return best


def _regularization_path(problem: Problem) -> Iterator[Tensor]:
    """Yield the weights for each of `LAMBDAS`, warm-started by extrapolating the last two."""
    weights = start = problem.zeros()
    for number, lam in enumerate(LAMBDAS.tolist()):
        before, weights = weights, solve(problem, lam, start, _SEARCH_TOLERANCE)
        start = 2 * weights - before if number else weights
        yield weights


def _brier(
    scores: np.ndarray, y_true: np.ndarray, weights: np.ndarray | None, smoothing: float = 0.0
) -> tuple[float, float]:
    """Return the lowest Brier score of the scores' softmax, and its inverse temperature.

    Accuracy jumps with single rows. This is smooth, and also ignores the scale of the scores.
    """
    centred = torch.as_tensor(scores - scores.mean(1, keepdims=True))
    spread = centred.std().clamp(min=1e-30)
    centred /= spread
    targets = signs_of(torch.as_tensor(y_true), scores.shape[1]).clamp_(min=0)
    targets = targets * (1 - smoothing) + smoothing / scores.shape[1]

    def error(scale: float) -> float:
        squares = ((centred * scale).softmax(1) - targets).square_().sum(1)
        return float(np.average(squares.numpy(), weights=weights))

    return min((error(scale), scale / float(spread)) for scale in _INVERSE_TEMPERATURES)


def _calibrate(scores: np.ndarray, y_true: np.ndarray, weights: np.ndarray | None) -> float:
    """Fit the inverse temperature on held-out scores."""
    # Platt's label smoothing: a few rows that are all right must not prove certainty.
    return _brier(scores, y_true, weights, smoothing=2 / (len(y_true) + 2))[1]


def _normalize_weights(
    sample_weight: ArrayLike | None, rows: int
) -> tuple[np.ndarray | None, float]:
    """Check the rows' weights. Return them scaled to a mean of one, and their mean."""
    if sample_weight is None:
        return None, 1.0
    weights = np.asarray(sample_weight, float)
    if weights.shape != (rows,) or not np.isfinite(weights).all() or weights.min() < 0:
        raise ValueError(f"sample_weight must hold {rows} numbers, none of them negative.")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row.")
    return (weights / weights.mean()).astype(np.float32), float(weights.mean())
