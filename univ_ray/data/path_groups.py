"""Inferring groups, such as patients, from the folders and the names of a data set's files."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.copies import components, equal_pairs
from univ_ray.data.group_names import could_be_groups
from univ_ray.data.sketches import Pairs

_CONTAINER = r"(?i)^.*\.(parquet|tar|tar\.\w+|tgz)[#/:]"  # Its shards are no groups.
_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{1,4}$"
_FIELD = r"(?s)^(?P<head>[^\pL\pN]*[\pL\pN]*)(?P<tail>.*)$"
_FOLDER = r"(?s)^(?P<head>[^/]*/?)(?P<tail>.*)$"
_RUN_TOGETHER = r"^(\pL*\pN+)(\pL+\pN*)$"  # as in P012frame3, or 12a
_MAX_FIELDS = 24
_COMMON_SHARE, _COMMON_TIMES = 0.05, 5  # of the rows; times the median group
_PURE_SHARE = 0.9
_TRIAL_ROWS, _TRIAL_CLASSES = 50_000, 20

_Check = Callable[[np.ndarray], bool]


class PathGroups(NamedTuple):
    names: np.ndarray  # "" for a row that has none
    kind: str  # completes "the images that share"


def infer_groups(ids: pa.ChunkedArray, strata: np.ndarray, splits: np.ndarray) -> PathGroups | None:
    """Return the groups that the subfolders and the file names give, if there are any."""
    classes = np.unique(strata)
    step = min(len(strata) // _TRIAL_ROWS, len(classes) // _TRIAL_CLASSES)
    if step > 1:  # Most large sets have no groups, which a few of their classes show.
        trial = np.isin(strata, classes[::step])
        if not _infer(ids.filter(trial), strata[trial], splits[trial]):
            return None
    return _infer(ids, strata, splits)


def _infer(ids: pa.ChunkedArray, strata: np.ndarray, splits: np.ndarray) -> PathGroups | None:
    # Names are judged where splits are drawn. Held-out images often follow another scheme.
    judged = splits == "train" if "train" in splits else np.ones(len(splits), bool)
    labels = strata[judged].tolist()

    def is_usable(names: np.ndarray) -> bool:
        return could_be_groups(names[judged].tolist(), labels)

    paths = pc.replace_substring_regex(ids.combine_chunks(), _CONTAINER, "")
    folders = pc.replace_substring_regex(paths, "[^/]*$", "", max_replacements=1)
    stems = pc.replace_substring_regex(paths, f"^.*/|{_EXTENSION}", "")
    stems = pc.replace_substring_regex(stems, _RUN_TOGETHER, r"\1_\2")
    by_folder = next(filter(is_usable, _subfolder_names(folders, strata, splits)), None)
    by_stem = _stem_groups(stems, strata, is_usable)
    if by_folder is None:
        return by_stem
    if by_stem and not _are_finer(by_stem.names, by_folder):
        both = _union(by_folder, by_stem.names)
        if is_usable(both):
            return PathGroups(both, f"a subfolder or {by_stem.kind}")
    return PathGroups(by_folder, "a subfolder")


def _subfolder_names(
    folders: pa.Array, strata: np.ndarray, splits: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield ways to name each row by its folders below the class, the coarsest first."""
    below = folders
    for split in np.unique(splits):
        in_split = splits == split
        classes = len(np.unique(strata[in_split]))
        while True:  # Take off the levels that only repeat the split or the class.
            head, tail = _cut(below.filter(in_split), _FOLDER)
            if _is_empty(head) or _count_pairs(strata[in_split], _codes(head)) > classes:
                break
            below = pc.replace_with_mask(below, in_split, tail)
    while not _is_empty(below):
        head, tail = _cut(below, _FOLDER)
        # By its own name, so that a patient under several classes is one group; else by its path.
        yield np.asarray(pc.utf8_rtrim(head, "/"))
        paths = [
            folder[: len(folder) - len(rest) - 1] if name else ""
            for folder, name, rest in zip(
                *(a.to_pylist() for a in (folders, head, tail)), strict=True
            )
        ]
        yield np.array(paths, object)
        below = tail


