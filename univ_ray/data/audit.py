"""What makes a data set's scores less than they seem: leaks, clashing labels, untested classes."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import Samples, single_labels
from univ_ray.errors import some

_FEW_TESTED = 30


def audited(samples: Samples, is_target: bool = True) -> Samples:
    """Add notes and warnings on a grouped and split data set. A target must test every class."""
    sets = copies_in(samples.table)
    notes = []
    if spare := sum(len(same) - 1 for same in sets):
        notes.append(f"Copies or near copies of other images: {spare:,}.")
    warnings = _leaks(samples.table) + (_too_small(samples) if is_target else [])
    if clashes := [" = ".join(row["id"] for row in same[:3]) for same in clashing(sets)]:
        warnings.append(
            f"{len(clashes):,} pictures appear under different labels: {some(clashes, 3)}. "
            "`univ-ray inspect` lists them all."
        )
    return replace(samples, notes=(*samples.notes, *notes), warnings=(*samples.warnings, *warnings))


def copies_in(table: pa.Table) -> list[list[dict]]:
    """List each picture that appears several times, as the `id`, `split` and `labels` of each."""
    _, inverse, counts = np.unique(table["picture"], return_inverse=True, return_counts=True)
    sets = defaultdict(list)
    repeated = table.select(["picture", "id", "split", "labels"]).filter(counts[inverse] > 1)
    for row in repeated.to_pylist():
        sets[row["picture"]].append(row)
    return list(sets.values())


def clashing(sets: list[list[dict]]) -> list[list[dict]]:
    return [same for same in sets if len({tuple(row["labels"]) for row in same}) > 1]


def _leaks(table: pa.Table) -> list[str]:
    test = table["split"].to_numpy() == "test"
    copied, related = (
        np.isin(values[test], values[~test])
        for values in (table["picture"].to_numpy(), table["group"].to_numpy())
    )
    counts = {
        "are copies or near copies of": copied.sum(),
        "share a group with": (related & ~copied).sum(),
    }
    return [
        f"{count:,} of its {test.sum():,} test images {how} training images."
        for how, count in counts.items()
        if count
    ]


def _too_small(samples: Samples) -> list[str]:
    test = samples.table.filter(samples.splits() == "test")
    if not len(test):
        return []
    tested = set(single_labels(test).tolist())
    warnings = []
    if untested := [name for index, name in enumerate(samples.classes) if index not in tested]:
        warnings.append(
            f"{len(untested):,} of its {len(samples.classes):,} classes have no test image, so "
            f"its scores say nothing of them: {some(untested)}. Add images."
        )
    if (groups := len(np.unique(test["group"]))) < _FEW_TESTED:
        unit = "test images" if groups == len(test) else "groups of test images"
        warnings.append(f"Its scores rest on only {groups} {unit}.")
    return warnings
