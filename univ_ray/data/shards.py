"""Shards: Parquet files of resized images or of features, shuffled, one split to a file."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from univ_ray.data.draws import rehash
from univ_ray.data.images import ArrayT, View, square_of
from univ_ray.data.samples import Samples
from univ_ray.runtime.checksums import write_with_checksum
from univ_ray.storage import Location
from univ_ray.threads import IN_FLIGHT, ahead

COLUMNS = ["row", "id", "split", "labels", "ignored"]
_SHARD_BYTES = 32 * 2**20
_JPEG_RATIO = 6
_MOST_RAW_SIDE = 96
# Up to this side, images are stored as they are seen and augmented by whole-pixel shifts.
SMALL_IMAGE = 64
_CROP_SHARE = 0.875  # as is usual on ImageNet
_MOST_RAW_BYTES = 2**30
_FINE = 95  # a quality of JPEG

Batch = tuple[np.ndarray, np.ndarray]  # uint8 images, JPEG files or features; and labels


@dataclass(frozen=True)
class Codec:
    """How the `image` column holds pixels: raw RGB, or JPEG where those would be too large."""

    column: ClassVar[str] = "image"
    view: View
    jpeg: bool = False
    quality: int = 90
    always_keyed = "jpeg"

    @classmethod
    def for_training(cls, view: View, samples: Samples) -> Codec:
        """Store a source's images. Large ones are stored larger, to leave room for random crops."""
        side = max(view.size, view.resize)
        if view == view.uncropped() and side > SMALL_IMAGE:
            view = replace(view, resize=(side := round(side / _CROP_SHARE)))
        return cls(replace(view, size=side), jpeg=view.resize > _MOST_RAW_SIDE)

    @classmethod
    def for_features(cls, view: View, samples: Samples) -> Codec:
        """Store the network's input pixels without loss, or as JPEG if they take gigabytes."""
        is_large = len(samples) * cls(view).row_bytes > _MOST_RAW_BYTES
        jpeg = is_large and view.size > _MOST_RAW_SIDE
        return cls(view, jpeg=True, quality=_FINE) if jpeg else cls(view)

    @property
    def row_bytes(self) -> int:
        return 3 * self.view.size**2

    @property
    def rows_per_shard(self) -> int:
        return min(1024, _SHARD_BYTES * (_JPEG_RATIO if self.jpeg else 1) // self.row_bytes)

    def encode(self, content: bytes) -> bytes:
        pixels = self.view.read(content)
        return as_jpeg(pixels, self.quality) if self.jpeg else pixels.tobytes()

    def decode(self, column: pa.ChunkedArray) -> np.ndarray:
        if self.jpeg:
            return from_jpegs(column.to_numpy())
        return ArrayCodec(self.column, (self.view.size, self.view.size, 3), "uint8").decode(column)


@dataclass(frozen=True)
class ArrayCodec:
    """A column of arrays of one shape, as their bytes."""

    column: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @staticmethod
    def encode(arrays: np.ndarray) -> pa.Array:
        return pa.array([array.tobytes() for array in arrays], pa.large_binary())

    def decode(self, column: pa.ChunkedArray) -> np.ndarray:
        cells = column.combine_chunks().cast(pa.large_binary())
        _, offsets, values = cells.buffers()
        start = np.frombuffer(offsets, np.int64)[cells.offset]
        flat = np.frombuffer(values, self.dtype, len(cells) * math.prod(self.shape), start)
        return flat.reshape(len(cells), *self.shape)


def as_jpeg(pixels: np.ndarray, quality: int = 90) -> bytes:
    buffer = io.BytesIO()
    colours = "4:4:4" if quality >= _FINE else "4:2:0"
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality, subsampling=colours)
    return buffer.getvalue()


def from_jpegs(files: np.ndarray, threads: int = 1) -> np.ndarray:
    """Decode stored files to their central squares."""

    def square(file: bytes) -> np.ndarray:
        return square_of(np.asarray(Image.open(io.BytesIO(file))))

    images = np.empty((len(files), *square(files[0]).shape), np.uint8)
    for row, image in enumerate(ahead(square, files, threads)):
        images[row] = image
    return images


class JpegFiles(Codec):
    """Leaves JPEG shards encoded, so that they are moved and shuffled small, and decoded last."""

    @property
    def row_bytes(self) -> int:
        return super().row_bytes // _JPEG_RATIO

    def decode(self, column: pa.ChunkedArray) -> np.ndarray:
        return column.to_numpy()


