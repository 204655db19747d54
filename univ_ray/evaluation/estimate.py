"""From out-of-fold scores to an estimate of the score on fresh images, and its interval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from univ_ray.data.samples import Task
from univ_ray.evaluation.metrics import Measured, Predictions, draw_resamples
from univ_ray.evaluation.stacking import log_losses

# Rows serve both to learn and to score, so their errors are correlated, and a bootstrap over them
# is too narrow (Bates et al., 2024). benchmarks/coverage.py checks this factor.
WIDENING = 1.2
# Errors added to the variance, so that a perfect score has an interval about as wide as Wilson's.
_PSEUDO_ERRORS = 4


@dataclass(frozen=True)
class OutOfFold:
    """A candidate's logits for the rows that it was scored on. `ids` is sorted."""

    ids: np.ndarray
    logits: np.ndarray


def selection_optimism(
    chosen: OutOfFold,
    rivals: Sequence[OutOfFold],
    y_true: np.ndarray,
    groups: np.ndarray | None,
    task: Task,
    metric: str,
) -> float:
    """Estimate the points that a score gains only because the best of several was chosen.

    As in bootstrap bias-corrected cross-validation (Tsamardinos et al., 2018), each resample
    chooses by its own rows' loss, and its choice is scored on the rows that it left out. Where a
    rival was not scored on a row, it is taken to agree with the chosen one.
    """
    if not rivals:
        return 0.0
    losses, answers = [], []
    for candidate in (chosen, *rivals):
        logits = chosen.logits.copy()
        _, here, there = np.intersect1d(chosen.ids, candidate.ids, return_indices=True)
        logits[here] = candidate.logits[there]
        losses.append(log_losses(logits, y_true))
        answers.append(Predictions.of(y_true, logits, task))
    counts = np.concatenate(
        list(draw_resamples(np.arange(len(y_true)) if groups is None else groups))
    )
    counts = counts[(counts == 0).any(1)]
    if not len(counts):
        return 0.0
    winners = (counts @ np.transpose(losses)).argmin(1)
    left_out = np.stack([answer.resampled(metric, (counts == 0) * 1) for answer in answers])
    # Against each candidate's own mean, so that only the choice counts, and not who is better.
    surprises = left_out - left_out.mean(1, keepdims=True)
    return max(0.0, -float(surprises[winners, np.arange(len(counts))].mean()))


def allow_for_cross_validation(
    measured: Measured, optimism: float, shortfall: float, row_weights: np.ndarray
) -> Measured:
    """Lower out-of-fold scores by the `optimism`, and widen their resamples.

    `shortfall` is the share of the error that learning from all labels may remove. What that and
    the pseudo-errors add is the same draw for every method, so it cancels in their differences.
    `row_weights` is how much each scored row counts in the metric.
    """
    deviations = WIDENING * (np.array(measured.resamples) - np.mean(measured.resamples))
    one_error = 100 * max(1 / measured.groups, np.square(row_weights / row_weights.sum()).sum())
    variance = _PSEUDO_ERRORS * one_error**2 + (shortfall * (100 - measured.score)) ** 2
    draws = np.random.default_rng(0).standard_normal(len(deviations))
    deviations += np.sqrt(variance) * (draws - draws.mean()) / draws.std()
    scores = {name: max(0.0, score - optimism) for name, score in measured.scores.items()}
    resamples = next(iter(scores.values())) + deviations
    return replace(measured, scores=scores, resamples=resamples.round(4).tolist())