def _stem_groups(stems: pa.Array, strata: np.ndarray, is_usable: _Check) -> PathGroups | None:
    """Group by the start of the names, or by their end if only that gives groups within classes."""
    by_start = _recurring_starts(stems, strata, is_usable)
    if by_start is None or not _lie_within_classes(by_start, strata):
        by_end = _recurring_starts(pc.utf8_reverse(stems), strata, is_usable)
        # A counter that restarts in each class recurs too, but across the classes.
        fewest = 0 if by_start is None else len(set(by_start))
        if by_end is not None and _lie_within_classes(by_end, strata) and len(set(by_end)) > fewest:
            names = np.array([name[::-1] for name in by_end], object)
            return PathGroups(names, "the end of their name")
    return None if by_start is None else PathGroups(by_start, "the start of their name")


def _recurring_starts(stems: pa.Array, strata: np.ndarray, is_usable: _Check) -> np.ndarray | None:
    """Name each row by the fewest leading fields of its stem that could be groups."""
    stem_codes = _codes(stems)
    is_distinct = np.zeros(len(stems), bool)
    is_distinct[np.unique(stem_codes, return_index=True)[1]] = True
    starts, rests = _cut(stems, _FIELD)
    for _ in range(_MAX_FIELDS):
        codes = _codes(starts)
        # One whole name in several folders is a counter. A group has several different names.
        recurs = np.bincount(codes[is_distinct])[codes] > 1
        if not recurs.any():
            return None
        has_rest = np.asarray(pc.not_equal(rests, ""))
        lengthen = recurs & has_rest & _are_common_words(starts, codes, strata)
        if not lengthen.any():
            if is_usable(np.asarray(pc.if_else(recurs, starts, ""))):
                return np.asarray(pc.if_else(recurs | has_rest, starts, ""))
            lengthen = has_rest
        head, tail = _cut(rests, _FIELD)
        starts = pc.if_else(lengthen, pc.binary_join_element_wise(starts, head, ""), starts)
        rests = pc.if_else(lengthen, tail, rests)
    return None


def _are_common_words(starts: pa.Array, codes: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Mask prefixes such as `IMG` or `cat`: no digit, and shared by a class or by many files."""
    sizes = np.bincount(codes)
    is_common = sizes > max(_COMMON_SHARE * len(codes), _COMMON_TIMES * np.median(sizes))
    _, firsts, classes, counts = np.unique(strata, True, True, True)
    agreeing = np.bincount(classes, codes == codes[firsts][classes])
    is_common[codes[firsts][(agreeing == counts) & (counts > 1)]] = True
    return is_common[codes] & ~np.asarray(pc.match_substring_regex(starts, r"\pN"))


def _lie_within_classes(names: np.ndarray, strata: np.ndarray) -> bool:
    """Return whether nearly all rows that share a name have the class of its first row."""
    rows, firsts = _name_pairs(names)
    return bool(np.mean(strata[rows] == strata[firsts]) >= _PURE_SHARE)


def _are_finer(names: np.ndarray, others: np.ndarray) -> bool:
    """Return whether rows that share a name always share one of the `others`."""
    rows, firsts = _name_pairs(names)
    return bool(np.all((others[rows] == others[firsts]) & (others[rows] != "")))


def _union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Join the rows that share either name, under the first name that such a set has."""
    sets = components(len(first), [_name_pairs(first), _name_pairs(second)])
    return np.where(first != "", first, second)[equal_pairs(sets)[1]]


def _name_pairs(names: np.ndarray) -> Pairs:
    """Pair each later row of a name with the first."""
    rows, firsts = equal_pairs(_codes(pa.array(names, pa.string())))
    is_later = (rows != firsts) & (names != "")
    return rows[is_later], firsts[is_later]


def _cut(texts: pa.Array, pattern: str) -> list[pa.Array]:
    return pc.extract_regex(texts, pattern).flatten()


def _codes(texts: pa.Array) -> np.ndarray:
    return texts.dictionary_encode().indices.to_numpy()


def _count_pairs(strata: np.ndarray, codes: np.ndarray) -> int:
    return len(np.unique(strata.astype(np.int64) * len(codes) + codes))


def _is_empty(texts: pa.Array) -> bool:
    return not pc.any(pc.not_equal(texts, "")).as_py()