@dataclass(frozen=True)
class VectorCodec:
    """A `features` column: lists of one length, of float32 or of a quantiser's bytes."""

    column: ClassVar[str] = "features"
    width: int
    item_bytes: int = 4
    always_keyed = "item_bytes"

    @property
    def row_bytes(self) -> int:
        return self.width * self.item_bytes

    @property
    def rows_per_shard(self) -> int:
        return max(1, min(2**14, _SHARD_BYTES // self.row_bytes))

    @staticmethod
    def encode(features: np.ndarray) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])

    def decode(self, column: pa.ChunkedArray) -> np.ndarray:
        return column.combine_chunks().flatten().to_numpy().reshape(len(column), self.width)


class SparseCodec(VectorCodec):
    """A `features` column of the `indices` and `values` that are not zero."""

    @staticmethod
    def encode(features: np.ndarray) -> pa.Array:
        rows, columns = np.nonzero(features)
        offsets = np.searchsorted(rows, np.arange(len(features) + 1)).astype(np.int32)
        parts = (columns.astype(np.int32), features[rows, columns])
        lists = [pa.ListArray.from_arrays(offsets, part) for part in parts]
        return pa.StructArray.from_arrays(lists, ["indices", "values"])

    def decode(self, column: pa.ChunkedArray) -> np.ndarray:
        indices, values = column.combine_chunks().flatten()
        features = np.zeros((len(column), self.width), np.float32)
        rows = pc.list_parent_indices(indices).to_numpy()
        features[rows, indices.flatten().to_numpy()] = values.flatten().to_numpy()
        return features


def vector_codec(width: int, sparse: bool) -> VectorCodec:
    return (SparseCodec if sparse else VectorCodec)(width)


class Piece(NamedTuple):
    """Rows `start` to `stop` of a shard."""

    file: str
    split: str
    start: int
    stop: int


