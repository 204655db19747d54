"""How the columns of fused, multi-layer features are grouped into the stacked head's kernels."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

_INNER_GROUPS = 3  # early, middle and late layers
_LEAST_SHRINKAGE, _SHRINKAGE_ROWS = 0.1, 5
# Where a solver needs the features themselves, and not only their kernels:
_PARTS_KEPT = 2  # of each group; a layer gives its mean and its class token
_LEAST_SHARE = 0.05
_MOST_WIDTH = 6144
_MOST_NUMBERS = 2**30


class LayerGroups:
    """Each network's output, and up to three runs of its inner layers.

    Neighbouring layers are much alike, so weighing each alone would only fit noise.

    Args:
        parts: For each network, the widths of its output and then of its inner layers, in order.
    """

    def __init__(self, parts: Sequence[Sequence[int]]) -> None:
        self.parts = [list(widths) for widths in parts]
        self.widths = np.concatenate(self.parts)
        self.starts = np.cumsum([0, *self.widths])  # of the parts' columns
        self.outputs = np.cumsum([0, *map(len, self.parts[:-1])])  # their numbers among the parts
        self.groups: list[np.ndarray] = []  # the numbers of each one's parts
        for output, widths in zip(self.outputs, self.parts, strict=True):
            inner = np.arange(output + 1, output + len(widths))
            runs = np.array_split(inner, _INNER_GROUPS)
            self.groups += [np.array([output]), *(run for run in runs if len(run))]

    @cached_property
    def columns(self) -> list[slice]:
        return [slice(self.starts[group[0]], self.starts[group[-1] + 1]) for group in self.groups]

    def part_spreads(self, features: np.ndarray) -> np.ndarray:
        """Return each part's root mean square distance from its mean."""
        variances = np.add.reduceat(features.var(0, dtype=float), self.starts[:-1])
        return np.sqrt(np.where(variances > 0, variances, 1))

    def scales(self, features: np.ndarray) -> np.ndarray:
        """Return each column's divisor, after which every group has a total variance of one.

        An inner layer's columns are standardised, since a few hold most of its variance. Their
        variances are first shrunk towards their mean, the more so the fewer the rows. An output's
        columns are scaled alike: among principal components, that would amplify the noise.
        """
        variances = features.var(0, dtype=float)
        usual = np.repeat(self.part_spreads(features) ** 2 / self.widths, self.widths)
        shrunk = variances + usual * (_LEAST_SHRINKAGE + _SHRINKAGE_ROWS / len(features))
        is_output = np.repeat(np.isin(np.arange(len(self.widths)), self.outputs), self.widths)
        shrunk[is_output] = usual[is_output]
        totals = np.add.reduceat(variances / shrunk, self.starts[:-1])
        totals *= np.concatenate([np.full(len(group), len(group)) for group in self.groups])
        totals[totals == 0] = 1
        return np.sqrt(shrunk * np.repeat(totals, self.widths)).astype(np.float32)

    def mixtures(self, outputs_only: bool) -> list[tuple[np.ndarray, float]]:
        """List the kernels to fit on, as weights of the groups, each with its share of the prior.

        The first has all the groups, and each of the others has one.
        """
        is_output = np.array([group[0] in self.outputs for group in self.groups])
        together = np.where(is_output, 1, 0 if outputs_only else 1 / _INNER_GROUPS)
        together = together / together.sum()
        used = together > 0
        if used.sum() == 1:
            return [(together, 1.0)]
        alone = zip(np.eye(len(together))[used], together[used] / 2, strict=True)
        return [(together, 0.5), *alone]

    def part_shares(self, group_shares: np.ndarray) -> np.ndarray:
        """Spread each group's share evenly over its parts."""
        sizes = [len(group) for group in self.groups]
        return np.repeat(group_shares / sizes, sizes)

    def narrow(self, group_shares: np.ndarray, rows: int, needed: Sequence[int]) -> np.ndarray:
        """Return each part's share, keeping only the last layers of the best groups, for a solver.

        The outputs of the `needed` networks are kept in any case.
        """
        shares = np.zeros(len(self.widths))
        shares[self.outputs[list(needed)]] = _LEAST_SHARE
        room = min(_MOST_WIDTH, _MOST_NUMBERS // rows)
        for rank, index in enumerate(np.argsort(-group_shares, kind="stable")):
            kept = self.groups[index][-_PARTS_KEPT:]
            widened = shares.copy()
            widened[kept] = group_shares[index] / len(kept)
            fits = self.widths[widened > 0].sum() <= room
            if rank == 0 or (fits and group_shares[index] >= _LEAST_SHARE):
                shares = widened
        return shares / shares.sum()

    def by_network(self, values: np.ndarray) -> list[list[float]]:
        """Split one value for each part into a list for each network."""
        return [run.tolist() for run in np.split(values, self.outputs[1:])]
