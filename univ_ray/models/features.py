"""Feature extraction with Ray Data: into a stage, or streamed to the caller."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.data.reading import Part, in_storage_order
from univ_ray.data.reuse import Earlier, interleaved
from univ_ray.data.samples import Samples
from univ_ray.data.shards import FusedShards, Piece, Shards, VectorCodec, vector_codec, write_shard
from univ_ray.models.spec import ReadOut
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
    network: NetworkStage
    bulky = True

    @property
    def computed_in(self) -> str:
        """The precision in which the network ran."""
        return "auto"

    @property
    def codec(self) -> VectorCodec:
        raise NotImplementedError

    @property
    def parts(self) -> Sequence[int]:
        """The widths of the runs of features that a probe may choose among."""
        return [self.codec.width]

    def among(self, factors: Mapping[str, Sequence[float]]) -> Sequence[float]:
        """Pick its parts' factors from those of several stages, which go by their keys."""
        return factors[self.key]

    @property
    def shards(self) -> Shards:
        return Shards(self.folder, self.codec, self.data.shards.pieces)


class Computation:
    """What a worker makes of a shard's contents: here, the features of its images."""

    columns: tuple[str, ...] = ("features",)
    readout: ReadOut | None = None  # that is put on the network

    def __call__(self, extractor: Extractor, contents: np.ndarray) -> list[pa.Array]:
        codec = vector_codec(extractor.model.width, extractor.model.is_sparse)
        return [codec.encode(extractor.of_pixels(contents))]


class Features(FeatureStage):
    """One network's raw features of one data set, shared by every method that uses the network."""

    kind = "features"
    uses_gpu = True

    def __init__(
        self,
        network: NetworkStage,
        data: Ingest,
        precision: str,
        more_needs: Sequence[Stage] = (),
        **options: Any,
    ) -> None:
        label = f"{data.label} by {network.label}"
        cost = network.forward_cost(len(data.samples))
        inputs = {"precision": precision, **options}
        super().__init__(network.store, label, inputs, [network, *more_needs, data], cost)
        self.network = network
        self.data = data
        self.precision = precision

    @property
    def codec(self) -> VectorCodec:
        return vector_codec(self.network.result.width, self.network.result.sparse)

    @property
    def parts(self) -> Sequence[int]:
        return self.network.parts

    @property
    def max_workers(self) -> int:
        return -(-len(self.data.samples) // self.data.codec.rows_per_shard)

    @property
    def computed_in(self) -> str:
        return self.result.precision if self.precision == "auto" else self.precision

    def work(self) -> tuple[Shards, Computation]:
        """Give the shards that it reads, and what it makes of each."""
        return self.data.shards, Computation()

    def run(self, plan: Plan) -> Extracted:
        shards, compute = self.work()
        earlier, positions, precision = self._reusable()
        model = self.network.folder, plan.device, precision
        unlisted = replace(shards, pieces=())
        extract = partial(_extract, model, compute, unlisted, earlier, self.folder)
        ends = np.cumsum([piece.stop for piece in shards.pieces])
        parts = list(zip(shards.pieces, np.split(positions, ends[:-1]), strict=True))
        # The lane's own process is warm, and a pool's actors would import torch anew.
        if plan.workers > 1 and np.sum(positions < 0) > self.data.codec.rows_per_shard:
            precisions = map_in_lanes(parts, extract, plan)
        else:
            precisions = (run_remotely(plan, extract, part) for part in parts)
        for end, used in zip(ends, precisions, strict=True):
            self.fraction = end / shards.rows
            precision = used
            if end < shards.rows:
                plan.check_time()
        return Extracted(precision)

    def _reusable(self) -> tuple[Earlier | None, np.ndarray, str]:
        """Find this network's features of an earlier version of the data, and their precision."""
        contents = self.data.contents()
        for images, positions in [] if contents is None else self.data.earlier(contents):
            folder = self.folder_with([*(need.key for need in self.needs[:-1]), images.folder.name])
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
def _extractor(
    model: Location | Shared, device: str, precision: str, readout: ReadOut | None = None
) -> Extractor:
    from univ_ray.models.extractor import Extractor

    given = model.get() if isinstance(model, Shared) else model
    return Extractor(given, device, precision, readout)


def _extract(
    model: tuple[Location, str, str],
    compute: Computation,
    shards: Shards,
    earlier: Earlier | None,
    out: Location,
    part: tuple[Piece, np.ndarray],
) -> str:
    """Write a shard's features, computing only the new rows'. Return the precision."""
    piece, positions = part
    rows, contents = shards.read(piece)
    columns = [earlier.cells(name, positions) if earlier else None for name in compute.columns]
    precision = model[2]
    if (new := positions < 0).any():
        extractor = _extractor(*model, compute.readout)
        computed = compute(extractor, contents if new.all() else contents[new])
        columns = [interleaved(positions, *pair) for pair in zip(columns, computed, strict=True)]
        precision = extractor.precision
    for name, column in zip(compute.columns, columns, strict=True):
        rows = rows.append_column(name, column)
    write_shard(out / piece.file, rows)
    return precision


def _embed(model: tuple[Shared, str, str], root: Location, rows: pa.Table) -> Part:
    return _extractor(*model).of_files(root, rows)
