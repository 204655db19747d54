"""Searching scanned images for pairs of copies, on the scanner's workers, and caching the result.

Sketches propose a few pairs for each image. Those images are read again, and their pixels decide.
"""

import contextlib
import io
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from univ_ray.data.contents import bands_only
from univ_ray.data.discs import PROPOSAL, DiscIndex
from univ_ray.data.named import is_named
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.reading import MANY_IMAGES, read_images
from univ_ray.data.samples import Samples
from univ_ray.data.scanner import Scanner
from univ_ray.data.sketches import BATCH, SKETCH_FORMAT, Sketches, close_pairs, sketch_gaps
from univ_ray.errors import InputError
from univ_ray.runtime.memory import release_unused
from univ_ray.storage import Location, replacing

_FORMAT = 3  # Raise it when the search changes, so that cached pairs are searched for anew.
COPY = np.dtype([("first", np.int64), ("second", np.int64), ("moved", np.bool_)])
_CACHED_COPY = np.dtype([("first", np.uint64), ("second", np.uint64), ("moved", np.bool_)])
_MAX_HASH_BITS = 32
_NEAREST = 3  # near-identical images proposed for each
_MIN_ALTERED_SIDE = 24  # Smaller images are only compared as they stand.
_QUERIES_PER_TASK, _PAIRS_PER_TASK = 512, 256
_LARGE_TASK = 8  # times those, on Ray's workers

_Files = list[tuple[Location, pa.Table, PixelScale]]


class Images:
    """The rows of some scanned data sets, numbered one after another."""

    def __init__(self, sets: Sequence[Samples]) -> None:
        self.sets = sets
        self.starts = np.cumsum([0, *map(len, sets)])
        both = pa.concat_tables(samples.table.select(["content", "sketch"]) for samples in sets)
        self.contents = both["content"].to_numpy()
        self.sketches = Sketches(both["sketch"])
        # One row for each content, sorted by it, so that nothing depends on the files' names.
        readable = np.flatnonzero(both["sketch"].is_valid())
        self.distinct = readable[np.unique(self.contents[readable], return_index=True)[1]]

    def files(self, rows: np.ndarray) -> _Files:
        """Return what `read_images` needs for these rows, with a column `row` of their numbers."""
        files = []
        for samples, start, end in zip(self.sets, self.starts, self.starts[1:], strict=False):
            if len(within := rows[(rows >= start) & (rows < end)]):
                table = samples.table.select(["id", "file", "stamp", "part"]).take(within - start)
                table = table.append_column("row", pa.array(within))
                files.append((samples.root, table, bands_only(samples.pixel_scale)))
        return files


class _Searched(NamedTuple):
    """What the last search covered and found, by content hash."""

    contents: np.ndarray = np.empty(0, np.uint64)
    queried: np.ndarray = np.empty(0, np.uint64)
    copies: np.ndarray = np.empty(0, _CACHED_COPY)


def find_copies(
    images: Images,
    queried: np.ndarray,
    compared: np.ndarray,
    scanner: Scanner,
    across: bool = False,
) -> np.ndarray:
    """Return the confirmed pairs of rows, each a `COPY`. Of equal files, only one takes part.

    It looks for altered copies of the `queried` rows, and near-identical ones of the `compared`,
    which include those. After an earlier search, it looks only for what has changed. With
    `across`, an altered copy counts only if just one of the two is queried.
    """
    release_unused()
    rows = images.distinct
    if len(rows) < 2:
        return np.empty(0, COPY)
    contents = images.contents[rows]
    queried, compared = (np.isin(contents, images.contents[mask]) for mask in (queried, compared))
    sets = [(samples.root.uri, bands_only(samples.pixel_scale).bands) for samples in images.sets]
    key = ["copies", _FORMAT, SKETCH_FORMAT, sets]
    file = scanner.memory(key, "npz", len(rows) > MANY_IMAGES)
    earlier = _read_cache(file)

    cached = earlier.copies
    is_kept = np.isin(cached["first"], contents) & np.isin(cached["second"], contents)
    copies = cached[is_kept].astype(COPY)
    for end in ("first", "second"):
        copies[end] = rows[np.searchsorted(contents, cached[end][is_kept])]
    # Two copies may have been connected only through a third, which is gone.
    is_new = ~np.isin(contents, earlier.contents)
    is_new |= np.isin(contents, np.append(cached["first"][~is_kept], cached["second"][~is_kept]))
    to_query = queried & ~np.isin(contents, earlier.queried)
    if not (is_new.any() or to_query.any()):
        return copies
    to_query = min(queried, to_query | is_new, key=np.sum)

    near_identical = _propose_near_identical(images, to_query | (is_new & compared))
    altered = _propose_altered(images, to_query, scanner)
    if across:
        ends = (np.isin(altered[end], rows[queried]) for end in ("first", "second"))
        altered = altered[np.not_equal(*ends)]
    proposals = np.concatenate([near_identical, altered])
    copies = np.unique(np.concatenate([copies, *_confirm(images, proposals, scanner)]))
    cached = copies.astype(_CACHED_COPY)
    for end in ("first", "second"):
        cached[end] = images.contents[copies[end]]
    with (
        contextlib.suppress(OSError, InputError),
        replacing(file.uri) as unfinished,
        unfinished.open("wb") as stream,
    ):
        np.savez(stream, *_Searched(contents, contents[queried], cached))
    return copies


