"""Scores of one classifier on one target, in percent, and how they vary with the test images.

A metric takes `counts`, resamples x rows: how often each row occurs in each resample.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from univ_ray.data.samples import Task
from univ_ray.errors import InputError

PER_CLASS = "mean_per_class_accuracy"
RESAMPLES = 200
_AT_ONCE = 20
_TOP = 5

Metrics = Callable[[np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Measured:
    scores: dict[str, float]  # the metric that counts comes first
    resamples: list[float]  # of that one
    groups: int = 0  # that were resampled

    @property
    def score(self) -> float:
        return next(iter(self.scores.values()))


def average_draws(draws: Sequence[Measured]) -> Measured:
    names = [name for name in draws[0].scores if all(name in draw.scores for draw in draws)]
    means = {name: float(np.mean([draw.scores[name] for draw in draws])) for name in names}
    resamples = np.mean([draw.resamples for draw in draws], axis=0).tolist()
    return Measured(means, resamples, draws[0].groups)


@dataclass(frozen=True)
class Grouping:
    """The test rows' groups, and which rows have leaked into training and so do not count."""

    groups: np.ndarray
    leaked: np.ndarray | None = None

    @classmethod
    def of(
        cls, groups: np.ndarray | None, scored: np.ndarray, trained: np.ndarray
    ) -> Grouping | None:
        """Pick from all rows' groups, by masks or row numbers."""
        if groups is None:
            return None
        return cls(groups[scored], np.isin(groups[scored], groups[trained]))


def measure(metrics: Metrics, rows: int, grouping: Grouping | None = None) -> Measured:
    """Score, and bootstrap over groups. Resamples depend on those alone, so methods are paired."""
    is_clean = np.ones(rows, bool)
    if grouping and grouping.leaked is not None:
        is_clean = ~grouping.leaked
    if not is_clean.any():
        raise InputError("Every test image has leaked into training, so no score would be honest.")
    groups = (grouping.groups if grouping else np.arange(rows))[is_clean]
    resamples = []
    for clean_counts in draw_resamples(groups):
        counts = np.zeros((len(clean_counts), rows), int)
        counts[:, is_clean] = clean_counts
        resamples += next(iter(metrics(counts).values())).round(4).tolist()
    scores = _point_estimates(metrics, is_clean.astype(int))
    return Measured(scores, resamples, len(np.unique(groups)))


