"""What the linear estimators share: scikit-learn's conventions, labels, and validation rows."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from univ_ray.data.draws import stratified_choice

Scorer = Callable[[np.ndarray], float]  # rates the validation rows' scores, rows x classes


class LinearClassifier(ClassifierMixin, BaseEstimator):
    coef_: np.ndarray
    intercept_: np.ndarray
    device: str
    random_state: int | None

    def class_scores(self, X: ArrayLike) -> np.ndarray:
        """Score each row for each class: rows x classes, also for two classes."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=[np.float32, np.float64], reset=False)
        return features @ self.coef_.T + self.intercept_

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Score as `class_scores`, but in one column for two classes, as scikit-learn expects."""
        scores = self.class_scores(X)
        binary = scores.shape[1] == 2 and not self.multi_label_
        return (scores[:, 1] - scores[:, 0]) / 2 if binary else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        scores = self.class_scores(X)
        return (scores > 0).astype(int) if self.multi_label_ else self.classes_[scores.argmax(1)]

    def top_k_score(self, X: ArrayLike, y: ArrayLike, k: int = 5) -> float:
        """Return the share of rows whose class is among the `k` best."""
        best = np.argsort(-self.class_scores(X), axis=1, kind="stable")[:, :k]
        return float(np.mean((self.classes_[best] == np.asarray(y)[:, None]).any(1)))

    def _check_data(self, X: ArrayLike, y: ArrayLike) -> tuple[torch.Tensor, np.ndarray]:
        """Set `classes_`. Return features on the device, and class indices or a label matrix."""
        multi_label = y is not None and np.asarray(y).ndim == 2 and np.asarray(y).shape[1] > 1
        features, labels = validate_data(
            self, X, y, dtype=[np.float32, np.float64], multi_output=multi_label
        )
        self.multi_label_ = multi_label
        if multi_label:
            if not np.isin(labels, (-1, 0, 1)).all() or not (labels == 0).any():
                raise ValueError("A multi-label matrix holds 1 (yes), 0 (no) and -1 (ignored).")
            self.classes_ = np.arange(labels.shape[1])
            y_true = labels.astype(np.int8)
        else:
            check_classification_targets(labels)
            self.classes_, y_true = np.unique(labels, return_inverse=True)
            if len(self.classes_) < 2:
                raise ValueError("y holds only one class, and a classifier needs two.")
        features = np.require(features, np.float32, ["C", "W"])
        return torch.as_tensor(features, device=self.device), y_true

    def _draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def _validation_mask(
        self,
        y_true: np.ndarray,
        validation: ArrayLike | None,
        share: float,
        groups: np.ndarray | None,
    ) -> np.ndarray:
        if validation is None:
            rng = np.random.default_rng(self._draw_seed())
            return stratified_choice(_strata(y_true), share, rng, groups)
        held_out = np.asarray(validation, bool)
        if held_out.shape != (len(y_true),) or held_out.all():
            raise ValueError(f"validation must mask some of the {len(y_true)} rows, not all.")
        return held_out


def stratified_folds(
    y_true: np.ndarray, count: int, groups: np.ndarray | None, seed: int
) -> list[np.ndarray]:
    """Return masks of up to `count` stratified folds that keep groups whole, or none at all."""
    strata = _strata(y_true)
    count = min(count, int(np.bincount(strata).max()))
    if groups is not None:
        count = min(count, len(np.unique(groups)))
    if count < 2:
        return []
    kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splits = kind(count, shuffle=True, random_state=seed).split(strata, strata, groups)
        folds = [held_out for _, held_out in splits]
    rows = np.arange(len(y_true))
    return [np.isin(rows, held_out) for held_out in folds if 0 < len(held_out) < len(rows)]


def numbered_groups(groups: ArrayLike | None, rows: int) -> np.ndarray | None:
    """Check that each row has a group, and number the groups from zero."""
    if groups is None:
        return None
    names = np.asarray(groups)
    if names.shape != (rows,):
        raise ValueError(f"groups has shape {names.shape}; give one for each of the {rows} rows.")
    return np.unique(names.astype(str), return_inverse=True)[1]


def full_precision(device: str) -> torch.autocast:
    """Turn off a caller's autocast: the solvers need float32."""
    return torch.autocast(torch.device(device).type, enabled=False)


def _strata(y_true: np.ndarray) -> np.ndarray:
    return y_true.argmax(1) if y_true.ndim == 2 else y_true


def default_scorer(y_true: np.ndarray, weights: np.ndarray | None = None) -> Scorer:
    """Build a scorer of accuracy, by the rows' `weights`, or of mAP for a multi-label matrix."""

    def score(scores: np.ndarray) -> float:
        if y_true.ndim == 1:
            return float(np.average(scores.argmax(1) == y_true, weights=weights))
        precisions = [
            average_precision_score(labels[labels >= 0], column[labels >= 0])
            for labels, column in zip(y_true.T, scores.T, strict=True)
            if (labels == 1).any()
        ]
        return float(np.mean(precisions or [0]))

    return score
