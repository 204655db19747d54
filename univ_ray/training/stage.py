"""Training one network on its source problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from univ_ray.data.ingest import DataStage
from univ_ray.data.loader import Loader
from univ_ray.data.samples import single_labels
from univ_ray.keys import keyed
from univ_ray.models.spec import NetworkSize
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History, Worker
from univ_ray.storage import Location
from univ_ray.training import IMAGES_PER_WORKER
from univ_ray.training.problems import ProblemStage
from univ_ray.training.settings import TrainingSpec

SHUFFLE_BYTES = 2**29
_VALIDATION_BATCH = 128
_FEWEST_IMAGES = 4  # of a batch for a worker: `turned` needs one for each quarter turn


@dataclass(frozen=True, kw_only=True)
class Trained(NetworkSize, History):
    """A network's size, and how its training went."""


class Train(TrainingStage[Trained], NetworkStage):
    """Trains a network on its source problems: anew, or from the network `start`."""

    kind = "train"
    outlived_by = ("train", "problem")

    def __init__(
        self,
        label: str,
        source: DataStage,
        problems: Sequence[ProblemStage],
        recipe: TrainingSpec,
        start: NetworkStage | None = None,
        teachers: Sequence[NetworkStage] = (),
        resources: ResourceSettings | None = None,
    ) -> None:
        inputs = keyed(recipe) | {
            "spec": recipe.spec.model_dump(mode="json", exclude_defaults=True),
            "teachers": len(teachers),
        }
        needs = [source, *problems, *([start] if start else []), *teachers]
        self.view = recipe.spec.view
        self.epochs = recipe.settings.epochs
        self.resources = resources or ResourceSettings()
        passes = 3 + sum(teacher.passes for teacher in teachers)
        cost = passes * self.forward_cost(source.size * self.epochs)
        super().__init__(source.store, label, inputs, needs, cost)
        self.source = source
        self.problems = problems
        self.recipe = recipe
        self.start = start
        self.teachers = teachers

    @property
    def classes(self) -> list[int]:
        return [len(stage.result.groups) for stage in self.problems]

    def parameters(self) -> dict[str, Any]:
        return {
            **self.recipe.settings.model_dump(),
            "problem": "+".join(problem.label for problem in self.problems),
            "classes": self.classes[0],
            "kept_rate": self.recipe.kept_rate,
            "network_seed": self.recipe.seed,
        }

    def run(self, plan: Plan) -> Trained:
        if plan.workers < (self.resources.workers or 1):
            self.notes.append(
                f"a batch of {self.batch_size} images has room for only {plan.workers} worker(s). "
                "Raise train.batch_size to use more."
            )
        shards = self.source.shards.undecoded()
        held = shards.rows * shards.row_bytes <= self.resources.hold_gb * 2**30
        label = partial(_labels, [problem.labelling() for problem in self.problems])
        loader = Loader(shards, label, self.batch_size, held, self.recipe.seed, SHUFFLE_BYTES)
        start = self.start.folder if self.start else None
        teachers = [teacher.folder for teacher in self.teachers]
        work = partial(_train, self.recipe, self.classes, start, teachers, loader, self.resources)
        return self.fit(plan, work)

    @property
    def batch_size(self) -> int:
        """The batch of all workers together. A small source gets less, and so enough steps.

        It does not depend on the workers, whose number may differ when a run resumes. Until the
        source is ingested, it is an estimate.
        """
        rows = self.source.rows("train") if self.source.done else int(self.source.size)
        return min(rows, self.recipe.settings.batch_size or min(256, max(16, rows // 32)))

    @property
    def max_workers(self) -> int:
        return workers_for(self.batch_size, self.resources)

    @property
    def memory_remedy(self) -> str:
        return (
            f"Lower train.batch_size from {self.batch_size}, or raise resources.workers to share "
            "each batch among more GPUs."
        )


def workers_for(batch_size: int, resources: ResourceSettings) -> int:
    """Count the workers among which a batch may be shared."""
    return max(1, batch_size // (_FEWEST_IMAGES if resources.workers else IMAGES_PER_WORKER))


def _labels(labellings: list[tuple[np.ndarray, bool]], rows: pa.Table) -> np.ndarray:
    """Look up each row's label in each problem."""
    by_class, by_row = single_labels(rows), rows["row"].to_numpy()
    return np.stack([table[by_row if own else by_class] for table, own in labellings], axis=1)


def _train(
    recipe: TrainingSpec,
    classes: list[int],
    start: Location | None,
    teachers: list[Location],
    loader: Loader,
    resources: ResourceSettings,
    worker: Worker,
) -> NetworkSize | None:
    import torch

    from univ_ray.models.devices import on_device
    from univ_ray.models.network import Network
    from univ_ray.training.losses import LOSSES, Distillation, Task
    from univ_ray.training.trainer import ImageTrainer

    torch.manual_seed(recipe.seed)
    network = Network.load(start) if start else Network(recipe.spec)
    network.spec = network.spec.model_copy(update={"view": recipe.spec.view})
    if recipe.grow:
        network.grow(network.usual_growth(recipe.grow))
    else:
        network.renew_neck(recipe.width)

    settings = recipe.settings
    task: Task = LOSSES[recipe.loss](classes, settings.label_smoothing, recipe.variation)
    if teachers:
        loaded = [on_device(Network.load(folder), worker.device) for folder in teachers]
        task = Distillation(classes, settings.label_smoothing, loaded)
    steps = loader.steps_per_epoch * settings.epochs
    trainer = ImageTrainer(
        network, task, settings, steps, worker.device, recipe.kept_rate, resources.compile
    )

    def validate() -> dict[str, float]:
        # It follows the training batch, so that one setting cures a lack of memory.
        size = min(_VALIDATION_BATCH, 4 * loader.batch_size // worker.size)
        return {"val_top1": trainer.top1(loader.every_row("val", size, worker.rank, worker.size))}

    trainer.fit(loader, worker, validate, resources.checkpoint_minutes)
    if worker.rank:
        return None
    network.save(worker.folder)
    return network.size()
