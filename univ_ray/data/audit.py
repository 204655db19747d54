"""What makes a data set's scores less than they seem: leaks, clashing labels, untested classes."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import Samples, single_labels
from univ_ray.errors import count_of, some

_FEW_TESTED = 30


def audit(samples: Samples, is_target: bool = True) -> Samples:
    """Add notes and warnings on copies, leaks and, for a target, classes that go untested."""
    sets = copies_in(samples.table)
    notes = []
    if spare := sum(len(same) - 1 for same in sets):
        notes.append(f"Copies or near copies of other images: {spare:,}.")
    warnings = _leak_warnings(samples.table) + (_size_warnings(samples) if is_target else [])
    if clashes := [
        " = ".join(row["id"] for row in same[:3]) for same in with_conflicting_labels(sets)
    ]:
        warnings.append(
            f"It has {count_of(len(clashes), 'picture')} under different labels: "
            f"{some(clashes, 3)}. `univ-ray inspect` lists them all."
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


def with_conflicting_labels(sets: list[list[dict]]) -> list[list[dict]]:
    """Keep the sets of copies whose labels differ."""
    return [same for same in sets if len({tuple(row["labels"]) for row in same}) > 1]


def _leak_warnings(table: pa.Table) -> list[str]:
    test = table["split"].to_numpy() == "test"
    copied, related = (
        np.isin(values[test], values[~test])
        for values in (table["picture"].to_numpy(), table["group"].to_numpy())
    )
    warnings = []
    for count, one_is, several_are in (
        (copied.sum(), "is a copy or near copy of", "are copies or near copies of"),
        ((related & ~copied).sum(), "shares a group with", "share a group with"),
    ):
        if count:
            warnings.append(
                f"{count:,} of its {count_of(test.sum(), 'test image')} "
                f"{one_is if count == 1 else several_are} training images. The scores leave out "
                "all such images."
            )
    return warnings


def _size_warnings(samples: Samples) -> list[str]:
    is_test, groups = samples.splits() == "test", samples.table["group"].to_numpy()
    if not is_test.any():
        return []
    test = samples.table.filter(is_test & ~np.isin(groups, groups[~is_test]))
    tested = set(single_labels(test).tolist())
    warnings = []
    if untested := [name for index, name in enumerate(samples.classes) if index not in tested]:
        warnings.append(
            f"It has no test image of {len(untested):,} of its {len(samples.classes):,} classes, "
            f"so its scores say nothing of {some(untested)}. Add images."
        )
    if (count := len(np.unique(test["group"]))) < _FEW_TESTED:
        images, in_groups = (
            count_of(count, "test image"),
            f"{count_of(count, 'group')} of test images",
        )
        warnings.append(f"Its scores rest on only {images if count == len(test) else in_groups}.")
    return warnings
