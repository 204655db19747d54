"""How far scores and aggregates could move with other seeds and other test images."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from univ_ray.evaluation.universality import AGGREGATES, ScoreTable

_QUANTILE = 0.975
_FEW_GROUPS = 10


@dataclass(frozen=True)
class Evidence:
    """Scores with their margins: half the width of a 95% interval around the value in `table`."""

    table: ScoreTable  # the mean over the seeds
    by_seed: np.ndarray  # seeds x methods x targets
    resampled: np.ndarray  # resamples x methods x targets, each the mean over the seeds
    groups: np.ndarray | int = 0  # that each target is scored on, where that is known

    @cached_property
    def score_margins(self) -> np.ndarray:
        """The margin of each score, methods x targets.

        Where every answer is right, all resamples are too, and a few groups may agree by chance.
        Wilson's interval of a perfect score is the least margin there.
        """
        square = ndtri(_QUANTILE) ** 2
        wilson = np.where(self.groups, 100 * square / (self.groups + square), 0)
        margins = _margin(self.by_seed, self.resampled)
        is_too_narrow = (margins < 1e-9) | (np.asarray(self.groups) < _FEW_GROUPS)
        return np.where(is_too_narrow, np.maximum(margins, wilson), margins)

    @cached_property
    def aggregate_margins(self) -> dict[str, dict[str, float]]:
        rows = _margin(*self._aggregates).tolist()
        pairs = zip(self.table.methods, rows, strict=True)
        return {method: dict(zip(AGGREGATES, row, strict=True)) for method, row in pairs}

    def mean_score(self, method: str) -> tuple[float, float]:
        """Return a method's mean score over the targets, and its margin."""
        row = self.table.methods.index(method)
        margins = self.score_margins[row]  # The targets' test images are independent.
        return float(self.table.values[row].mean()), float(np.linalg.norm(margins) / len(margins))

    def gap(self, method: str, other: str) -> tuple[float, float]:
        """Return one method's lead in mNRG, and its margin. Both see the same seeds and images."""
        first, second = map(self.table.methods.index, (method, other))
        column = AGGREGATES.index("mnrg")

        def lead(aggregates: np.ndarray) -> np.ndarray:
            return aggregates[..., first, column] - aggregates[..., second, column]

        return float(lead(self.table.aggregates())), float(_margin(*map(lead, self._aggregates)))

    def points_over(self, method: str, other: str) -> list[tuple[float, float]]:
        """Return one method's lead on each target and then on their mean, each with its margin."""
        first, second = map(self.table.methods.index, (method, other))

        def leads(scores: np.ndarray) -> np.ndarray:
            gaps = scores[..., first, :] - scores[..., second, :]
            return np.concatenate([gaps, gaps.mean(-1, keepdims=True)], axis=-1)

        margins = _margin(leads(self.by_seed), leads(self.resampled))
        return list(zip(leads(self.table.values).tolist(), margins.tolist(), strict=True))

    def tied(self, method: str, other: str) -> bool:
        lead, margin = self.gap(method, other)
        return abs(lead) <= margin

    @cached_property
    def _aggregates(self) -> list[np.ndarray]:
        return [
            np.stack([replace(self.table, values=values).aggregates() for values in tables])
            for tables in (self.by_seed, self.resampled)
        ]


def _margin(by_seed: np.ndarray, resampled: np.ndarray) -> np.ndarray:
    """Add in squares Student's t over the few seeds and the bootstrap over the images."""
    seeds = len(by_seed)
    over_images = ndtri(_QUANTILE) * resampled.std(0, ddof=1)
    if seeds == 1:
        return over_images
    over_seeds = stdtrit(seeds - 1, _QUANTILE) * by_seed.std(0, ddof=1) / np.sqrt(seeds)
    return np.hypot(over_seeds, over_images)
