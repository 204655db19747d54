"""Feature extraction with Ray Data: into a stage, or streamed to the caller."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from univ_ray.data.images import central
from univ_ray.data.reading import Part, in_storage_order, read_views
from univ_ray.data.samples import Samples, Skipped
from univ_ray.data.shards import FusedShards, Piece, Shards, VectorCodec, vector_codec, write_shard
from univ_ray.runtime.datasets import piece_dataset, pieces_in
from univ_ray.runtime.ingest import Ingest
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import release_gpus, run_remotely
from univ_ray.runtime.stages import NetworkStage, Stage
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.networks.representation import Representation

IMAGES_PER_TASK = 256


class FeatureStage(Stage):
    """Its folder has a file of vectors for each shard of `data`, under the shard's name."""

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
        self.network, self.data, self.precision = network, data, precision

    @property
    def codec(self) -> VectorCodec:
        return vector_codec(self.network.result["width"], self.network.result.get("sparse", False))

    @property
    def max_workers(self) -> int:
        return -(-len(self.data.samples) // self.data.codec.rows_per_shard)

    def run(self, plan: Plan) -> dict[str, Any]:
        shards = self.data.shards
        source = replace(shards, pieces=())
        arguments = (self.network.folder, source, self.folder, self.precision, plan)
        written: Iterable[dict[str, Any]]
        if plan.workers > 1:
            pieces = piece_dataset(shards)
            written = _mapped(pieces, _Extractor, arguments, plan.workers, plan, 1).iter_rows()
        else:  # The lane's own process is warm, and a pool's actor would import torch anew.
            written = (run_remotely(plan, _extract, piece, *arguments) for piece in shards.pieces)
        rows = 0
        for row in written:
            rows += int(row["rows"])
            self.fraction = rows / shards.rows
        return {"rows": rows}


def fused(features: Sequence[FeatureStage], normalize: bool) -> Shards:
    width = sum(stage.codec.width for stage in features)
    return FusedShards.of_members([stage.shards for stage in features], width, normalize)


def stream_features(
    model: Representation, samples: Samples, precision: str, plan: Plan
) -> Iterator[Part]:
    """Each readable image is in exactly one part."""
    import ray

    parts = in_storage_order(samples.table, IMAGES_PER_TASK)
    arguments = (ray.put(model), samples.root, precision, plan)
    count = min(len(parts), plan.lanes * plan.workers)
    embedded = _mapped(
        ray.data.from_arrow(parts), _Embedder, arguments, count, plan, IMAGES_PER_TASK, "pyarrow"
    )
    for batch in embedded.iter_batches(batch_size=None, batch_format="pyarrow"):
        for part in batch.to_pylist():
            features = np.frombuffer(part["features"], np.float32).reshape(-1, model.width)
            skipped = [Skipped(*pair) for pair in json.loads(part["skipped"])]
            yield part["ids"], features, skipped


def _mapped(
    dataset: Any,
    worker: type,
    arguments: tuple,
    count: int,
    plan: Plan,
    rows: int,
    batches: str = "numpy",
) -> Any:
    """Pass each batch of `rows` through one of `count` instances of `worker`."""
    import ray

    options: dict[str, Any]
    if plan.gpu:
        # Only an actor keeps its GPU between batches.
        release_gpus()
        pool = ray.data.ActorPoolStrategy(size=count)
        options = {"fn": worker, "fn_constructor_args": arguments, "compute": pool}
    else:
        # Tasks reuse Ray's workers; an actor would import torch anew for each stage.
        pool = ray.data.TaskPoolStrategy(size=count)
        options = {"fn": _in_a_task, "fn_args": (worker, *arguments), "compute": pool}
    return dataset.map_batches(**options, **plan.booking, batch_size=rows, batch_format=batches)


def _in_a_task(block: Any, *recipe: Any) -> Iterator[Any]:
    yield from _instance(*recipe)(block)


@functools.lru_cache(maxsize=2)
def _instance(worker: type, *arguments: Any) -> Any:
    return worker(*arguments)


def _ready(model: Representation, plan: Plan) -> Representation:
    import torch

    torch.set_num_threads(plan.threads)
    return model.for_inference(torch.device(plan.device))


class _Extractor:
    """Writes a file of features for each shard, under the shard's name."""

    def __init__(
        self, network: Location, shards: Shards, out: Location, precision: str, plan: Plan
    ) -> None:
        from univ_ray.networks.network import Network
        from univ_ray.networks.representation import Representation

        self.model = _ready(Representation([Network.load(network)], normalize=False), plan)
        self.codec = vector_codec(self.model.width, self.model.is_sparse)
        self.shards, self.out, self.precision = shards, out, precision

    def __call__(self, block: dict[str, np.ndarray]) -> Iterator[dict[str, list[int]]]:
        yield {"rows": [self.extract(piece) for piece in pieces_in(block)]}

    def extract(self, piece: Piece) -> int:
        rows, images = self.shards.read(piece)
        features = self.model.embed([central(images, self.model.views[0].size)], self.precision)
        rows = rows.append_column("features", self.codec.encode(features))
        write_shard(self.out / piece.file, rows)
        return len(rows)


def _extract(piece: Piece, *arguments: Any) -> dict[str, int]:
    return {"rows": _instance(_Extractor, *arguments).extract(piece)}


class _Embedder:
    def __init__(self, model: Any, root: Location, precision: str, plan: Plan) -> None:
        import ray

        self.model, self.root, self.precision = _ready(ray.get(model), plan), root, precision

    def __call__(self, rows: pa.Table) -> Iterator[pa.Table]:
        """One row for the whole part, so that a part with nothing readable has a row too."""
        kept, images, skipped = read_views(self.root, rows, self.model.views)
        yield pa.table(
            {
                "ids": pa.array([kept["id"].to_pylist()], pa.list_(pa.string())),
                "features": [self.model.embed(images, self.precision).tobytes() if images else b""],
                "skipped": [json.dumps(skipped)],
            }
        )
