"""The stacked head of a target that is too large for kernels. Its time is linear in the rows.

One pass sums the features' moments, from which ridge regression and linear discriminant analysis
(LDA) follow in closed form. They are stacked with the class names, and gradient descent on the log
loss may go on from there. Rows are read a batch at a time, so the features may be a file on disk.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.head import (
    MOST_ROWS,
    PROBE_PRIOR,
    list_class_offsets,
    weigh_names,
    weigh_rows,
)
from univ_ray.evaluation.stacking import fit_stacking_weights, log_losses
from univ_ray.evaluation.target import Target, allocate_features
from univ_ray.evaluation.validation import Validation

# For features whose total variance is one, as in `head`.
_RIDGE_PENALTY, _LDA_PENALTIES = 0.5, (0.5, 4.0)
_LEAST_PENALTY = 1e-6  # for each row; below it, float32 sums hold rounding errors
_BLOCK_ROWS = 4096
_EPOCHS = 4
_STEPS_AN_EPOCH, _MOST_BATCH = 100, 1024
_RATE = 0.1  # Adam's, times the root of the width, since the whitened columns' changes add up
_DAMPING = 0.5  # of the mean variance; it keeps whitening from amplifying noise
_DESCENT_SHARES = (0.0, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class LargeHead:
    """A head that has learnt from all rows, and what left-out rows say of it."""

    classifier: Classifier  # not yet calibrated
    scored: np.ndarray  # masks the rows that were scored
    logits: np.ndarray  # of those rows, out of fold
    name_share: float  # of the weight that went to the class names
    loss_at_half: float  # the points that it loses with half of the labels


@dataclass(frozen=True)
class _Moments:
    """Weighted sums over some rows' centred features, in float64."""

    size: Tensor
    total: Tensor
    scatter: Tensor  # features x features
    class_sizes: Tensor
    class_totals: Tensor  # features x classes

    def __sub__(self, other: _Moments) -> _Moments:
        return _Moments(*map(torch.sub, vars(self).values(), vars(other).values()))

    @property
    def centred_scatter(self) -> Tensor:
        return self.scatter - torch.outer(self.total, self.total) / self.size