def _read_cache(file: Location) -> _Searched:
    try:
        return _Searched(*np.load(io.BytesIO(file.read_bytes())).values())
    except (OSError, EOFError, ValueError, InputError, zipfile.BadZipFile):
        return _Searched()


def _propose_near_identical(images: Images, is_wanted: np.ndarray) -> np.ndarray:
    """Pair each wanted image with its few closest sketches. `is_wanted` masks `images.distinct`."""
    rows, sketches = images.distinct, images.sketches
    pairs = np.stack(close_pairs(sketches.hashes(rows), _MAX_HASH_BITS), 1)
    pairs = rows[pairs[is_wanted[pairs].any(1)]]
    batches = np.split(pairs, range(BATCH, len(pairs), BATCH))
    gaps = np.concatenate([sketch_gaps(sketches[b[:, 0]], sketches[b[:, 1]]) for b in batches])
    pairs, gaps = pairs[np.isfinite(gaps)], gaps[np.isfinite(gaps)]
    ends = pairs.ravel()
    order = np.lexsort((gaps.repeat(2), ends))
    ranks = np.arange(len(ends)) - np.searchsorted(ends[order], ends[order])
    nearest = np.unique(order[ranks < _NEAREST] // 2)
    proposals = np.empty(len(nearest), PROPOSAL)
    proposals["first"], proposals["second"] = pairs[nearest].T
    proposals["pose"], proposals["score"] = np.nan, 1 + 1 / (1 + gaps[nearest])
    return proposals


def _propose_altered(images: Images, is_queried: np.ndarray, scanner: Scanner) -> np.ndarray:
    """Propose cropped, turned or mirrored copies. `is_queried` masks `images.distinct`."""
    rows, sketches = images.distinct, images.sketches
    batches = np.split(rows, range(BATCH, len(rows), BATCH))
    has_detail = np.concatenate([sketches[b]["short_side"] >= _MIN_ALTERED_SIDE for b in batches])
    queries = rows[is_queried & has_detail]
    if not len(queries):
        return np.empty(0, PROPOSAL)
    index = DiscIndex.build(sketches, rows[has_detail])
    is_large = len(queries) > MANY_IMAGES
    step = _QUERIES_PER_TASK * (_LARGE_TASK if len(rows) > MANY_IMAGES else 1)
    tasks = np.split(queries, range(step, len(queries), step))
    root = images.sets[0].root
    results = scanner.map(
        index.propose,
        tasks,
        root,
        is_large,
        lambda task: (task, sketches[task]),
        "look for copies in",
    )
    proposals = np.concatenate(list(results))
    proposals = proposals[np.argsort(-proposals["score"], kind="stable")]
    low, high = np.sort([proposals["first"], proposals["second"]], axis=0)
    return proposals[np.sort(np.unique(low * len(images.contents) + high, return_index=True)[1])]


def _confirm(images: Images, proposals: np.ndarray, scanner: Scanner) -> Iterator[np.ndarray]:
    if not len(proposals):
        return iter(())
    from scipy.sparse import coo_array, csgraph

    # Pairs that share an image go to one task, which then reads it once.
    ends, count = (proposals["first"], proposals["second"]), len(images.contents)
    graph = coo_array((np.ones(len(proposals), bool), ends), (count, count)).tocsr()
    places = np.argsort(csgraph.reverse_cuthill_mckee(graph))
    proposals = proposals[np.argsort(np.minimum(places[ends[0]], places[ends[1]]), kind="stable")]
    is_large = len(proposals) > MANY_IMAGES
    is_packed = any(samples.packed for samples in images.sets)  # Each task reads much of each file.
    step = _PAIRS_PER_TASK * (_LARGE_TASK if is_large or is_packed else 1)
    tasks = np.split(proposals, range(step, len(proposals), step))

    def with_files(pairs: np.ndarray) -> tuple[np.ndarray, _Files]:
        return pairs, images.files(np.union1d(pairs["first"], pairs["second"]))

    # A named set may lie on the driver alone, and the scanner decides that by the root.
    roots = [samples.root for samples in images.sets]
    root = next(filter(is_named, roots), roots[0])
    return scanner.map(_compare_pairs, tasks, root, is_large, with_files, "confirm the copies in")


def _compare_pairs(task: tuple[np.ndarray, _Files]) -> np.ndarray:
    """Read the proposed pairs' images, and return enough pairs to connect the copies among them."""
    from scipy.cluster.hierarchy import DisjointSet

    from univ_ray.data.alignment import Verdict, compare, grey_levels  # OpenCV loads slowly.

    proposals, files = task
    greys: dict[int, np.ndarray] = {}
    for root, table, scale in files:
        readable, decoded, _ = read_images(root, table, partial(grey_levels, pixel_scale=scale))
        greys.update(zip(readable["row"].to_pylist(), decoded, strict=True))
    sets = DisjointSet(greys)
    copies = []
    for first, second, pose, _ in proposals[np.argsort(-proposals["score"], kind="stable")]:
        if first in greys and second in greys and not sets.connected(first, second):
            verdict = compare(greys[first], greys[second], None if np.isnan(pose).any() else pose)
            if verdict != Verdict.DIFFERENT:
                sets.merge(first, second)
                copies.append((first, second, verdict == Verdict.MOVED))
    return np.array(copies, COPY)
