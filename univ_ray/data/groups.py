"""Groups: the images that must stay on one side of any split, as a patient's or a picture's do."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.data.contents import number_for
from univ_ray.data.copies import components, copy_sets, equal_pairs
from univ_ray.data.samples import Samples, single_labels, with_column
from univ_ray.data.settings import DataSettings


def grouped(samples: Samples, settings: DataSettings) -> Samples:
    """Add `picture` and `group` to a scanned table: a hash that their members have in common."""
    names, samples = _names(samples, settings)
    table = samples.table
    contents = table["content"].to_numpy()
    pictures = copy_sets(table)
    # By its name, a group's hash stays as it is when it gains or loses an image.
    own = contents.copy()
    named = np.flatnonzero(names != "")
    own[named] = [number_for(name.encode()) for name in names[named]]
    groups = components(len(table), [equal_pairs(pictures), equal_pairs(own)])
    table = with_column(table, "picture", pa.array(_least(contents, pictures)))
    table = with_column(table, "group", pa.array(_least(own, groups)))
    return replace(samples, table=with_column(table, "group_name", pa.array(names, pa.string())))


def groups_of(table: pa.Table) -> np.ndarray | None:
    """Number each row's group, or give None if every row stands alone."""
    if "group" not in table.column_names:
        return None
    known, groups = np.unique(table["group"].to_numpy(), return_inverse=True)
    return groups if len(known) < len(table) else None


def _least(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    least = np.full(sets.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, sets, values)
    return least[sets]


def _names(samples: Samples, settings: DataSettings) -> tuple[np.ndarray, Samples]:
    """Give each image's group by name, and the samples with a note on them."""
    names = samples.table["group_name"].to_numpy()
    if settings.group_pattern:
        matches = map(re.compile(settings.group_pattern).search, samples.table["id"].to_pylist())
        found = [m and "/".join(filter(None, m.groups() or [m[0]])) for m in matches]
        names = np.array([new or old for new, old in zip(found, names, strict=True)], object)
    if not (count := len(set(names) - {""})):
        return names, samples
    if not (settings.group_column or settings.group_pattern) and _hold_classes(names, samples):
        note = "Its column of groups is passed over, because each class lies within one group."
        return np.full(len(names), "", object), replace(samples, notes=(*samples.notes, note))
    alone = int(np.sum(names == ""))
    note = f"Its images lie in {count:,} groups" + f", and {alone:,} in none" * bool(alone) + "."
    return names, replace(samples, notes=(*samples.notes, note))


def _hold_classes(names: np.ndarray, samples: Samples) -> bool:
    """Whether the groups are kinds of class, such as `bird`, and so cannot be split by."""
    if samples.task != "single-label" or not samples.classes:
        return False
    return len(set(zip(single_labels(samples.table), names, strict=True))) == len(samples.classes)
