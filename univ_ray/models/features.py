"""Feature extraction with Ray Data: into a stage, or streamed to the caller."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.data.reading import Part, in_storage_order
from univ_ray.data.samples import Samples
from univ_ray.data.shards import FusedShards, Piece, Shards, VectorCodec, vector_codec, write_shard
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.datasets import Shared, map_in_lanes
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.models.extractor import Extractor
    from univ_ray.models.representation import Representation

IMAGES_PER_TASK = 256


class FeatureStage(Stage):
    """A stage whose folder has a file of vectors for each shard of `data`, by the same name."""

    data: Ingest

    @property
    def codec(self) -> VectorCodec:
        raise NotImplementedError

    @property
    def shards(self) -> Shards:
        return Shards(self.folder, self.codec, self.data.shards.pieces)


class Features(FeatureStage):
    """One network's raw features of one data set, shared by every method that uses the network."""

    kind = "features"
    uses_gpu = True

    def __init__(self, network: NetworkStage, data: Ingest, precision: str) -> None:
        label = f"{data.label} by {network.label}"
        cost = network.forward_cost(len(data.samples))
        super().__init__(network.store, label, {"precision": precision}, [network, data], cost)
        self.network = network
        self.data = data
        self.precision = precision

    @property
    def codec(self) -> VectorCodec:
        return vector_codec(self.network.result.width, self.network.result.sparse)

    @property
    def max_workers(self) -> int:
        return -(-len(self.data.samples) // self.data.codec.rows_per_shard)

    def run(self, plan: Plan) -> None:
        shards = self.data.shards
        model = self.network.folder, plan.device, self.precision
        extract = partial(_extract, model, replace(shards, pieces=()), self.folder)
        if plan.workers > 1:
            counts = map_in_lanes(shards.pieces, extract, plan)
        else:  # The lane's own process is warm, and a pool's actor would import torch anew.
            counts = (run_remotely(plan, extract, piece) for piece in shards.pieces)
        for count in counts:
            self.fraction += count / shards.rows


def fused(features: Sequence[FeatureStage], normalize: bool) -> Shards:
    width = sum(stage.codec.width for stage in features)
    return FusedShards.of_members([stage.shards for stage in features], width, normalize)


def stream_features(
    model: Representation, samples: Samples, precision: str, plan: Plan
) -> Iterator[Part]:
    """Yield the images' ids and features, a batch at a time.

    Each readable image is in exactly one part.
    """
    embed = partial(_embed, (Shared.of(model), plan.device, precision), samples.root)
    return map_in_lanes(in_storage_order(samples.table, IMAGES_PER_TASK), embed, plan)


@lru_cache(maxsize=2)  # A process serves many shards.
def _extractor(model: Location | Shared, device: str, precision: str) -> Extractor:
    from univ_ray.models.extractor import Extractor

    return Extractor(model.get() if isinstance(model, Shared) else model, device, precision)


def _extract(model: tuple[Location, str, str], shards: Shards, out: Location, piece: Piece) -> int:
    extractor = _extractor(*model)
    rows, images = shards.read(piece)
    codec = vector_codec(extractor.model.width, extractor.model.is_sparse)
    features = codec.encode(extractor.of_pixels(images))
    write_shard(out / piece.file, rows.append_column("features", features))
    return len(rows)


def _embed(model: tuple[Shared, str, str], root: Location, rows: pa.Table) -> Part:
    return _extractor(*model).of_files(root, rows)
