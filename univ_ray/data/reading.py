"""Fetching and decoding the images of some rows of a table of samples."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.images import UnreadableImage, View
from univ_ray.data.layouts.parquet import parquet_images
from univ_ray.data.layouts.parquet_files import open_parquet
from univ_ray.data.layouts.tars import is_compressed, tar_images
from univ_ray.data.samples import File, Skipped
from univ_ray.errors import InputError, some
from univ_ray.storage import Location
from univ_ray.threads import IN_FLIGHT, ahead

MANY_IMAGES = 25_000  # Up to these, the driver's threads are done sooner than Ray Data has started.
_FILES_PER_THREAD, _DISK_READERS = 8, 4
T = TypeVar("T")
Part = tuple[list[str], np.ndarray, list[Skipped]]  # ids, their features, and what was unreadable
Read = tuple[pa.Table, list[T], list[Skipped]]
Content = tuple[int, bytes | UnreadableImage]  # of a row


def in_storage_order(table: pa.Table, rows: int) -> list[pa.Table]:
    """Cut the table into pieces, each of which is cheap to read."""
    return pieces(table.sort_by([("file", "ascending"), ("part", "ascending")]), rows)


def passes(root: Location, table: pa.Table, rows: int) -> list[pa.Table]:
    """Cut the table into parts of about `rows` rows, so that no file's bytes are read twice.

    A Parquet file is cut between its row groups, and a compressed tar nowhere.
    """
    packed = table.filter(pc.field("part").is_valid())
    packed = packed.sort_by([("file", "ascending"), ("part", "ascending")])
    files = pc.value_counts(packed["file"]).to_pylist()
    starts = np.cumsum([0, *(file["counts"] for file in files)])

    def of_file(number: int) -> list[pa.Table]:
        name, count = files[number]["values"], files[number]["counts"]
        cuts: Any = np.arange(0, count, rows)
        if len(cuts) > 1 and _is_parquet(name):
            metadata = open_parquet(root / name).metadata
            sizes = (metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))
            stored = packed["part"].slice(starts[number], count).to_numpy()
            ends = np.searchsorted(stored, np.cumsum([0, *sizes]))
            cuts = np.unique(ends[np.searchsorted(ends, cuts)])
        elif len(cuts) > 1 and is_compressed(root / name):
            cuts = []
        runs = np.split(starts[number] + np.arange(count), cuts)
        return [packed.take(run) for run in runs if len(run)]

    by_file = ahead(of_file, range(len(files)), IN_FLIGHT)
    loose = table.filter(pc.field("part").is_null()) if files else table
    return [*pieces(loose, rows), *(part for parts in by_file for part in parts)]


def pieces(table: pa.Table, rows: int) -> list[pa.Table]:
    """Slice the table. Ray's serialiser sends a slice without the rest, which pickle does not."""
    return [table.slice(start, rows) for start in range(0, len(table), rows)]


def read_images(
    root: Location, rows: pa.Table, decode: Callable[[bytes], T], threads: int = 1
) -> Read[T]:
    """Return the rows that could be read, what `decode` made of each, and those that could not."""
    return _decode_all(rows, _contents(root, rows), decode, threads)


def read_in_steps(
    root: Location, rows: pa.Table, decode: Callable[[bytes], T], step: int, threads: int
) -> Iterator[tuple[pa.Table, Read[T]]]:
    """Read one of the `passes` in pieces of `step` rows. Yield each piece and its images."""
    contents = _contents(root, rows)
    for number, piece in enumerate(pieces(rows, step)):
        taken = ((row - number * step, content) for row, content in islice(contents, len(piece)))
        yield piece, _decode_all(piece, taken, decode, threads)


def _decode_all(
    rows: pa.Table, contents: Iterable[Content], decode: Callable[[bytes], T], threads: int
) -> Read[T]:
    def attempt(fetched: Content) -> tuple[int, T | UnreadableImage]:
        row, content = fetched
        try:
            return row, content if isinstance(content, UnreadableImage) else decode(content)
        except UnreadableImage as error:
            return row, error

    decoded: dict[int, T] = {}
    skipped = []
    ids = rows["id"].to_pylist()
    with warnings.catch_warnings():  # It restores the filters that the threads change.
        for row, result in ahead(attempt, contents, threads):
            if isinstance(result, UnreadableImage):
                skipped.append(Skipped(ids[row], str(result)))
            else:
                decoded[row] = result
    kept = sorted(decoded)
    return rows.take(pa.array(kept, pa.int64())), [decoded[row] for row in kept], skipped


def read_views(
    root: Location, rows: pa.Table, views: list[View], threads: int = 1
) -> tuple[pa.Table, list[np.ndarray], list[Skipped]]:
    """Read as `read_images` does, with one rows x size x size x 3 array for each view."""
    kept, images, skipped = read_images(root, rows, lambda b: [v.read(b) for v in views], threads)
    return kept, [np.stack(view) for view in zip(*images, strict=True)], skipped


def read_views_ahead(
    root: Location, rows: pa.Table, views: list[View], step: int, threads: int = 1
) -> Iterator[tuple[pa.Table, list[np.ndarray], list[Skipped]]]:
    """Yield `read_views` of each `step` rows of one of the `passes`.

    The next ones are read while the caller works.
    """
    steps = read_in_steps(root, rows, lambda b: [v.read(b) for v in views], step, threads)

    def read_next(_: int) -> tuple[pa.Table, list[np.ndarray], list[Skipped]]:
        _piece, (kept, images, skipped) = next(steps)
        return kept, [np.stack(view) for view in zip(*images, strict=True)], skipped

    return ahead(read_next, range(0, len(rows), step), threads=1, depth=1)


def check_unreadable(where: object, skipped: list[Skipped], total: int, limit: float) -> None:
    if len(skipped) > limit * total or len(skipped) == total:
        raise InputError(
            f"{where}: {len(skipped):,} of {total:,} images are unreadable, more than the "
            f"{limit:.0%} allowed: {some((f'{path}: {why}' for path, why in skipped), 3)}. "
            "`univ-ray inspect` lists them all. Repair them, or raise max_unreadable."
        )


def _contents(root: Location, rows: pa.Table) -> Iterator[Content]:
    def fetch(loose: tuple[int, File]) -> Content:
        row, file = loose
        if not file.stamp:
            return row, UnreadableImage("the file does not exist")
        # A refused or failed read says nothing about the image, and must not be cached.
        try:
            with (root / file.path).open() as stream:
                return row, stream.read()
        except PermissionError:
            raise InputError(f"{root / file.path}: no permission to read it. Grant it.") from None

    loose = []
    packed: dict[str, dict[int, int]] = {}
    columns = rows.select(["file", "stamp", "part"]).to_pydict().values()
    for row, (file, stamp, part) in enumerate(zip(*columns, strict=True)):
        if part is None:
            loose.append((row, File(file, stamp)))
        else:
            packed.setdefault(file, {})[part] = row
    # A disk makes a reader wait too, but a thread for each small file would cost more than that.
    step, threads = (1, IN_FLIGHT) if root.scheme else (_FILES_PER_THREAD, _DISK_READERS)
    runs = (loose[start : start + step] for start in range(0, len(loose), step))
    for contents in ahead(lambda run: list(map(fetch, run)), runs, threads):
        yield from contents
    for file, row_of_part in packed.items():
        read = parquet_images if _is_parquet(file) else tar_images
        for part, content in read(root / file, set(row_of_part)):
            yield row_of_part[part], content


def _is_parquet(file: str) -> bool:
    return file.lower().endswith(".parquet")
