"""Which images are copies of one picture, within a data set, between sets, and in a saved model."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from univ_ray.data.contents import scan_files
from univ_ray.data.copy_search import Images, find_copies
from univ_ray.data.draws import strata_of
from univ_ray.data.samples import Samples
from univ_ray.data.scanner import Scanner
from univ_ray.data.sketches import (
    BATCH,
    HASH_BYTES,
    ORIENTATIONS,
    Pairs,
    Sketches,
    close_pairs,
    have_same_colour,
)

# What a saved model keeps of an image. Without `has_look`, only equal bytes match it.
_COMPACT = np.dtype(
    [
        ("content", "<u8"),
        ("look", np.uint8, HASH_BYTES),
        ("colour", np.uint8, 3),
        ("has_look", np.bool_),
    ]
)
_MATCHING_BITS = 12
_MAX_GAIN = 1.7  # in brightness, between two images that match
# Limits on a set of near copies, beyond which it is taken for the frames of a fixed camera.
_ALWAYS_COPIES = 8
_MAX_COPIES = 100
_MAX_SHARE = 0.25
_MAX_FULL_SEARCH = 2_000  # images; each costs about 10 ms of CPU time


def copy_sets(samples: Samples, scanner: Scanner | None = None) -> np.ndarray:
    """Number the rows of a scanned data set, so that copies of one picture have one number.

    Where a large set comes with splits, only its held-out images are searched for altered copies.
    No other is scored, and the search would take longer than a short training.
    """
    images = Images([samples])
    queried = np.ones(len(samples), bool)
    if len(samples) > _MAX_FULL_SEARCH and len(set(splits := samples.splits())) > 1:
        queried = splits != "train"
    copies = find_copies(images, queried, np.ones(len(samples), bool), scanner or Scanner())
    return _join(images.contents, copies, strata_of(samples))


def copies_of(
    samples: Samples, others: Sequence[Samples], scanner: Scanner | None = None
) -> np.ndarray:
    """Mask the rows of a scanned data set that are copies of an image in one of the `others`."""
    scanner = scanner or Scanner()
    # A large set has given up its sketches, which the scan's cache still holds.
    sets = (
        each if "sketch" in each.table.column_names else scan_files(each, True, scanner)
        for each in (samples, *others)
    )
    images = Images(list(sets))
    is_other = np.arange(len(images.contents)) >= len(samples)
    copies = find_copies(images, is_other, is_other, scanner, across=True)
    strata = np.append(strata_of(samples) + 1, np.full(is_other.sum(), -1))
    pictures = _join(images.contents, copies, strata)
    return np.isin(pictures[~is_other], pictures[is_other])


def _join(contents: np.ndarray, copies: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Number the sets of rows that equal bytes or confirmed `copies` connect.

    An implausibly large set is frames of a fixed camera or a chain of lookalikes, and is broken up.
    """
    equal = equal_pairs(contents)
    is_distinct = equal[0] == equal[1]

    def connect(pairs: np.ndarray) -> np.ndarray:
        return components(len(contents), [equal, (pairs["first"], pairs["second"])])

    def oversized(sets: np.ndarray, strata: np.ndarray) -> np.ndarray:
        """Mask the rows whose set has too many distinct images, or too much of one stratum."""
        sizes = np.bincount(sets[is_distinct])
        too_large = sizes > _MAX_COPIES
        names, counts = np.unique(strata[is_distinct], return_counts=True)
        rows = np.flatnonzero(is_distinct & (sizes[sets] > _ALWAYS_COPIES))
        (numbers, within), held = np.unique([sets[rows], strata[rows]], axis=1, return_counts=True)
        limits = np.maximum(_ALWAYS_COPIES, _MAX_SHARE * counts[np.searchsorted(names, within)])
        too_large[numbers[held > limits]] = True
        return too_large[sets]

    is_frame = oversized(connect(copies[~copies["moved"]]), strata)
    copies = copies[~(is_frame[copies["first"]] | is_frame[copies["second"]])]
    is_chained = oversized(connect(copies), np.zeros_like(strata))
    return connect(copies[~(is_chained[copies["first"]] & copies["moved"])])


def compact_hashes(table: pa.Table) -> np.ndarray:
    """Hash each image of a scanned table to 28 bytes, by which `matches` knows it again.

    Images that look like a different `picture` of the table, as under a fixed camera, are known
    by their bytes alone. So are ready features, and all images of a table without sketches.
    """
    records = _compact_records(table)
    pictures = table["picture" if "picture" in table.column_names else "content"].to_numpy()
    first, second = _lookalikes(records)
    differ = pictures[first] != pictures[second]
    records["has_look"][np.append(first[differ], second[differ])] = False
    return records.view(np.uint8).reshape(len(records), _COMPACT.itemsize)


def matches(table: pa.Table, hashes: np.ndarray) -> np.ndarray:
    """Mask the rows of a scanned table that are among the `compact_hashes`.

    They may have been resized, saved again, brightened, mirrored or given quarter turns.
    """
    stored = np.unique(np.asarray(hashes, np.uint8).reshape(-1, _COMPACT.itemsize), axis=0)
    known = np.ascontiguousarray(stored).view(_COMPACT).ravel()
    matched = np.isin(table["content"].to_numpy(), known["content"])
    if "sketch" in table.column_names:
        records = np.concatenate([_compact_records(table, way) for way in range(ORIENTATIONS)])
        first, second = _lookalikes(np.concatenate([records, known]))
        matched[first[(first < len(records)) & (second >= len(records))] % len(table)] = True
    if "picture" in table.column_names:
        pictures = table["picture"].to_numpy()
        return np.isin(pictures, pictures[matched])
    return matched


def _compact_records(table: pa.Table, orientation: int = 0) -> np.ndarray:
    records = np.zeros(len(table), _COMPACT)
    records["content"] = table["content"].to_numpy()
    if "sketch" in table.column_names:
        sketches, rows = Sketches(table["sketch"]), np.flatnonzero(table["sketch"].is_valid())
        records["look"][rows] = sketches.hashes(rows, orientation)
        for batch in np.split(rows, range(BATCH, len(rows), BATCH)):
            records["colour"][batch] = sketches[batch]["colour"]
        records["has_look"] = records["look"].any(1)  # A flat picture has none.
    return records


def _lookalikes(records: np.ndarray) -> Pairs:
    """Pair the compact records that look the same, the lower row first."""
    rows = np.flatnonzero(records["has_look"])
    first, second = (rows[side] for side in close_pairs(records["look"][rows], _MATCHING_BITS))
    colours, others = (records["colour"][side].astype(np.float32) for side in (first, second))
    gains = (others.sum(1, keepdims=True) + 1) / (colours.sum(1, keepdims=True) + 1)
    alike = have_same_colour(np.rint(colours * gains.clip(1 / _MAX_GAIN, _MAX_GAIN)), others)
    return first[alike], second[alike]


def equal_pairs(values: np.ndarray) -> Pairs:
    """Pair each row with the first that has its value."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.arange(len(values)), firsts[inverse]


def components(rows: int, pairs: list[Pairs]) -> np.ndarray:
    """Number the sets of rows that the pairs connect."""
    from scipy.sparse import coo_array, csgraph

    ends = tuple(np.concatenate(side) for side in zip(*pairs, strict=True))
    graph = coo_array((np.ones(len(ends[0]), bool), ends), (rows, rows))
    return csgraph.connected_components(graph, directed=False)[1]