class StreamedHead:
    """Fits linear classifiers on subsets of a target's rows, and scores them out of fold.

    A classifier is one matrix for centred features, with the offsets as its last row.

    Args:
        target: The rows, in a shuffled order. Their parts are weighed already.
        validation: Which of them are scored, unless a network was trained on them.
        names: Classifiers from the class names, each classes x features.
        metric: If it is per class, every class weighs the same.
        device: Where the passes run.
    """

    def __init__(
        self,
        target: Target,
        validation: Validation,
        names: Sequence[np.ndarray],
        metric: str,
        device: str = "cpu",
    ) -> None:
        self.target = target
        self.metric = metric
        self.device = device
        self.multi_label = target.truth.ndim == 2
        self.row_weights = weigh_rows(target.truth, metric).astype(np.float32)
        self.scored = validation.scored
        if target.trained_on is not None:
            self.scored = self.scored & ~target.trained_on
        self.held = target.of(self.scored)
        self.folds = [fold for fold in validation.folds if fold[self.scored].any()]
        self.mean = self._upload(self.held.features.mean(0))
        self.moments = self._sum_moments(np.ones(len(target.truth), bool))
        self.names = [self._upload(matrix.T) for matrix in names]

    def cross_validate(self) -> tuple[np.ndarray, float]:
        """Return the scored rows' logits in closed form, and the class names' share of those."""
        _, classifiers, name_share = self._stacked
        return self._score(classifiers), name_share

    def fit(self) -> LargeHead:
        """Fit on all rows: in closed form, and then by as much of a descent as lowers the loss."""
        weights, starts, name_share = self._stacked
        ends = [self._descend(start, ~fold) for start, fold in zip(starts, self.folds, strict=True)]
        row_weights = weigh_rows(self.held.truth, self.metric)

        def score_at(share: float) -> np.ndarray:
            return self._score([a.lerp(b, share) for a, b in zip(starts, ends, strict=True)])

        share = min(
            _DESCENT_SHARES, key=lambda s: row_weights @ log_losses(score_at(s), self.held.truth)
        )

        def fit_on(rows: np.ndarray, moments: _Moments) -> Tensor:
            start = torch.tensordot(weights, self._fit_members(moments), 1)
            return start.lerp(self._descend(start, rows), share) if share else start

        logits, every_row = score_at(share), np.ones(len(self.scored), bool)
        classifier = self._as_classifier(fit_on(every_row, self.moments), every_row)

        half = ~self.folds[0] & (np.random.default_rng(0).random(len(every_row)) < 0.5)
        halved = self._as_classifier(fit_on(half, self._sum_moments(half)), half)
        is_first = self.folds[0][self.scored]
        first = self.held.of(is_first)
        loss_at_half = first.score(logits[is_first], self.metric)
        loss_at_half -= first.score(halved.margins(first.features), self.metric)
        return LargeHead(classifier, self.scored, logits, name_share, loss_at_half)

    @cached_property
    def _stacked(self) -> tuple[Tensor, list[Tensor], float]:
        """The members' weights, their sum without each fold, and the names' share."""
        members = [self._fit_members(self.moments - self._sum_moments(f)) for f in self.folds]
        # A few weights need few rows, and those whose class is in another fold too.
        sampled = np.random.default_rng(0).permutation(len(self.held.truth)) < MOST_ROWS
        scores, rows = [], []
        for fold, of_fold in zip(self.folds, members, strict=True):
            counted = sampled & fold[self.scored]
            if not self.multi_label:
                counted &= np.isin(self.held.truth, self.target.truth[~fold])
            centred = self._upload(self.held.features[counted]) - self.mean
            scores.append((centred @ of_fold[:, :-1] + of_fold[:, -1:]).cpu().numpy())
            rows.append(np.flatnonzero(counted))
        sample, stacked = self.held.of(np.concatenate(rows)), np.concatenate(scores, 1)
        if not self.multi_label:
            stacked -= stacked.mean(2, keepdims=True)

        probes = 1 if self.multi_label else 1 + len(_LDA_PENALTIES)
        of_names = slice(probes, probes + 2 * len(self.names))
        positives = sample.positives(np.arange(len(sample.truth)))
        priors = [PROBE_PRIOR / probes] * probes
        priors += [weigh_names(s, positives) / (2 * len(self.names)) for s in stacked[of_names]]
        priors += [prior for _, prior in self._class_offsets]
        spreads = np.ones(len(priors), np.float32)
        if len(sample.truth):
            spreads[: of_names.stop] = stacked[: of_names.stop].std((1, 2)).clip(min=1e-12)
        stacked /= spreads[:, None, None]
        row_weights = weigh_rows(sample.truth, self.metric)
        shares = fit_stacking_weights(stacked, sample.truth, row_weights, np.array(priors))
        weights = self._upload((shares / spreads).astype(np.float32))
        name_share = float(shares[of_names].sum() / shares[: of_names.stop].sum())
        return weights, [torch.tensordot(weights, of_fold, 1) for of_fold in members], name_share

    @cached_property
    def _class_offsets(self) -> list[tuple[np.ndarray, float]]:
        sizes = self.target.class_sizes().clip(min=1)
        return list_class_offsets(sizes, len(self.target.truth), self.multi_label)

    def _fit_members(self, moments: _Moments) -> Tensor:
        """Stack the probes, two classifiers for each set of names, and the classes' offsets."""
        mean = moments.total / moments.size
        deviations = moments.class_totals - torch.outer(mean, moments.class_sizes)
        scatter = moments.centred_scatter
        identity = torch.eye(len(mean), dtype=mean.dtype, device=self.device)

        def solve(matrix: Tensor, penalty: float, right: Tensor) -> Tensor:
            penalty = max(penalty, _LEAST_PENALTY * float(moments.size))
            factor = torch.linalg.cholesky(matrix.add(identity, alpha=penalty))
            return torch.cholesky_solve(right, factor)

        ridge = solve(scatter, _RIDGE_PENALTY, deviations)
        shares = 0 if self.multi_label else moments.class_sizes / moments.size
        members = [(ridge, shares - mean @ ridge)]
        if not self.multi_label:
            # A class without rows is left with rounding errors, which must not be magnified.
            class_means = deviations / moments.class_sizes.clamp(min=1e-2)
            within = scatter - class_means @ deviations.T
            for penalty in _LDA_PENALTIES:
                lda = moments.size * solve(within, penalty, class_means)
                members.append((lda, -(class_means * lda).sum(0) / 2 - mean @ lda))
        for matrix in self.names:  # They count as they are, and without their bias.
            bias = self.mean @ matrix
            members += [(matrix, bias - bias.mean()), (matrix, torch.zeros_like(bias))]
        members += [(0 * ridge, self._upload(offsets)) for offsets, _ in self._class_offsets]
        return torch.stack([torch.vstack([m.float(), offsets.float()]) for m, offsets in members])

    @cached_property
    def _whitened(self) -> tuple[Tensor, np.ndarray]:
        """The matrix that whitens the centred features, and all rows times it."""
        covariance = self.moments.centred_scatter / self.moments.size
        covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean() + 1e-12)
        whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T.float()
        rows, width = self.target.features.shape
        whitened = allocate_features(rows, width, np.float16)
        for numbers in _in_blocks(np.arange(len(whitened))):
            centred = self._upload(self.target.features[numbers]) - self.mean
            whitened[numbers] = (centred @ whitening).half().cpu().numpy()
        return whitening, whitened

    @torch.enable_grad()
    def _descend(self, start: Tensor, rows: np.ndarray) -> Tensor:
        """Minimise the log loss on the masked rows, by Adam on whitened features."""
        whitening, whitened = self._whitened
        weights = torch.linalg.solve_triangular(whitening, start[:-1], upper=True)
        classifier = torch.vstack([weights, start[-1]]).requires_grad_()
        numbers = np.flatnonzero(rows)
        size = int(np.clip(len(numbers) // _STEPS_AN_EPOCH, 1, _MOST_BATCH))
        batches = np.array_split(numbers, max(1, len(numbers) // size))
        optimizer = torch.optim.Adam([classifier], _RATE / len(whitening) ** 0.5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _EPOCHS * len(batches))
        rng = np.random.default_rng(0)
        for index in np.concatenate([rng.permutation(len(batches)) for _ in range(_EPOCHS)]):
            features, y_true, row_weights = self._read(whitened, batches[index])
            logits = torch.addmm(classifier[-1], features.float(), classifier[:-1])
            optimizer.zero_grad()
            (_log_losses(logits, y_true) @ row_weights / size).backward()
            optimizer.step()
            schedule.step()
        classifier = classifier.detach()
        return torch.vstack([whitening @ classifier[:-1], classifier[-1]])

    def _score(self, classifiers: Sequence[Tensor]) -> np.ndarray:
        """Score each fold's rows. A class that the other folds lack gets a row's lowest logit."""
        logits = np.empty((len(self.held.truth), len(self.target.classes)), np.float32)
        for fold, matrix in zip(self.folds, classifiers, strict=True):
            rows = fold[self.scored]
            margins = self._as_classifier(matrix, ~fold).margins(self.held.features[rows])
            lowest = margins.min(1, keepdims=True, where=np.isfinite(margins), initial=np.inf)
            logits[rows] = np.maximum(margins, lowest)
        return logits

    def _as_classifier(self, matrix: Tensor, rows: np.ndarray) -> Classifier:
        """Undo the centring. A class that the masked rows lack is never predicted."""
        weights = matrix[:-1].T.contiguous().cpu().numpy()
        biases = (matrix[-1] - self.mean @ matrix[:-1]).cpu().numpy()
        if not self.multi_label:
            biases[np.bincount(self.target.truth[rows], minlength=len(biases)) == 0] = -np.inf
        return Classifier(weights, biases, self.target.classes, self.multi_label, "logistic")

    def _sum_moments(self, rows: np.ndarray) -> _Moments:
        width, classes = len(self.mean), len(self.target.classes)
        shapes = (), (width,), (width, width), (classes,), (width, classes)
        sums = _Moments(*(self.mean.new_zeros(shape, dtype=torch.float64) for shape in shapes))
        for numbers in _in_blocks(np.flatnonzero(rows)):
            features, y_true, weights = self._read(self.target.features, numbers)
            features -= self.mean
            weighted = features * weights[:, None]
            sums.size.add_(weights.double().sum())
            sums.total.add_(weighted.double().sum(0))
            sums.scatter.add_(weighted.T @ features)
            if self.multi_label:
                positives = (y_true == 1).float()
                sums.class_sizes.add_(weights @ positives)
                sums.class_totals.add_(weighted.T @ positives)
            else:
                sums.class_sizes.index_add_(0, y_true, weights.double())
                sums.class_totals.index_add_(1, y_true, weighted.T.double())
        return sums

    def _read(self, features: np.ndarray, numbers: np.ndarray) -> list[Tensor]:
        """Copy these rows' features, labels and weights to the device."""
        arrays = features, self.target.truth, self.row_weights
        return [self._upload(array[numbers]) for array in arrays]

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _in_blocks(numbers: np.ndarray) -> list[np.ndarray]:
    return np.split(numbers, range(_BLOCK_ROWS, len(numbers), _BLOCK_ROWS))


def _log_losses(logits: Tensor, y_true: Tensor) -> Tensor:
    """As `stacking.log_losses`, with gradients."""
    if y_true.ndim == 1:
        return functional.cross_entropy(logits, y_true, reduction="none")
    return ((functional.softplus(logits) - logits * (y_true == 1)) * (y_true >= 0)).sum(1)
