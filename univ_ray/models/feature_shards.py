"""A worker's side of feature extraction: computing shards of features, and reading them back."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.reuse import Earlier, interleave
from univ_ray.data.shards import (
    ArrayCodec,
    Piece,
    Shards,
    VectorCodec,
    from_jpegs,
    vector_codec,
    write_shard,
)
from univ_ray.models.spec import EVERY_LAYER, ReadOut, SplitPoint
from univ_ray.runtime.datasets import Shared
from univ_ray.storage import Location
from univ_ray.threads import ahead

if TYPE_CHECKING:
    from torch import Tensor

    from univ_ray.models.extractor import Extractor

LAYERS_COLUMN = "layers"
ACTIVATIONS_COLUMN = "maps"
_WRITERS = 3  # threads that copy, check, encode and write what the device has computed


class ActivationCodec(ArrayCodec):
    """Activations in fp16. An image's are followed by their scale in fp32, unless that is one.

    If any image has a scale, `dtype` must be float32.
    """

    @staticmethod
    def encode_scaled(halves: np.ndarray, scales: np.ndarray) -> pa.Array:
        pairs = zip(halves, scales, strict=True)
        cells = [half.tobytes() + (b"" if scale == 1 else scale.tobytes()) for half, scale in pairs]
        return pa.array(cells, pa.large_binary())

    @staticmethod
    def has_scales(column: pa.ChunkedArray, shape: tuple[int, ...]) -> bool:
        return pc.max(pc.binary_length(column)).as_py() > 2 * math.prod(shape)

    def decode(self, column: pa.ChunkedArray) -> np.ndarray:
        if self.dtype == "float16":
            return super().decode(column)
        count = math.prod(self.shape)
        activations = np.empty((len(column), count), np.float32)
        for row, cell in zip(activations, (cell.as_buffer() for cell in column), strict=True):
            row[:] = np.frombuffer(cell, np.float16, count)
            if cell.size > 2 * count:
                row *= np.frombuffer(cell, np.float32, 1, 2 * count)
        return activations.reshape(len(column), *self.shape)


@dataclass(frozen=True)
class Computation:
    """Which part of a network runs on a shard, and which columns that gives."""

    start_at: SplitPoint | None = (
        None  # The shard holds the activations at this point, and not pixels.
    )
    layers: bool = False  # Store every layer's pooled output too.
    activations_at: SplitPoint | None = (
        None  # With `layers`, store the activations at this point too.
    )
    mirror: bool = False  # With `layers`, flip the images first.

    @property
    def columns(self) -> list[str]:
        columns = ["features"]
        if self.layers:
            columns.append(LAYERS_COLUMN)
        if self.activations_at:
            columns.append(ACTIVATIONS_COLUMN)
        return columns

    def start(self, extractor: Extractor, inputs: np.ndarray) -> list[Tensor]:
        """Give the device its work, without waiting for it."""
        if self.start_at:
            return extractor.from_activations(inputs, self.start_at)
        if self.layers:
            return extractor.with_layers(inputs, self.activations_at, self.mirror)
        return extractor.from_pixels(inputs)

    def finish(self, extractor: Extractor, outputs: Sequence[Tensor]) -> list[pa.Array]:
        """Turn what `start` gave into the `columns`."""
        features, *others = extractor.fetch(outputs)
        columns = [vector_codec(features.shape[1], extractor.model.is_sparse).encode(features)]
        if self.layers:
            columns.append(ArrayCodec.encode(others[0]))
        if self.activations_at:
            columns.append(ActivationCodec.encode_scaled(*others[1:]))
        return columns


class WrittenShards(NamedTuple):
    checksums: dict[str, int]  # by file
    has_scales: bool  # whether some image's activations were too large for fp16
    precision: str | None  # in which the network ran, if it did
    seconds: float  # without loading the network


class ExtractorSetup(NamedTuple):
    """What a process builds an `Extractor` from."""

    model: Location | Shared
    digest: str  # of the folder's files, since a process may outlive them
    device: str
    precision: str
    graph: Location | Shared | None  # the model in int8


@lru_cache(maxsize=2)  # A process serves many shards.
def load_extractor(setup: ExtractorSetup, readout: ReadOut | None = None) -> Extractor:
    from univ_ray.models.extractor import Extractor

    model = setup.model.get() if isinstance(setup.model, Shared) else setup.model
    graph = None
    if isinstance(setup.graph, Location):
        graph = setup.graph.read_bytes()
    elif setup.graph:
        graph = setup.graph.get()
    return Extractor(model, setup.device, setup.precision, readout, graph)


def extract_shards(
    setup: ExtractorSetup,
    compute: Computation,
    shards: Shards,
    earlier: Earlier | None,
    out: Location,
    threads: int,
    parts: Sequence[tuple[Piece, np.ndarray]],
) -> WrittenShards:
    """Write the features of some shards. This thread only drives the device.

    `parts` pairs each shard with its rows' positions in `earlier`, from where they are copied.
    Only the rows at position -1 are computed.
    """
    extractor = None
    if any((positions < 0).any() for _, positions in parts):
        extractor = load_extractor(setup, EVERY_LAYER if compute.layers else None)
    started = time.monotonic()

    def read(part: tuple[Piece, np.ndarray]) -> tuple[pa.Table, np.ndarray]:
        piece, positions = part
        rows, inputs = shards.read(piece)
        if (positions >= 0).any():
            inputs = inputs[positions < 0]
        is_encoded = inputs.dtype == object and len(inputs)
        return rows, from_jpegs(inputs, threads) if is_encoded else inputs

    def start_each() -> Iterator[tuple[Piece, np.ndarray, pa.Table, list[Tensor]]]:
        for (piece, positions), (rows, new) in zip(parts, ahead(read, parts, 2, 2), strict=True):
            outputs = compute.start(extractor, new) if extractor and len(new) else []
            yield piece, positions, rows, outputs

    def write(shard: tuple[Piece, np.ndarray, pa.Table, list[Tensor]]) -> tuple[int, bool]:
        piece, positions, rows, outputs = shard
        columns = [earlier.cells(name, positions) if earlier else None for name in compute.columns]
        if extractor and outputs:
            pairs = zip(columns, compute.finish(extractor, outputs), strict=True)
            columns = [interleave(positions, *pair) for pair in pairs]
        for name, column in zip(compute.columns, columns, strict=True):
            rows = rows.append_column(name, column)
        has_scales = False
        if point := compute.activations_at:
            has_scales = ActivationCodec.has_scales(rows[ACTIVATIONS_COLUMN], point.shape)
        return write_shard(out / piece.file, rows), has_scales

    checksums, have_scales = zip(*ahead(write, start_each(), _WRITERS, _WRITERS), strict=True)
    return WrittenShards(
        {piece.file: checksum for (piece, _), checksum in zip(parts, checksums, strict=True)},
        any(have_scales),
        extractor.precision if extractor else None,
        time.monotonic() - started,
    )


@dataclass(frozen=True)
class MultiLayerShards(Shards):
    """Multi-layer features: stored layer outputs, summed over the views, each of unit length."""

    views: tuple[Shards, ...]  # of the images as they are, and perhaps mirrored
    widths: tuple[int, ...]

    @classmethod
    def of_views(cls, views: Sequence[Shards], widths: Sequence[int]) -> MultiLayerShards:
        codec = ArrayCodec(LAYERS_COLUMN, (sum(widths),), "float32")
        layers = tuple(Shards(view.folder, codec, view.pieces) for view in views)
        first = views[0]
        return cls(first.folder, VectorCodec(sum(widths)), first.pieces, layers, tuple(widths))

    def read(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        rows, views = zip(*(view.read(piece) for view in self.views), strict=True)
        features = np.sum(views, axis=0)
        for layer in np.split(features, np.cumsum(self.widths[:-1]), axis=1):
            layer /= np.linalg.norm(layer, axis=1, keepdims=True).clip(min=1e-12)
        return rows[0], features
