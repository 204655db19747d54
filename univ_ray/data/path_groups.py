"""Inferring groups, such as patients, from the folders and the names of a data set's files."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.copies import components, equal_pairs
from univ_ray.data.draws import class_sample
from univ_ray.data.group_names import could_be_groups, divide_classes
from univ_ray.data.layouts.words import NUMBERED_KIND, PART_OF_CLASS, SUBJECT, are_ids
from univ_ray.data.sketches import BATCH, Pairs, Sketches

_CONTAINER = r"(?i)^.*\.(parquet|tar|tar\.\w+|tgz)[#/:]"  # Its shards are no groups.
_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{1,4}$"
_FIELD = r"(?s)^(?P<head>[^\pL\pN]*[\pL\pN]*)(?P<tail>.*)$"
_FOLDER = r"(?s)^(?P<head>[^/]*/?)(?P<tail>.*)$"
_RUN_TOGETHER = r"^(\pL*\pN+)(\pL+\pN*)$"  # as in P012frame3, or 12a
_MAX_FIELDS = 24
_COMMON_SHARE, _COMMON_TIMES = 0.05, 5  # of the rows; times the median group
_PURE_SHARE = 0.9
_ALIKE_SHARE = 0.5  # of the variance within a class, which is left within a name
_TRIAL_ROWS, _TRIAL_CLASSES = 50_000, 20

_Check = Callable[[np.ndarray], bool]


class PathGroups(NamedTuple):
    names: np.ndarray  # "" for a row that has none
    kind: str  # completes "the images that share"


def infer_groups(table: pa.Table, strata: np.ndarray, splits: np.ndarray) -> PathGroups | None:
    """Return the groups that the subfolders and the file names of a scanned table give, if any."""
    table = table.select(["id", "sketch"])
    classes = np.unique(strata)
    step = min(len(strata) // _TRIAL_ROWS, len(classes) // _TRIAL_CLASSES)
    if step > 1:  # Most large sets have no groups, which a few of their classes show.
        trial = np.isin(strata, classes[::step])
        if not _infer(table.filter(trial), strata[trial], splits[trial]):
            return None
    return _infer(table, strata, splits)


def _infer(table: pa.Table, strata: np.ndarray, splits: np.ndarray) -> PathGroups | None:
    """Look for many groups or for plain subjects, and failing that for a few likely ones.

    A few groups may be batches or kinds of a class, and holding those out would lower the score.
    """
    # Names are judged where splits are drawn. Held-out images often follow another scheme.
    judged = splits == "train" if "train" in splits else np.ones(len(splits), bool)
    labels = strata[judged].tolist()

    def are_safe(names: np.ndarray) -> bool:
        listed = names[judged].tolist()
        are_subjects = _mostly_match(SUBJECT, names[judged]) and divide_classes(listed, labels)
        return are_subjects or could_be_groups(listed, labels)

    def are_likely(names: np.ndarray) -> bool:
        names = np.where(judged, names, "")
        if _mostly_match(PART_OF_CLASS, names) or not divide_classes(
            names[judged].tolist(), labels
        ):
            return False
        if are_ids(_last_parts(names)) and not _mostly_match(NUMBERED_KIND, names):
            return True
        return _look_alike(table["sketch"], names, strata)

    paths = pc.replace_substring_regex(table["id"].combine_chunks(), _CONTAINER, "")
    folders = pc.replace_substring_regex(paths, "[^/]*$", "", max_replacements=1)
    stems = pc.replace_substring_regex(paths, f"^.*/|{_EXTENSION}", "")
    stems = pc.replace_substring_regex(stems, _RUN_TOGETHER, r"\1_\2")
    groups = _combine(folders, stems, strata, splits, are_safe)
    return groups or _combine(folders, stems, strata, splits, are_likely)


def _combine(
    folders: pa.Array, stems: pa.Array, strata: np.ndarray, splits: np.ndarray, is_usable: _Check
) -> PathGroups | None:
    """Group by the subfolders, by the stems, or by both where neither contains the other."""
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
        ends = _recurring_starts(pc.utf8_reverse(stems), strata, lambda n: is_usable(_reverse(n)))
        if ends is not None:
            by_end = _reverse(ends)
            # A counter that restarts in each class recurs too, but across the classes.
            are_more = by_start is None or len(set(by_end)) > len(set(by_start))
            are_subjects = _mostly_match(SUBJECT, by_end) and (
                by_start is None or not _mostly_match(SUBJECT, by_start)
            )
            if are_subjects or (are_more and _lie_within_classes(by_end, strata)):
                return PathGroups(by_end, "the end of their name")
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


def _last_parts(names: np.ndarray) -> set[str]:
    return {name.rpartition("/")[2] for name in set(names)} - {""}


def _mostly_match(pattern: re.Pattern[str], names: np.ndarray) -> bool:
    parts = _last_parts(names)
    return 2 * sum(bool(pattern.fullmatch(part)) for part in parts) > len(parts)


def _look_alike(sketches: pa.ChunkedArray, names: np.ndarray, strata: np.ndarray) -> bool:
    """Return whether the names explain most of how a class's images differ, as a video's would."""
    rows = np.flatnonzero((names != "") & sketches.is_valid().to_numpy())
    rows = rows[class_sample(strata[rows], rows, BATCH)]
    if not len(rows):
        return False
    # Brightness and contrast are left out, since they tell kinds apart too.
    grey = Sketches(sketches)[rows]["grey"].reshape(len(rows), -1).astype(np.float32)
    grey = (grey - grey.mean(1, keepdims=True)) / (grey.std(1, keepdims=True) + 1)

    def variance_within(sets: np.ndarray) -> float:
        _, sets, sizes = np.unique(sets, return_inverse=True, return_counts=True)
        sums = np.zeros((len(sizes), grey.shape[1]), np.float32)
        np.add.at(sums, sets, grey)
        squares = np.square(grey - (sums / sizes[:, None])[sets]).sum()
        return squares / (len(sets) - len(sizes)) if len(sets) > len(sizes) else np.inf

    parts = strata[rows].astype(np.int64) * len(rows) + _codes(pa.array(names[rows], pa.string()))
    return bool(variance_within(parts) < _ALIKE_SHARE * variance_within(strata[rows]))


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


def _reverse(names: np.ndarray) -> np.ndarray:
    return np.asarray(pc.utf8_reverse(pa.array(names, pa.string())))


def _cut(texts: pa.Array, pattern: str) -> list[pa.Array]:
    return pc.extract_regex(texts, pattern).flatten()


def _codes(texts: pa.Array) -> np.ndarray:
    return texts.dictionary_encode().indices.to_numpy()


def _count_pairs(strata: np.ndarray, codes: np.ndarray) -> int:
    return len(np.unique(strata.astype(np.int64) * len(codes) + codes))


def _is_empty(texts: pa.Array) -> bool:
    return not pc.any(pc.not_equal(texts, "")).as_py()
