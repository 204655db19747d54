"""Drawing rows to hold out, a whole group at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import Samples, single_labels
from univ_ray.storage import digest

_ROWS_PER_STRATUM = 10


def strata_of(samples: Samples) -> np.ndarray:
    """Return each image's class or, where it has several, the rarest."""
    labels = single_labels(samples.table)
    if samples.task == "single-label":
        return labels if samples.classes else np.zeros(len(samples), int)
    counts = np.bincount(labels)
    rows = samples.table["labels"].to_pylist()
    return np.array([min(row, key=counts.__getitem__, default=-1) for row in rows])


def stratified_choice(
    strata: np.ndarray, share: float, rng: np.random.Generator, groups: np.ndarray | None = None
) -> np.ndarray:
    """Mask a random `share` of each stratum. At least one row or group is drawn, and one left."""
    if groups is not None:
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        # By their first rows, so that rows that stand alone are drawn as without groups.
        groups = np.argsort(np.argsort(firsts))[groups]
        chosen = stratified_choice(strata[np.sort(firsts)], share, rng)
        return _spare_a_group(strata, groups, chosen, rng.random(len(chosen)))
    chosen = np.zeros(len(strata), dtype=bool)
    for members in _by_stratum(strata, rng.random(len(strata))):
        chosen[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return chosen


def stable_choice(
    table: pa.Table, strata: np.ndarray, split: str, share: float | np.ndarray, seed: int
) -> np.ndarray:
    """Draw a mask over about `share` of a grouped table, by each group's own hash.

    No row moves when others come or go, and a group with a `remembered` split keeps it. At least
    one group is drawn from each stratum, unless all are remembered, and at least one is left.
    `share` may differ from row to row.
    """
    hashes, groups = np.unique(table["group"].to_numpy(), return_inverse=True)
    chances = rehash(hashes, [seed, split]) / 2**64
    chosen = np.zeros(len(hashes), bool)
    chosen[groups[chances[groups] < share]] = True
    free = np.ones(len(hashes), bool)
    if "remembered" in table.column_names:
        rows = np.flatnonzero(table["remembered"].is_valid())
        rows = rows[np.argsort(table["content"].to_numpy()[rows])]
        settled, firsts = np.unique(groups[rows], return_index=True)
        chosen[settled] = table["remembered"].to_numpy()[rows[firsts]] == split
        free[settled] = False
    for members in _by_stratum(strata, chances[groups]):
        in_stratum = groups[members]
        if not chosen[in_stratum].any():
            chosen[in_stratum[free[in_stratum]][:1]] = True
    chosen_rows = _spare_a_group(strata, groups, chosen, chances + free)
    if not (chosen_rows.any() or free.all()):  # The groups are not those that were remembered.
        return stable_choice(table.drop_columns("remembered"), strata, split, share, seed)
    return chosen_rows


def class_sample(strata: np.ndarray, ranks: np.ndarray, count: int) -> np.ndarray:
    """Mask the `count` rows of lowest rank, from few enough strata that each has about ten."""
    order = np.argsort(ranks, kind="stable")
    if len(order) > count:
        names, sizes = np.unique(strata, return_counts=True)
        drawn = np.random.default_rng(0).permutation(len(names))
        enough = np.searchsorted(np.cumsum(sizes[drawn]), count) + 1
        kept = names[drawn[: max(2, count // _ROWS_PER_STRATUM, enough)]]
        order = order[np.isin(strata[order], kept)]
    return np.isin(np.arange(len(strata)), order[:count])


def rehash(hashes: np.ndarray, salt: object) -> np.ndarray:
    """Rehash 64-bit hashes with a salt, by SplitMix64's finaliser."""
    values = hashes ^ np.uint64(int(digest(salt), 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def _spare_a_group(
    strata: np.ndarray, groups: np.ndarray, chosen: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """Mask the chosen groups' rows. A stratum that would lose all keeps its last-ranked group."""
    for members in _by_stratum(strata, ranks[groups]):
        if chosen[groups[members]].all():
            chosen[groups[members[-1:]]] = False
    return chosen[groups]


def _by_stratum(strata: np.ndarray, ranks: np.ndarray) -> Iterator[np.ndarray]:
    order = np.lexsort((ranks, strata))
    return iter(np.split(order, np.flatnonzero(np.diff(strata[order])) + 1))
