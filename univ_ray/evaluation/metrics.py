"""Scores of one classifier on one target, in percent, and how they vary with the test images.

A metric takes `counts`, resamples x rows: how often each row occurs in each resample.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from univ_ray.data.samples import Task

RESAMPLES = 200
_AT_ONCE = 20
_TOP = 5

Metrics = Callable[[np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Measured:
    scores: dict[str, float]  # the metric that counts comes first
    resamples: list[float]  # of that one
    groups: int = 0  # that were resampled
    without_leaks: float | None = None  # its value on the groups that were not trained on

    @property
    def score(self) -> float:
        return next(iter(self.scores.values()))


def averaged(draws: Sequence[Measured]) -> Measured:
    names = [name for name in draws[0].scores if all(name in draw.scores for draw in draws)]
    means = {name: float(np.mean([draw.scores[name] for draw in draws])) for name in names}
    resamples = np.mean([draw.resamples for draw in draws], axis=0).tolist()
    clean = [draw.without_leaks for draw in draws if draw.without_leaks is not None]
    return Measured(means, resamples, draws[0].groups, float(np.mean(clean)) if clean else None)


@dataclass(frozen=True)
class Grouping:
    """The scored rows' groups, and which of those rows have a training row in their group."""

    groups: np.ndarray
    leaked: np.ndarray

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
    groups = np.unique(grouping.groups, return_inverse=True)[1] if grouping else np.arange(rows)
    count = int(groups.max()) + 1
    rng = np.random.default_rng(count)
    found = []
    for _ in range(RESAMPLES // _AT_ONCE):
        draws = [rng.integers(count, size=count) for _ in range(_AT_ONCE)]
        counts = np.stack([np.bincount(draw, minlength=count)[groups] for draw in draws])
        found += next(iter(metrics(counts).values())).round(4).tolist()
    clean = None
    if grouping and 0 < grouping.leaked.sum() < rows:
        clean = float(next(iter(metrics(1 - grouping.leaked[None]).values()))[0])
    return Measured(_point_estimates(metrics, rows), found, count, clean)


def _point_estimates(metrics: Metrics, rows: int) -> dict[str, float]:
    return {name: float(value[0]) for name, value in metrics(np.ones((1, rows), int)).items()}


@dataclass(frozen=True)
class Answers:
    """What the metrics need of a classifier's scores; with one label a row, only its rank."""

    truth: np.ndarray  # class indices, or a multi-label matrix of 1, 0 and -1 (ignored)
    found: np.ndarray
    classes: int
    task: Task

    @classmethod
    def of(cls, truth: np.ndarray, scores: np.ndarray, task: Task) -> Answers:
        if task != "single-label":
            return cls(truth, scores, scores.shape[1], task)
        # Among equal scores the first class wins, as in `predict`.
        own = scores[np.arange(len(truth)), truth, None]
        earlier = np.arange(scores.shape[1]) < truth[:, None]
        ahead = np.count_nonzero(~(scores <= own) | ((scores == own) & earlier), axis=1)
        return cls(truth, ahead, scores.shape[1], task)

    @classmethod
    def joined(cls, parts: Sequence[Answers]) -> Answers:
        truth = np.concatenate([part.truth for part in parts])
        found = np.concatenate([part.found for part in parts])
        return cls(truth, found, parts[0].classes, parts[0].task)

    def measured(self, metric: str, grouping: Grouping | None = None) -> Measured:
        return measure(lambda counts: self._metrics(counts, metric), len(self.truth), grouping)

    def score(self, metric: str) -> float:
        scores = _point_estimates(lambda counts: self._metrics(counts, metric), len(self.truth))
        return next(iter(scores.values()))

    def _metrics(self, counts: np.ndarray, first: str) -> dict[str, np.ndarray]:
        if self.task != "single-label":
            eleven_point = self.task == "voc2007"
            return {"map": mean_average_precision(self.truth, self.found, eleven_point, counts)}
        every = {
            "accuracy": weighted_mean(self.found == 0, counts),
            "mean_per_class_accuracy": mean_per_class(self.truth, self.found == 0, counts),
        }
        if self.classes > _TOP:
            every["top5_accuracy"] = weighted_mean(self.found < _TOP, counts)
        return {first: every.pop(first), **every}


def weighted_mean(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return 100 * (counts * values).sum(1) / counts.sum(1)


def mean_per_class(labels: np.ndarray, right: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Average the accuracy of the classes that have an example."""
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
    found = np.cumsum(counts * positive[order], axis=1)[:, ends]
    precision = found / np.cumsum(counts, axis=1)[:, ends].clip(min=1)
    total = found[:, -1:]
    if eleven_point:
        return 100 * np.mean([(precision * (10 * found >= t * total)).max(1) for t in range(11)], 0)
    return 100 * (precision * np.diff(found, prepend=0) / total.clip(min=1)).sum(1)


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
