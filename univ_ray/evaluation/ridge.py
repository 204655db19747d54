"""Linear classifiers in closed form, with exact cross-validation from one matrix inverse.

With K the kernel of n rows, H = (K + 1 + penalties)^-1 gives ridge regression's dual weights, and
its blocks give the predictions for a fold as if that fold had been left out. The 1 stands for a
constant feature. Linear discriminant analysis (LDA) follows from the same H, by the Woodbury
identity: its within-class scatter is ridge's total scatter less a matrix whose rank is the number
of classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, inv


@dataclass(frozen=True)
class DualClassifier:
    """Scores `(k + 1) @ duals + offsets`, where k holds the kernel's values for one image."""

    duals: np.ndarray  # rows x classes
    offsets: np.ndarray
    out_of_fold: np.ndarray  # rows x classes: each row's scores without its fold


class CrossValidatedRidge:
    """Fits on all rows, and without each fold.

    Args:
        kernel: The rows' inner products.
        penalty: On the squared weights, against the sum of the rows' weighted squared errors.
        positives: Rows x classes, with 1 where the row has the class. LDA needs one in each row,
            and one in each column.
        row_weights: How much each row counts.
        folds: The row numbers of each fold. Each row is in one.
    """

    def __init__(
        self,
        kernel: np.ndarray,
        penalty: float,
        positives: np.ndarray,
        row_weights: np.ndarray,
        folds: Sequence[np.ndarray],
    ) -> None:
        self.penalty = penalty
        self.positives = positives.astype(float)
        self.row_weights = row_weights
        self.folds = folds
        # In double precision, since LDA divides by residuals that can be tiny.
        self.inverse = inv(kernel + np.diag(penalty / row_weights) + 1.0, assume_a="pos")
        self._blocks = [cho_factor(self.inverse[np.ix_(fold, fold)]) for fold in folds]

    def regress(self, targets: np.ndarray) -> DualClassifier:
        """Fit ridge regression to any targets, rows x classes."""
        duals = self.inverse @ targets
        predictions = np.array(targets, float)
        for fold, block in zip(self.folds, self._blocks, strict=True):
            predictions[fold] -= cho_solve(block, duals[fold])
        return DualClassifier(duals, np.zeros(targets.shape[1]), predictions)

    def discriminate(self) -> DualClassifier:
        """Fit LDA with equal priors, with the penalty added to the within-class scatter.

        A class that the other folds lack gets a row's lowest score.
        """
        ridge = self.regress(self.positives)
        masses = self.row_weights[:, None] * self.positives

        def solve(train: np.ndarray, gram: np.ndarray) -> tuple[np.ndarray, ...]:
            sizes = masses[train].sum(0)
            present = sizes > 0
            mixing = inv(self.penalty * gram[np.ix_(present, present)])
            return present, mixing, (1 / sizes[present] - mixing.diagonal()) / 2

        every_row = np.arange(len(masses))
        gram = self.positives.T @ ridge.duals
        scores = np.empty_like(ridge.out_of_fold)
        for fold in self.folds:
            residuals = self.positives[fold] - ridge.out_of_fold[fold]
            without_fold = gram - ridge.duals[fold].T @ residuals
            present, mixing, offsets = solve(np.delete(every_row, fold), without_fold)
            known = ridge.out_of_fold[np.ix_(fold, present)] @ mixing + offsets
            scores[fold] = known.min(1, keepdims=True)
            scores[np.ix_(fold, present)] = known
        _, mixing, offsets = solve(every_row, gram)
        return DualClassifier(ridge.duals @ mixing, offsets, scores)

    def regress_within_classes(self, targets: np.ndarray) -> DualClassifier:
        """Regress the targets' deviations from their class means, and add half of a class's mean.

        This is ridge regression with a free intercept for each class. Of those intercepts, column
        c keeps half of class c's own, as a nearest-mean classifier does. A class that the other
        folds lack takes the others' average.
        """
        ridge, plain = self.regress(self.positives), self.regress(targets)

        def solve(present: np.ndarray, gram: np.ndarray, cross: np.ndarray) -> tuple:
            intercepts = np.linalg.solve(gram[np.ix_(present, present)], cross[present])
            diagonal = intercepts[:, present].diagonal()
            offsets = np.full(len(present), diagonal.mean() / 2)
            offsets[present] = diagonal / 2
            return intercepts, offsets

        gram, cross = self.positives.T @ ridge.duals, self.positives.T @ plain.duals
        scores = plain.out_of_fold.copy()
        for fold in self.folds:
            present = self.positives.sum(0) > self.positives[fold].sum(0)
            intercepts, offsets = solve(
                present,
                gram - ridge.duals[fold].T @ (self.positives[fold] - ridge.out_of_fold[fold]),
                cross - ridge.duals[fold].T @ (targets[fold] - plain.out_of_fold[fold]),
            )
            scores[fold] += offsets - ridge.out_of_fold[np.ix_(fold, present)] @ intercepts
        intercepts, offsets = solve(np.ones(len(gram), bool), gram, cross)
        return DualClassifier(plain.duals - ridge.duals @ intercepts, offsets, scores)
