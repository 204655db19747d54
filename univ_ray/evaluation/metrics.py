"""Scores of one classifier on one target, in percent."""

from __future__ import annotations

import numpy as np


def accuracy(labels: np.ndarray, scores: np.ndarray) -> float:
    return 100 * float(np.mean(scores.argmax(1) == labels))


def mean_per_class_accuracy(labels: np.ndarray, scores: np.ndarray) -> float:
    """Classes without an example are left out of the mean."""
    counts = np.bincount(labels)
    hits = np.bincount(labels, weights=scores.argmax(1) == labels)
    return 100 * float(np.mean(hits[counts > 0] / counts[counts > 0]))


def average_precision(positive: np.ndarray, scores: np.ndarray, eleven_point: bool) -> float:
    """The mean precision at each positive or, as in VOC 2007, the best at eleven recalls.

    Equal scores are passed together, so the order of the rows does not matter.
    """
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    found = np.cumsum(positive[order])[ends]
    precision = found / (ends + 1)
    if eleven_point:
        best = [precision[10 * found >= tenth * found[-1]].max() for tenth in range(11)]
        return 100 * float(np.mean(best))
    return 100 * float(np.sum(precision * np.diff(found, prepend=0)) / found[-1])


def mean_average_precision(
    truth: np.ndarray, scores: np.ndarray, eleven_point: bool = False
) -> float:
    """`truth` is 1, 0, or -1 where a row does not count. Classes without a 1 are left out."""
    precisions = [
        average_precision(column[column >= 0] == 1, score[column >= 0], eleven_point)
        for column, score in zip(truth.T, scores.T, strict=True)
        if (column == 1).any()
    ]
    return float(np.mean(precisions or [0]))


def retrieval_map(relevant: np.ndarray, available: np.ndarray) -> float:
    """mAP@K. `relevant` is queries x K, best hit first; `available` counts each one's matches."""
    depth, answerable = relevant.shape[1], available > 0
    precision = np.cumsum(relevant, axis=1) / np.arange(1, depth + 1)
    sums = (precision * relevant).sum(1)
    return 100 * float(np.mean(sums[answerable] / np.minimum(available[answerable], depth)))
