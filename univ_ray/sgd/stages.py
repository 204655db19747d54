"""A linear classifier by SGD on shards of features, which need not fit in memory."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy

from univ_ray.data.loader import Loader
from univ_ray.data.resplit import Resplit
from univ_ray.data.samples import truth_of
from univ_ray.data.shards import Piece, Shards, VectorCodec, write_shard
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.vectors import Vectors
from univ_ray.keys import key_values
from univ_ray.runtime.datasets import map_items
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History
from univ_ray.storage import Location

_CENTROIDS_FILE = "centroids.safetensors"
_SHUFFLE_BYTES = 2**26
_QUANTIZER_ROWS, _QUANTIZER_BYTES = 2**14, 2**28
# Multiply-adds in an epoch below which a trainer takes longer to start than to train.
_BRIEF_MULTIPLY_ADDS = 10**11


@dataclass(frozen=True)
class Codes:
    bytes: int  # for each row


class Compress(Stage[Codes]):
    """Stores the training rows as product-quantiser codes: a byte for every `run` dimensions."""

    kind = "codes"
    bulky = True

    def __init__(self, vectors: Vectors, run: int) -> None:
        data = vectors.data
        inputs = {"normalize": vectors.normalize, "run": run}
        super().__init__(data.store, data.label, inputs, vectors.needs, len(data.samples))
        self.vectors = vectors
        self.run_length = run

    def run(self, plan: Plan) -> Codes:
        shards = self.vectors.shards.of("train")
        centroids = run_remotely(plan, _learn_centroids, shards, self.run_length)
        content = safetensors.numpy.save({"centroids": centroids})
        (self.folder / _CENTROIDS_FILE).write_bytes(content)
        write = partial(_write_codes, replace(shards, pieces=()), self.folder)
        self.checksums = dict(map_items(shards.pieces, write))
        return Codes(len(centroids))

    @property
    def shards(self) -> Shards:
        codec = VectorCodec(self.result.bytes, item_bytes=1)
        return Shards(self.folder, codec, self.vectors.shards.of("train").pieces)


@dataclass(frozen=True, kw_only=True)
class SGDResult(History):
    """How a classifier's training went."""

    details: dict[str, float]  # the chosen step size and epochs


class TrainSGD(TrainingStage[SGDResult]):
    """Trains a classifier on streamed features, or on their codes."""

    kind = "descent"

    def __init__(
        self,
        method: str,
        vectors: Vectors,
        settings: ProbeSettings,
        seed: int,
        pq: int | None,
        resources: ResourceSettings,
    ) -> None:
        self.vectors = vectors
        self.settings = settings = settings.for_target(vectors.data.samples)
        self.seed = seed
        self.resources = resources
        self.codes = Compress(vectors, pq) if pq else None
        self.epochs = settings.epochs
        data = vectors.data
        needs = [*vectors.needs, *filter(None, [self.codes])]
        inputs = {**vectors.inputs, "seed": seed, **key_values(settings, settings.in_effect())}
        inputs["workers"] = resources.workers  # Averaging their weights is another algorithm.
        super().__init__(data.store, f"{method} on {data.label}", inputs, needs, len(data.samples))

    @property
    def max_workers(self) -> int:
        """The number of workers that the key says, whatever the machine has."""
        return self.resources.workers or 1

    def parameters(self) -> dict[str, Any]:
        return self.settings.in_effect() | {"pq": self.codes and self.codes.run_length}

    def run(self, plan: Plan) -> SGDResult:
        from univ_ray.linear.descent import default_batch_size
        from univ_ray.sgd.worker import train_classifier

        samples = self.vectors.data.samples
        training = exact = self.vectors.for_scoring()
        if self.codes:
            training = self.codes.shards
            if isinstance(exact, Resplit):
                training = replace(exact, codec=training.codec, stored=training)
        training = training.of("train")
        sizes = [shards.rows * shards.row_bytes for shards in (training, exact.of("val"))]
        room = self.resources.hold_gb * 2**30
        in_memory = sizes[0] <= room
        cost = training.rows * exact.row_bytes // 4 * len(samples.classes)
        is_brief = in_memory and plan.workers == 1 and cost < _BRIEF_MULTIPLY_ADDS

        encode_labels = partial(truth_of, classes=len(samples.classes), task=samples.task)
        per_worker = min(default_batch_size(training.rows), training.rows // plan.workers)
        batch_size = max(1, per_worker) * plan.workers
        loader = Loader(training, encode_labels, batch_size, in_memory, self.seed, _SHUFFLE_BYTES)
        scoring = replace(loader, shards=exact, held=sum(sizes) <= room, _held={})
        centroids = read_centroids(self.codes.folder) if self.codes else None
        data = list(samples.classes), samples.task, loader, scoring, centroids
        work = partial(train_classifier, self.settings, *data)
        fit = self.fit_briefly if is_brief else self.fit
        return fit(plan, work)


def read_centroids(folder: Location) -> np.ndarray:
    return safetensors.numpy.load((folder / _CENTROIDS_FILE).read_bytes())["centroids"]


def _learn_centroids(shards: Shards, run: int) -> np.ndarray:
    from univ_ray.linear.quantizer import ProductQuantizer

    rows = max(1024, min(_QUANTIZER_ROWS, _QUANTIZER_BYTES // shards.row_bytes))
    _, sample = shards.share(0, rows, np.random.default_rng(0)).read_all()
    return ProductQuantizer.fit(sample, run).centroids


def _write_codes(shards: Shards, out: Location, piece: Piece) -> tuple[str, int]:
    from univ_ray.linear.quantizer import ProductQuantizer

    rows, features = shards.read(piece)
    codes = ProductQuantizer(read_centroids(out), features.shape[1]).encode(features)
    rows = rows.append_column("features", VectorCodec.encode(codes))
    return piece.file, write_shard(out / piece.file, rows)
