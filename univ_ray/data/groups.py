"""Groups: the images that must stay on one side of any split, as a patient's or a picture's do."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.data.contents import number_for
from univ_ray.data.copies import components, copy_sets, equal_pairs
from univ_ray.data.draws import strata_of
from univ_ray.data.group_names import can_split_classes
from univ_ray.data.options import NONE
from univ_ray.data.path_groups import infer_groups
from univ_ray.data.samples import Samples, single_labels, with_column
from univ_ray.data.scanner import Scanner
from univ_ray.data.settings import DataSettings
from univ_ray.errors import count_of

_MAX_GROUPS_OF_A_PICTURE = 8
_TURN_OFF = "group_column=none turns that off."


def add_groups(samples: Samples, settings: DataSettings, scanner: Scanner | None = None) -> Samples:
    """Add the columns `picture` and `group` to a scanned table.

    Copies of one image have the same `picture` hash, and a group's images the same `group` hash.
    Copies always share a group.
    A group is named by `group_pattern`, else by a column, else by the files' paths.
    """
    contents = samples.table["content"].to_numpy()
    pictures = copy_sets(samples, scanner)
    names, samples = _stated_names(samples, settings)
    is_off = NONE in (settings.group_column, settings.group_pattern)
    if not (is_off or names.any()) and samples.infer_groups:
        names, samples = _inferred_names(samples, pictures)
    table = with_column(samples.table, "picture", pa.array(_least(contents, pictures)))
    table = with_column(table, "group", pa.array(_group_hashes(names, contents, pictures)))
    return replace(samples, table=with_column(table, "group_name", pa.array(names, pa.string())))


def groups_of(table: pa.Table) -> np.ndarray | None:
    """Number each row's group, or return None if every row stands alone."""
    if "group" not in table.column_names:
        return None
    hashes, groups = np.unique(table["group"].to_numpy(), return_inverse=True)
    return groups if len(hashes) < len(table) else None


def _group_hashes(names: np.ndarray, contents: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    # By its name, a group's hash stays as it is when it gains or loses an image.
    hashes = contents.copy()
    named = np.flatnonzero(names != "")
    hashes[named] = [number_for(name.encode()) for name in names[named]]
    return _least(hashes, components(len(names), [equal_pairs(pictures), equal_pairs(hashes)]))


def _least(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Give each row the least value in its set."""
    least = np.full(sets.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, sets, values)
    return least[sets]


def _stated_names(samples: Samples, settings: DataSettings) -> tuple[np.ndarray, Samples]:
    """Return each image's group by the pattern or a column, and the samples with a note on them."""
    names = samples.table["group_name"].to_numpy()
    pattern = None if settings.group_pattern == NONE else settings.group_pattern
    if pattern:
        matches = map(re.compile(pattern).search, samples.table["id"].to_pylist())
        matched = [m and "/".join(filter(None, m.groups() or [m[0]])) for m in matches]
        names = np.array([new or old for new, old in zip(matched, names, strict=True)], object)
    if not names.any():
        return names, samples
    if not (settings.group_column or pattern) and _hold_classes(names, samples):
        note = "Its column of groups is passed over, because each class lies within one group."
        return np.full(len(names), "", object), _with_note(samples, note)
    return names, _with_note(samples, f"{_count_groups(names)}.")


def _hold_classes(names: np.ndarray, samples: Samples) -> bool:
    """Return whether each class lies within one group, as `heron` does in `bird`."""
    if samples.task != "single-label" or not samples.classes:
        return False
    return len(set(zip(single_labels(samples.table), names, strict=True))) == len(samples.classes)


def _inferred_names(samples: Samples, pictures: np.ndarray) -> tuple[np.ndarray, Samples]:
    """Return each image's group by its path, and the samples with a note or a warning on them."""
    table, strata, splits = samples.table, strata_of(samples), samples.splits()
    no_names = np.full(len(table), "", object)
    if not (inferred := infer_groups(table, strata, splits)):
        return no_names, samples
    names, kind = inferred
    names = np.where(_are_in_many_groups(names, pictures), "", names)
    row = int(np.argmax(names != ""))
    described = f"the images that share {kind}, such as {names[row]!r} in {table['id'][row]}"
    contents = table["content"].to_numpy()
    groups = _group_hashes(names, contents, pictures)
    if not _can_be_split(groups, strata, splits):
        doubt = (
            f"Its groups seem to be {described}, but its classes lie in too few of them for a "
            "train, a val and a test split. If they are patients or the like, a score would be too "
            "good: give each class three or more, or give a train and a test folder. If they are "
            "not, add :group=none to its path."
        )
        refusal = doubt if len(set(splits)) == 1 else ""
        warnings = (*samples.warnings, doubt)
        return no_names, replace(samples, warnings=warnings, refusal_to_score=refusal)
    return names, _with_note(samples, f"{_count_groups(names)}: {described}. {_TURN_OFF}")


def _are_in_many_groups(names: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Mask pictures such as a blank frame, which would join all the groups that they appear in."""
    codes = pa.array(names, pa.string()).dictionary_encode().indices.to_numpy()
    appearances = np.unique(pictures.astype(np.int64) * len(codes) + codes) // len(codes)
    return np.bincount(appearances)[pictures] > _MAX_GROUPS_OF_A_PICTURE


def _can_be_split(groups: np.ndarray, strata: np.ndarray, splits: np.ndarray) -> bool:
    """Return whether the splits that are missing can be drawn with the groups whole."""
    if len(given := set(splits)) == 1:
        return can_split_classes(groups.astype(str).tolist(), strata.tolist())
    train = splits == "train"
    pairs = set(zip(strata[train].tolist(), groups[train].tolist(), strict=True))
    return len(given) == 3 or len(pairs) > len(set(strata[train].tolist()))


def _count_groups(names: np.ndarray) -> str:
    text = f"Its images lie in {count_of(len(set(names) - {''}), 'group')}"
    if alone := int(np.sum(names == "")):
        text += f", and {alone:,} in none"
    return text


def _with_note(samples: Samples, note: str) -> Samples:
    return replace(samples, notes=(*samples.notes, note))
