"""Feature extraction with Ray Data: into a stage, or streamed to the caller."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.data.reading import Part, in_storage_order
from univ_ray.data.reuse import Earlier, interleaved
from univ_ray.data.samples import Samples
from univ_ray.data.shards import FusedShards, Piece, Shards, VectorCodec, vector_codec, write_shard
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.checksums import MARKER
from univ_ray.runtime.datasets import Shared, map_in_lanes
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage, damage_in
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.models.extractor import Extractor
    from univ_ray.models.representation import Representation

IMAGES_PER_TASK = 256


@dataclass(frozen=True)
class Extracted:
    precision: str = "auto"  # what `auto` came to; version 0.1.0 did not record it


class FeatureStage(Stage):
    """A stage whose folder has a file of vectors for each shard of `data`, by the same name."""

    data: Ingest
    bulky = True

    @property
    def computed_in(self) -> str:
        """The precision in which the network ran."""
        return "auto"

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

    @property
    def computed_in(self) -> str:
        return self.result.precision if self.precision == "auto" else self.precision

    def run(self, plan: Plan) -> Extracted:
        shards = self.data.shards
        earlier, positions, precision = self._reusable()
        model = self.network.folder, plan.device, precision
        extract = partial(_extract, model, replace(shards, pieces=()), earlier, self.folder)
        ends = np.cumsum([piece.stop for piece in shards.pieces])
        parts = list(zip(shards.pieces, np.split(positions, ends[:-1]), strict=True))
        # The lane's own process is warm, and a pool's actors would import torch anew.
        if plan.workers > 1 and np.sum(positions < 0) > shards.codec.rows_per_shard:
            precisions = map_in_lanes(parts, extract, plan)
        else:
            precisions = (run_remotely(plan, extract, part) for part in parts)
        for end, used in zip(ends, precisions, strict=True):
            self.fraction = end / shards.rows
            precision = used
        return Extracted(precision)

    def _reusable(self) -> tuple[Earlier | None, np.ndarray, str]:
        """Find this network's features of an earlier version of the data, and their precision."""
        contents = self.data.contents()
        for images, positions in [] if contents is None else self.data.earlier(contents):
            folder = self.folder_with([self.network.key, images.folder.name])
            if not damage_in(folder):
                precision = self._parsed((folder / MARKER).read_json()["result"]).precision
                return replace(images, folder=folder), positions, precision
        return None, np.full(self.data.rows(), -1), self.precision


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


def _extract(
    model: tuple[Location, str, str],
    shards: Shards,
    earlier: Earlier | None,
    out: Location,
    part: tuple[Piece, np.ndarray],
) -> str:
    """Write a shard's features, computing only the new rows'. Return the precision."""
    piece, positions = part
    rows, images = shards.read(piece)
    features = earlier.cells("features", positions) if earlier else None
    precision = model[2]
    if (new := positions < 0).any():
        extractor = _extractor(*model)
        codec = vector_codec(extractor.model.width, extractor.model.is_sparse)
        computed = codec.encode(extractor.of_pixels(images if new.all() else images[new]))
        features = interleaved(positions, features, computed)
        precision = extractor.precision
    write_shard(out / piece.file, rows.append_column("features", features))
    return precision


def _embed(model: tuple[Shared, str, str], root: Location, rows: pa.Table) -> Part:
    return _extractor(*model).of_files(root, rows)
