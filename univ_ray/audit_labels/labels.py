"""Finding wrong labels, from an out-of-fold logistic probe and the nearest neighbours' votes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from univ_ray.audit_labels.noise import NoiseModel
from univ_ray.evaluation.calibration import Calibration
from univ_ray.linear.base import stratified_folds
from univ_ray.linear.refits import Refits

_FOLDS, _FOLDS_IF_LARGE = 10, 3
_MOST_TRAINING_ROWS = 30_000  # of one fold
_ROWS_AT_ONCE = 8192
_DISTRUSTED = 0.07  # More would take the hard images of each class along.
_LEAST_SCORE = 0.2
_PENALTY = 0.3
_VOTES_WEIGHT, _UNVOTED = 0.5, 0.05


@dataclass(frozen=True)
class Doubts:
    """For each row, the class that is most in doubt: the likeliest other one, or one to flip."""

    classes: np.ndarray
    scores: np.ndarray  # the probability that the row's label is wrong
    disputed: np.ndarray  # whether that is worth a person's look


@dataclass(frozen=True)
class LabelCheck:
    """Scores each row's label. `neighbours` lists each row's nearest others, nearest first."""

    features: np.ndarray
    truth: np.ndarray
    classes: int
    groups: np.ndarray  # A copy of an image would vouch for its label.
    neighbours: np.ndarray
    device: str = "cpu"

    def doubts(self) -> Doubts:
        """Score the labels twice. The second round does not train on the first's worst ones."""
        first = self._round(np.ones(len(self.truth), bool))
        worst = first.scores >= np.quantile(first.scores, 1 - _DISTRUSTED)
        return self._round(~(first.disputed & worst))

    def _round(self, trusted: np.ndarray) -> Doubts:
        count = len(self.truth)
        doubts = Doubts(np.zeros(count, int), np.zeros(count), np.zeros(count, bool))
        fits = list(self._fits(trusted))
        if not fits:
            return doubts
        sampled = [rows[: _ROWS_AT_ONCE // len(fits)] for rows, _ in fits]
        pairs = zip(sampled, fits, strict=True)
        margins = np.concatenate([self._margins(rows, fit, trusted) for rows, (_, fit) in pairs])
        labels = self.truth[np.concatenate(sampled)]
        calibration = Calibration.fit(margins, labels)
        is_known = _mask_known(margins, labels)
        noise = NoiseModel.fit(calibration.logits(margins[is_known]), labels[is_known])
        for held, fit in fits:
            for rows in np.array_split(held, -(-len(held) // _ROWS_AT_ONCE)):
                logits = calibration.logits(self._margins(rows, fit, trusted))
                of_rows = _doubts(logits, self.truth[rows], noise)
                for name, values in vars(of_rows).items():
                    getattr(doubts, name)[rows] = values
        return doubts

    def _fits(self, trusted: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
        """Yield each fold's rows, and the probe of a sample of the other folds' trusted rows."""
        rng = np.random.default_rng(0)
        is_large = len(self.truth) > _MOST_TRAINING_ROWS
        if is_large:  # Stratifying a million groups would take longer than all the rest.
            fold_of_row = rng.integers(_FOLDS_IF_LARGE, size=self.groups.max() + 1)[self.groups]
            folds = [fold_of_row == fold for fold in range(_FOLDS_IF_LARGE)]
        else:
            folds = stratified_folds(self.truth, _FOLDS, self.groups, seed=0)
        pool = rng.permutation(np.flatnonzero(trusted))[: _MOST_TRAINING_ROWS * 3 // 2]
        problem = self.features[pool], self.truth[pool], self.classes
        refits = Refits(*problem, "logistic", _PENALTY, self.device)
        for held in folds:
            if (~held[pool]).any():
                yield rng.permutation(np.flatnonzero(held)), refits.fit(~held[pool])

    def _margins(
        self, rows: np.ndarray, fit: tuple[np.ndarray, ...], trusted: np.ndarray
    ) -> np.ndarray:
        """Add the neighbours' votes to the probe's logits. Nearer neighbours weigh more."""
        votes = np.zeros((len(rows), self.classes), np.float32)
        total = np.zeros((len(rows), 1), np.float32)
        for rank, near in enumerate(self.neighbours[rows].T, start=1):
            counts = trusted[near] & (self.groups[near] != self.groups[rows])
            weights = counts / np.float32(rank**0.5)
            total[:, 0] += weights
            if self.truth.ndim == 1:
                votes[np.arange(len(rows)), self.truth[near]] += weights
            else:
                votes += weights[:, None] * (self.truth[near] == 1)
        shares = (votes / total.clip(min=1e-6) + _UNVOTED) / (1 + 2 * _UNVOTED)
        voted = np.log(shares) if self.truth.ndim == 1 else logit(shares)
        return self.features[rows] @ fit[0] + fit[1] + _VOTES_WEIGHT * voted


def _doubts(logits: np.ndarray, truth: np.ndarray, noise: NoiseModel) -> Doubts:
    wrong = noise.probability_wrong(logits, truth)
    if truth.ndim == 2:
        return Doubts(wrong.argmax(1), wrong.max(1), wrong.max(1) > _LEAST_SCORE)
    disputed = (logits.argmax(1) != truth) & _mask_known(logits, truth) & (wrong > _LEAST_SCORE)
    return Doubts(logits.argmax(1), wrong, disputed)


def _mask_known(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Mask the rows whose class the other folds have. Of the others, nothing can be said."""
    if truth.ndim == 2:
        return np.ones(len(truth), bool)
    return np.isfinite(logits[np.arange(len(truth)), truth])
