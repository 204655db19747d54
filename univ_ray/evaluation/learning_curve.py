"""How a classifier's score grows with the number of labels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.evaluation.metrics import PER_CLASS
from univ_ray.evaluation.outcome import Outcome
from univ_ray.evaluation.target import Target

if TYPE_CHECKING:
    from univ_ray.linear.refits import Refits

_SHOTS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_MOST_ROWS = 20_000
_DRAWS = 2


def refits_of(train: Target, loss: str, penalty: float, metric: str, device: str) -> Refits:
    """Prepare to fit a probe again and again on subsets of these rows."""
    from univ_ray.linear.refits import Refits

    is_balanced = metric == PER_CLASS
    return Refits(
        train.features, train.truth, len(train.classes), loss, penalty, device, is_balanced
    )


def measure_curve(
    train: Target, score: Callable[[np.ndarray], float], most_rows: int = _MOST_ROWS
) -> list[tuple[float, float]]:
    """List the mean labels a class and the score, for draws of ever more rows of each class.

    `score` learns from the rows of a mask. It may give NaN, and that point is then left out.
    """
    members = [rows for rows in train.members(np.arange(len(train.truth))) if len(rows)]
    mean_size = np.mean([len(rows) for rows in members])
    rng = np.random.default_rng(0)

    def draw_point(shots: int) -> tuple[float, float]:
        drawn = np.concatenate([rng.permutation(rows)[:shots] for rows in members])
        mask = np.isin(np.arange(len(train.truth)), drawn)
        return sum(mask[rows].sum() for rows in members) / len(members), score(mask)

    points = [
        np.mean([draw_point(shots) for _ in range(_DRAWS)], axis=0)
        for shots in _SHOTS
        if shots < 0.75 * mean_size and shots * len(members) <= most_rows
    ]
    return [(float(labels), float(value)) for labels, value in points if not np.isnan(value)]


def add_learning_curve(
    outcome: Outcome, refits: Refits, train: Target, test: Target, metric: str, is_whole: bool
) -> None:
    """Add the test scores of probes that learn from ever more rows of each class.

    If `train` is all that the outcome's classifier learnt from, its own score ends the curve.
    """
    assert outcome.diagnostics
    curve = outcome.diagnostics.curve
    curve += measure_curve(
        train, lambda rows: test.score(refits.margins(rows, test.features), metric)
    )
    if is_whole:
        sizes = train.class_sizes()
        curve.append((float(sizes[sizes > 0].mean()), outcome.measured.score))
