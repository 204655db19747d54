"""Tuning a copy of a pretrained network's top on source problems, from its trunk's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from univ_ray.data.loader import Loader, read_batches
from univ_ray.data.resplit import without_test
from univ_ray.data.samples import Task, single_labels, truth_of
from univ_ray.data.shards import JoinedShards, Shards
from univ_ray.models.passes import WholePass
from univ_ray.models.spec import Cut, NetworkSize
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import Worker
from univ_ray.storage import Location
from univ_ray.training.problems import Labelling, ProblemStage
from univ_ray.training.settings import TopSettings
from univ_ray.training.stage import SHUFFLE_BYTES, Trained, workers_for


@dataclass(frozen=True)
class TopSource:
    """The training images of one data set, under their own labels or a problem's."""

    trunk: WholePass
    problem: ProblemStage | None = None
    images: int | None = None  # only so many of them
    # Whether it is a target that is scored on validation data, and so validated on some of these.
    spares_some: bool = False

    @property
    def size(self) -> int:
        return self.images or int(np.sum(self.trunk.data.samples.splits() == "train"))

    def rows_of(self, shards: Shards) -> Shards:
        data = self.trunk.data
        if self.spares_some:
            shards = without_test(shards, len(data.samples.classes), data.samples.task, data.groups)
        return shards.of("train").span(0, self.images or shards.rows)


class TuneTop(TrainingStage[Trained], NetworkStage):
    """Trains the top of the sources' network, with a head for each source."""

    kind = "top"

    def __init__(
        self,
        label: str,
        sources: Sequence[TopSource],
        settings: TopSettings,
        seed: int,
        resources: ResourceSettings,
    ) -> None:
        self.start = sources[0].trunk.network
        self.view = self.start.view
        self.images = sum(source.size for source in sources)
        self.epochs = settings.epochs_for(self.images)
        self.settings = settings.model_copy(update={"epochs": self.epochs})
        inputs = {
            **self.settings.model_dump(exclude={"share", "mix"}),
            "sources": [[bool(s.problem), s.images, s.spares_some] for s in sources],
            "seed": seed,
        }
        needs = [stage for s in sources for stage in (s.trunk, s.problem) if stage]
        cost = 3 * settings.share * self.forward_cost(self.images * self.epochs)
        super().__init__(self.start.store, label, inputs, needs, cost)
        self.sources = sources
        self.seed = seed
        self.resources = resources

    def parameters(self) -> dict[str, Any]:
        own = self.settings.model_dump(exclude={"mix"})
        return own | {"batch_size": self.batch_size, "images": self.images, "seed": self.seed}

    @property
    def batch_size(self) -> int:
        return self.settings.batch_for(self.images)

    @property
    def steps(self) -> int:
        return self.epochs * (self.images // self.batch_size)

    @property
    def max_workers(self) -> int:
        return workers_for(self.batch_size, self.resources)

    @property
    def memory_remedy(self) -> str:
        return f"Lower top.batch_size from {self.batch_size}, or top.share."

    def run(self, plan: Plan) -> Trained:
        maps = JoinedShards.of_members([s.rows_of(s.trunk.maps) for s in self.sources])
        features = JoinedShards.of_members([s.rows_of(s.trunk.shards) for s in self.sources])
        labels = _Labels.of(self.sources)
        held = maps.rows * maps.row_bytes <= self.resources.hold_gb * 2**30
        batch = max(plan.workers, min(self.batch_size, maps.rows))
        loader = Loader(maps, labels, batch, held, self.seed, SHUFFLE_BYTES)
        trunk = self.sources[0].trunk
        network = self.start.folder, trunk.cut, trunk.precision
        work = partial(_tune, *network, self.settings, features, labels, loader, self.resources)
        return self.fit(plan, work)


@dataclass(frozen=True)
class _Labels:
    """Turns rows of joined sources into a matrix of 1, 0, and -1 for "does not count"."""

    problems: Sequence[Labelling]
    tasks: Sequence[Task]
    tables: Sequence[tuple[np.ndarray, bool] | None]  # see `ProblemStage.labelling`

    @classmethod
    def of(cls, sources: Sequence[TopSource]) -> "_Labels":
        sets = [source.trunk.data.samples for source in sources]
        problems = [
            Labelling(len(source.problem.result.groups))
            if source.problem
            else Labelling(len(samples.classes), samples.task != "single-label")
            for source, samples in zip(sources, sets, strict=True)
        ]
        tables = [source.problem.labelling() if source.problem else None for source in sources]
        return cls(problems, [samples.task for samples in sets], tables)

    def __call__(self, rows: pa.Table) -> np.ndarray:
        member = rows["member"][0].as_py()
        blocks = [np.full((len(rows), problem.classes), -1, np.int8) for problem in self.problems]
        truth = truth_of(rows, self.problems[member].classes, self.tasks[member])
        if relabelling := self.tables[member]:
            table, by_row = relabelling
            truth = table[rows["row"].to_numpy() if by_row else single_labels(rows)]
        classes = np.arange(self.problems[member].classes)
        blocks[member][:] = truth if truth.ndim == 2 else truth[:, None] == classes
        return np.concatenate(blocks, axis=1)


def _class_means(features: Shards, labels: _Labels) -> tuple[np.ndarray, np.ndarray]:
    """Average the features of each class, and of all rows."""
    sums: Any = 0
    counts: Any = 0
    for rows, truth in read_batches(features, labels):
        members = np.pad(truth == 1, [(0, 0), (0, 1)], constant_values=True).astype(np.float32)
        sums = sums + members.T @ rows
        counts = counts + members.sum(0)
    means = sums / counts.clip(min=1)[:, None]
    return means[:-1], means[-1]


def _tune(
    start: Location,
    cut: Cut,
    precision: str,
    settings: TopSettings,
    features: Shards,
    labels: _Labels,
    loader: Loader,
    resources: ResourceSettings,
    worker: Worker,
) -> NetworkSize | None:
    import torch

    from univ_ray.models.network import Network
    from univ_ray.models.trunk import Top
    from univ_ray.training.top_trainer import CosineHead, TopTrainer

    network = Network.load(start)
    head = CosineHead(*map(torch.from_numpy, _class_means(features, labels)))
    steps = loader.steps_per_epoch * settings.epochs_for(loader.shards.rows)
    top = Top(network, cut)
    trainer = TopTrainer(top, head, labels.problems, settings, steps, worker.device, precision)
    trainer.fit(loader, worker, dict, resources.checkpoint_minutes)
    if worker.rank:
        return None
    network.save(worker.folder)
    return network.size()