@dataclass(frozen=True)
class Shards:
    """An ingested data set. It holds no pixels, so it is cheap to hand to a worker."""

    folder: Location
    codec: Codec | VectorCodec | ArrayCodec
    pieces: tuple[Piece, ...]

    @property
    def rows(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)

    @property
    def row_bytes(self) -> int:
        return self.codec.row_bytes

    def without_decoding(self) -> Shards:
        codec = self.codec
        is_jpeg = isinstance(codec, Codec) and codec.jpeg
        return replace(self, codec=JpegFiles(**vars(codec))) if is_jpeg else self

    def of(self, *splits: str) -> Shards:
        return replace(self, pieces=tuple(p for p in self.pieces if p.split in splits))

    def share(self, rank: int, rows: int, rng: np.random.Generator) -> Shards:
        """Shuffle the shards, cut them into runs of exactly `rows`, and return run `rank`."""
        order = tuple(self.pieces[index] for index in rng.permutation(len(self.pieces)))
        return replace(self, pieces=order).span(rank * rows, rows)

    def span(self, first: int, rows: int) -> Shards:
        """Select `rows` consecutive rows, starting at row `first`."""
        spanned = []
        position = -first
        for piece in self.pieces:
            start, stop = max(0, -position), min(piece.stop, rows - position)
            if start < stop:
                spanned.append(piece._replace(start=start, stop=stop))
            position += piece.stop
        return replace(self, pieces=tuple(spanned))

    def read(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        """Read the piece's rows and their images or features."""
        file = pq.ParquetFile((self.folder / piece.file).open())
        table = file.read([*COLUMNS, self.codec.column], use_threads=False)
        table = table.slice(piece.start, piece.stop - piece.start)
        return table.select(COLUMNS), self.codec.decode(table[self.codec.column])

    def listing(self) -> pa.Table:
        """Read the rows, without their images or features."""

        def read(piece: Piece) -> pa.Table:
            file = pq.ParquetFile((self.folder / piece.file).open())
            return file.read(COLUMNS, use_threads=False)[piece.start : piece.stop]

        return pa.concat_tables(ahead(read, self.pieces, IN_FLIGHT if self.folder.scheme else 1))

    def read_all(self) -> tuple[pa.Table, np.ndarray]:
        tables, arrays = zip(*map(self.read, self.pieces), strict=True)
        return pa.concat_tables(tables), np.concatenate(arrays)


@dataclass(frozen=True)
class FusedShards(Shards):
    """Several networks' features of the same rows, fused as they are read."""

    members: tuple[Shards, ...] = ()
    normalize: bool = True

    @classmethod
    def of_members(cls, members: Sequence[Shards], width: int, normalize: bool) -> FusedShards:
        first = members[0]
        return cls(first.folder, VectorCodec(width), first.pieces, tuple(members), normalize)

    def read(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        # By position: networks that see other image sizes have their rows cut into other shards.
        before = itertools.takewhile(lambda other: other.file != piece.file, self.members[0].pieces)
        first = sum(other.stop for other in before) + piece.start
        spans = (member.span(first, piece.stop - piece.start) for member in self.members)
        tables, parts = zip(*(span.read_all() for span in spans), strict=True)
        return tables[0], fuse(parts, self.normalize)


@dataclass(frozen=True)
class ScaledShards(Shards):
    """Vectors times `factors`, without the columns where those are zero."""

    whole: Shards
    factors: np.ndarray

    @classmethod
    def of_whole(cls, whole: Shards, factors: np.ndarray) -> ScaledShards:
        return cls(
            whole.folder, VectorCodec(int(np.sum(factors > 0))), whole.pieces, whole, factors
        )

    def read(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        rows, features = self.whole.read(piece)
        return rows, features[:, self.factors > 0] * self.factors[self.factors > 0]


@dataclass(frozen=True)
class JoinedShards(Shards):
    """Several data sets, one after the other. A row's `member` column tells which it is from."""

    members: tuple[Shards, ...] = ()

    @classmethod
    def of_members(cls, members: Sequence[Shards]) -> JoinedShards:
        pieces = tuple(
            piece._replace(file=f"{index}/{piece.file}")
            for index, member in enumerate(members)
            for piece in member.pieces
        )
        return cls(members[0].folder, members[0].codec, pieces, tuple(members))

    def read(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        index, file = piece.file.split("/", 1)
        rows, content = self.members[int(index)].read(piece._replace(file=file))
        return rows.append_column("member", pa.repeat(int(index), len(rows))), content


def fuse(features: Sequence[ArrayT], normalize: bool, library: Any = np) -> ArrayT:
    """Divide each network's features, image by image, by their L-infinity norm; concatenate.

    `library` is NumPy or torch, whichever the features belong to.
    """
    if normalize:
        features = [f / library.amax(abs(f), 1)[:, None].clip(min=1e-12) for f in features]
    return library.concatenate(list(features), 1)


def shuffle_samples(samples: Samples, seed: int) -> pa.Table:
    """Put the samples in their stored order, numbered by `row`.

    Shuffling the listing gives a global shuffle without moving a pixel twice.
    """
    # By their hashes, so that rows keep their order when others come or go.
    order = np.argsort(rehash(samples.table["content"].to_numpy(), seed), kind="stable")
    unneeded = {"sketch", "hashes", "group_name"}.intersection(samples.table.column_names)
    order = order[pc.sort_indices(samples.table["split"].take(order)).to_numpy()]
    table = samples.table.drop_columns(unneeded).take(order)
    return table.append_column("row", pa.array(np.arange(len(samples))))


def write_shard(file: Location, rows: pa.Table) -> int:
    """Write the rows as one Parquet file, and return its checksum."""
    is_dense = any(isinstance(kind, pa.FixedSizeListType) for kind in rows.schema.types)
    compression = "none" if is_dense else "zstd"  # Floats do not shrink.
    options = {"use_dictionary": ["split"], "write_statistics": False}
    pq.write_table(rows, buffer := pa.BufferOutputStream(), compression=compression, **options)
    return write_with_checksum(file, buffer.getvalue())


def write_shards(folder: Location, rows: pa.Table, column: str) -> dict[Piece, int]:
    """Write a shard for each split, and return their checksums.

    Names follow from the rows, so a retry is harmless.
    """
    written = {}
    for split in pc.unique(rows["split"]).to_pylist():
        shard = rows.filter(pc.field("split") == split).select([*COLUMNS, column])
        name = f"{split}-{shard['row'][0].as_py():09}.parquet"
        written[Piece(name, split, 0, len(shard))] = write_shard(folder / name, shard)
    return written


def mixed_batches(
    chunks: Iterable[Batch], batch_size: int, window: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield full batches, shuffled within windows of about `window` rows.

    Their number depends on the row count alone, so ranks with equal shares take equal steps.
    """
    held: list[Batch] = []

    def drain() -> Iterator[Batch]:
        images, labels = (np.concatenate(arrays) for arrays in zip(*held, strict=True))
        held.clear()
        order = rng.permutation(len(labels))
        whole = len(order) - len(order) % batch_size
        held.append((images[order[whole:]], labels[order[whole:]]))
        for rows in order[:whole].reshape(-1, batch_size):
            yield images[rows], labels[rows]

    for chunk in chunks:
        held.append(chunk)
        if sum(len(labels) for _, labels in held) >= window:
            yield from drain()
    if held:
        yield from drain()
