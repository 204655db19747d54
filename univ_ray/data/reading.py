"""Fetching and decoding the images of some rows of a table of samples."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa

from univ_ray.data.images import UnreadableImage, View
from univ_ray.data.layouts.parquet import parquet_images
from univ_ray.data.layouts.webdataset import tar_images
from univ_ray.data.samples import Skipped
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

T = TypeVar("T")
Part = tuple[list[str], np.ndarray, list[Skipped]]  # ids, their features, and what was unreadable


def in_storage_order(table: pa.Table, rows: int) -> list[pa.Table]:
    """Cut the table into pieces, each of which is cheap to read."""
    return pieces(table.sort_by([("file", "ascending"), ("part", "ascending")]), rows)


def pieces(table: pa.Table, rows: int) -> list[pa.Table]:
    # take, not slice: a slice would carry the whole table's buffers to a worker.
    starts = range(0, len(table), rows)
    return [table.take(np.arange(start, min(start + rows, len(table)))) for start in starts]


def read_images(
    root: Location, rows: pa.Table, decode: Callable[[bytes], T]
) -> tuple[pa.Table, list[T], list[Skipped]]:
    """Return the rows that could be read, what `decode` made of each, and those that could not."""
    decoded: dict[int, T] = {}
    skipped = []
    ids = rows["id"].to_pylist()
    for row, content in _contents(root, rows):
        try:
            if isinstance(content, UnreadableImage):
                raise content
            decoded[row] = decode(content)
        except UnreadableImage as error:
            skipped.append(Skipped(ids[row], str(error)))
    kept = sorted(decoded)
    return rows.take(pa.array(kept, pa.int64())), [decoded[row] for row in kept], skipped


def read_views(
    root: Location, rows: pa.Table, views: list[View]
) -> tuple[pa.Table, list[np.ndarray], list[Skipped]]:
    """Read as `read_images` does, with one rows x size x size x 3 array for each view."""
    kept, images, skipped = read_images(root, rows, lambda data: [v.read(data) for v in views])
    return kept, [np.stack(view) for view in zip(*images, strict=True)], skipped


def check_unreadable(where: object, skipped: list[Skipped], total: int, limit: float) -> None:
    if len(skipped) > limit * total or len(skipped) == total:
        raise InputError(
            f"{where}: {len(skipped):,} of {total:,} images are unreadable, more than the "
            f"{limit:.0%} allowed: {some((f'{path}: {why}' for path, why in skipped), 3)}. "
            "`univ-ray inspect` lists them all. Repair them, or raise max_unreadable."
        )


def _contents(root: Location, rows: pa.Table) -> Iterator[tuple[int, bytes | UnreadableImage]]:
    packed: dict[str, dict[int, int]] = {}
    columns = rows.select(["file", "stamp", "part"]).to_pydict().values()
    for row, (file, stamp, part) in enumerate(zip(*columns, strict=True)):
        if part is not None:
            packed.setdefault(file, {})[part] = row
        elif not stamp:
            yield row, UnreadableImage("the file does not exist")
        else:
            # A refused or failed read says nothing about the image, and must not be cached.
            try:
                yield row, (root / file).read_bytes()
            except PermissionError:
                raise InputError(f"{root / file}: no permission to read it. Grant it.") from None
    for file, row_of_part in packed.items():
        read = parquet_images if file.lower().endswith(".parquet") else tar_images
        for part, content in read(root / file, set(row_of_part)):
            yield row_of_part[part], content
