"""Feature extraction with Ray Data: into a stage, or streamed to the caller."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.data.reading import Part, in_storage_order
from univ_ray.data.reuse import Earlier, interleaved
from univ_ray.data.samples import Samples
from univ_ray.data.shards import (
    FusedShards,
    Piece,
    Shards,
    VectorCodec,
    from_jpegs,
    vector_codec,
    write_shard,
)
from univ_ray.models import int8
from univ_ray.models.graphs import INT8_FILE, Graph, quantize
from univ_ray.models.spec import ReadOut
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.checksums import MARKER
from univ_ray.runtime.datasets import Shared, map_in_lanes
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage, damage_in
from univ_ray.storage import Location
from univ_ray.threads import ahead

if TYPE_CHECKING:
    from univ_ray.models.extractor import Extractor
    from univ_ray.models.representation import Representation

IMAGES_PER_TASK = 256
_SHARDS_PER_RUN = 32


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
        self.graph = Graph(network) if precision == "int8" and type(self) is Features else None
        more_needs = [self.graph] if self.graph else more_needs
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
        return self.result.precision if self.precision in ("auto", "int8") else self.precision

    def work(self) -> tuple[Shards, Computation]:
        """Give the shards that it reads, and what it makes of each."""
        return self.data.shards, Computation()

    def run(self, plan: Plan) -> Extracted:
        shards, compute = self.work()
        earlier, positions, precision = self._reusable()
        if precision == "int8":
            precision = self._in_int8(plan, earlier)
        graph = self.folder / INT8_FILE if precision == "int8" else None
        model = Setup(self.network.folder, self.network.digest, plan.device, precision, graph)
        unlisted = replace(shards.undecoded(), pieces=())
        extract = partial(
            extract_shards, model, compute, unlisted, earlier, self.folder, plan.threads
        )
        ends = np.cumsum([piece.stop for piece in shards.pieces])
        parts = list(zip(shards.pieces, np.split(positions, ends[:-1]), strict=True))
        # Within a run, reading and writing overlap with the network. A CPU gains nothing by that.
        step = min(_SHARDS_PER_RUN, -(-len(parts) // plan.workers)) if plan.gpu else 1
        runs = [parts[start : start + step] for start in range(0, len(parts), step)]
        # The lane's own process is warm, and a pool's actors would import torch anew.
        if plan.workers > 1 and np.sum(positions < 0) > self.data.codec.rows_per_shard:
            precisions = map_in_lanes(runs, extract, plan)
        else:
            precisions = (run_remotely(plan, extract, run) for run in runs)
        for number, used in enumerate(precisions, start=1):
            self.fraction = ends[: number * step][-1] / shards.rows
            precision = used or precision
            if number < len(runs):
                plan.check_time()
        return Extracted(precision)

    def warm_up(self, plan: Plan) -> None:
        """Have the lane's worker load its libraries and the network, ahead of `run`."""
        model = Setup(self.network.folder, self.network.digest, plan.device, self.precision, None)
        run_remotely(plan, _load, model, self.work()[1].readout)

    def _in_int8(self, plan: Plan, earlier: Earlier | None) -> str:
        """Put the network's int8 graph into the folder, if that passes. Return the precision."""
        file = self.folder / INT8_FILE
        if earlier:
            (earlier.folder / INT8_FILE).share_with(file)
            return "int8"
        if plan.gpu or not self.graph:
            self.notes.append("int8 serves only a network's plain features on a CPU, so not these")
            return "auto"
        shards = self.data.shards.of("val").span(0, int8.IMAGES)
        more = self.data.shards.of("train").span(0, int8.IMAGES - shards.rows).pieces
        sample = replace(shards, pieces=(*more, *shards.pieces))
        given = self.graph.file, sample, self.network.view.size
        self.notes.append(run_remotely(plan, quantize, *given, plan.threads, file))
        return "int8" if file.exists() else "auto"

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
    model: Representation, samples: Samples, precision: str, plan: Plan, graph: bytes | None = None
) -> Iterator[Part]:
    """Yield the images' ids and features, a batch at a time. `graph` is the model in int8.

    Each readable image is in exactly one part.
    """
    shared = Shared.of(graph, plan) if graph else None
    setup = Setup(Shared.of(model, plan), "", plan.device, precision, shared)
    embed = partial(_embed, setup, samples.root, plan.threads)
    return map_in_lanes(in_storage_order(samples.table, IMAGES_PER_TASK), embed, plan)


class Setup(NamedTuple):
    """What a process makes an `Extractor` from."""

    model: Location | Shared
    digest: str  # A process may outlive what a folder held.
    device: str
    precision: str
    graph: Location | Shared | None


@lru_cache(maxsize=2)  # A process serves many shards.
def _extractor(setup: Setup, readout: ReadOut | None = None) -> Extractor:
    from univ_ray.models.extractor import Extractor

    model, _, device, precision, graph = setup
    given = model.get() if isinstance(model, Shared) else model
    content = graph.read_bytes() if isinstance(graph, Location) else graph.get() if graph else None
    return Extractor(given, device, precision, readout, content)


def _load(setup: Setup, readout: ReadOut | None) -> None:
    _extractor(setup, readout)


def extract_shards(
    setup: Setup,
    compute: Computation,
    shards: Shards,
    earlier: Earlier | None,
    out: Location,
    threads: int,
    parts: Sequence[tuple[Piece, np.ndarray]],
) -> str | None:
    """Write shards' features, computing only the new rows'. Return the precision, if any were."""
    precision = None

    def read(part: tuple[Piece, np.ndarray]) -> tuple[pa.Table, np.ndarray]:
        piece, positions = part
        rows, contents = shards.read(piece)
        contents = contents if (positions < 0).all() else contents[positions < 0]
        is_encoded = contents.dtype == object and len(contents)
        return rows, from_jpegs(contents, threads) if is_encoded else contents

    def computed() -> Iterator[tuple[Piece, pa.Table]]:
        nonlocal precision
        for (piece, positions), (rows, new) in zip(parts, ahead(read, parts, 2, 2), strict=True):
            names = compute.columns
            columns = [earlier.cells(name, positions) if earlier else None for name in names]
            if len(new):
                extractor = _extractor(setup, compute.readout)
                pairs = zip(columns, compute(extractor, new), strict=True)
                columns = [interleaved(positions, *pair) for pair in pairs]
                precision = extractor.precision
            for name, column in zip(names, columns, strict=True):
                rows = rows.append_column(name, column)
            yield piece, rows

    list(ahead(lambda made: write_shard(out / made[0].file, made[1]), computed(), 1, 2))
    return precision


def _embed(setup: Setup, root: Location, threads: int, rows: pa.Table) -> Part:
    return _extractor(setup).of_files(root, rows, threads)