def draw_resamples(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Yield batches of a bootstrap over groups: how often each row occurs in each resample."""
    names, numbers = np.unique(groups, return_inverse=True)
    rng = np.random.default_rng(len(names))
    for _ in range(RESAMPLES // _AT_ONCE):
        draws = [rng.integers(len(names), size=len(names)) for _ in range(_AT_ONCE)]
        yield np.stack([np.bincount(draw, minlength=len(names))[numbers] for draw in draws])


def _point_estimates(metrics: Metrics, counts: np.ndarray) -> dict[str, float]:
    return {name: float(value[0]) for name, value in metrics(counts[None]).items()}


@dataclass(frozen=True)
class Predictions:
    """The labels and a classifier's outputs, cut down to what the metrics need."""

    truth: np.ndarray  # class indices, or a multi-label matrix of 1, 0 and -1 (ignored)
    outputs: np.ndarray  # the scores if multi-label, and else the rank of the true class, from 0
    classes: int
    task: Task

    @classmethod
    def of(cls, truth: np.ndarray, scores: np.ndarray, task: Task) -> Predictions:
        if task != "single-label":
            return cls(truth, scores, scores.shape[1], task)
        # Among equal scores the first class wins, as in `predict`.
        true_score = scores[np.arange(len(truth)), truth, None]
        earlier = np.arange(scores.shape[1]) < truth[:, None]
        ahead = np.count_nonzero(
            ~(scores <= true_score) | ((scores == true_score) & earlier), axis=1
        )
        ahead[truth < 0] = scores.shape[1]  # A class that the classifier lacks is never predicted.
        return cls(truth, ahead, scores.shape[1], task)

    @classmethod
    def joined(cls, parts: Sequence[Predictions]) -> Predictions:
        truth = np.concatenate([part.truth for part in parts])
        outputs = np.concatenate([part.outputs for part in parts])
        return cls(truth, outputs, parts[0].classes, parts[0].task)

    def measured(self, metric: str, grouping: Grouping | None = None) -> Measured:
        return measure(lambda counts: self._metrics(counts, metric), len(self.truth), grouping)

    def score(self, metric: str) -> float:
        return float(self.resampled(metric, np.ones((1, len(self.truth)), int))[0])

    def resampled(self, metric: str, counts: np.ndarray) -> np.ndarray:
        """Return the score in each resample."""
        return next(iter(self._metrics(counts, metric).values()))

    def _metrics(self, counts: np.ndarray, first: str) -> dict[str, np.ndarray]:
        if self.task != "single-label":
            eleven_point = self.task == "voc2007"
            return {"map": mean_average_precision(self.truth, self.outputs, eleven_point, counts)}
        every = {
            "accuracy": weighted_mean(self.outputs == 0, counts),
            PER_CLASS: mean_per_class(self.truth, self.outputs == 0, counts),
        }
        if self.classes > _TOP:
            every["top5_accuracy"] = weighted_mean(self.outputs < _TOP, counts)
        first = first if first in every else "accuracy"
        return {first: every.pop(first), **every}


def weighted_mean(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return 100 * (counts * values).sum(1) / counts.sum(1)


def mean_per_class(labels: np.ndarray, right: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Average the accuracy of the classes that have an example."""
    labels = labels - labels.min(initial=0)  # -1 is a class that corrections have emptied.
    sizes = np.stack([np.bincount(labels, row) for row in counts])
    hits = np.stack([np.bincount(labels, row * right) for row in counts])
    return 100 * (hits / sizes.clip(min=1)).sum(1) / (sizes > 0).sum(1).clip(min=1)


def average_precision(
    positive: np.ndarray, scores: np.ndarray, eleven_point: bool, counts: np.ndarray
) -> np.ndarray:
    """Average the precision at each positive or, as in VOC 2007, the best at eleven recalls.

    Equal scores are passed together, so the order of the rows does not matter.
    """
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True))
    ends = ends[np.diff(np.cumsum(positive[order])[ends], prepend=0) > 0]  # where recall rises
    counts = counts[:, order]
    hits = np.cumsum(counts * positive[order], axis=1)[:, ends]
    precision = hits / np.cumsum(counts, axis=1)[:, ends].clip(min=1)
    total = hits[:, -1:]
    if eleven_point:
        return 100 * np.mean([(precision * (10 * hits >= t * total)).max(1) for t in range(11)], 0)
    return 100 * (precision * np.diff(hits, prepend=0) / total.clip(min=1)).sum(1)


def mean_average_precision(
    truth: np.ndarray, scores: np.ndarray, eleven_point: bool, counts: np.ndarray
) -> np.ndarray:
    """Average the AP of the classes with a 1. `truth` is 1, 0, or -1 for a row to ignore."""
    sums, present = np.zeros(len(counts)), np.zeros(len(counts))
    for column, score in zip(truth.T, scores.T, strict=True):
        if (column == 1).any():
            sums += average_precision(column == 1, score, eleven_point, counts * (column >= 0))
            present += counts[:, column == 1].any(1)
    return sums / present.clip(min=1)


def retrieval_precisions(relevant: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Compute AP@K of the queries that have a match.

    `relevant` is queries x K, the best hit first; `available` counts each query's matches.
    """
    depth = relevant.shape[1]
    answerable = available > 0
    precision = np.cumsum(relevant, axis=1) / np.arange(1, depth + 1)
    return (precision * relevant).sum(1)[answerable] / np.minimum(available[answerable], depth)
