"""A worker's side of feature extraction: computing shards of features, and reading them back."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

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
    from univ_ray.models.extractor import Extractor

LAYERS_COLUMN = "layers"
ACTIVATIONS_COLUMN = "maps"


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

    def __call__(self, extractor: Extractor, inputs: np.ndarray) -> list[pa.Array]:
        if self.start_at:
            features, others = extractor.of_activations(inputs, self.start_at), []
        elif self.layers:
            features, *others = extractor.with_layers(inputs, self.activations_at, self.mirror)
        else:
            features, others = extractor.of_pixels(inputs), []
        codec = vector_codec(features.shape[1], extractor.model.is_sparse)
        return [codec.encode(features), *map(ArrayCodec.encode, others)]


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
) -> tuple[str | None, float]:
    """Write the features of some shards. Return the precision used, if any, and the seconds.

    `parts` pairs each shard with its rows' positions in `earlier`, from where they are copied.
    Only the rows at position -1 are computed. The seconds leave out loading the network.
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

    def compute_tables() -> Iterator[tuple[Location, pa.Table]]:
        for (piece, positions), (rows, new) in zip(parts, ahead(read, parts, 2, 2), strict=True):
            names = compute.columns
            columns = [earlier.cells(name, positions) if earlier else None for name in names]
            if extractor and len(new):
                pairs = zip(columns, compute(extractor, new), strict=True)
                columns = [interleave(positions, *pair) for pair in pairs]
            for name, column in zip(names, columns, strict=True):
                rows = rows.append_column(name, column)
            yield out / piece.file, rows

    list(ahead(lambda shard: write_shard(*shard), compute_tables(), 1, 2))
    return extractor.precision if extractor else None, time.monotonic() - started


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
