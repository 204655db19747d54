"""Training one network on its source problems."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import single_labels
from univ_ray.keys import keyed
from univ_ray.networks.spec import NetworkSpec
from univ_ray.runtime.feed import Feed
from univ_ray.runtime.ingest import DataStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.problems import ProblemStage
from univ_ray.runtime.stages import NetworkStage
from univ_ray.runtime.trainer import TrainingStage
from univ_ray.settings import IMAGES_PER_WORKER, ResourceSettings, TrainSettings
from univ_ray.storage import Location

_SHUFFLE_BYTES = 2**29
_FEWEST_IMAGES = 4  # of a batch for a worker: `turned` needs one for each quarter turn


@dataclass(frozen=True)
class Recipe:
    """How a network is trained. With a network to start from, its backbone is kept."""

    spec: NetworkSpec
    settings: TrainSettings
    seed: int
    width: int  # of the neck
    kept_rate: float = 1.0
    loss: Literal["softmax", "sigmoid"] = "softmax"
    variation: str | None = None  # of the images: a key of `networks.spec.VARIATIONS`
    grow: int = 0  # how many of the last layers are widened; the neck is then kept too
    always_keyed = "kept_rate loss variation grow"


@dataclass(frozen=True)
class Assignment:
    """All that a worker is told."""

    recipe: Recipe
    start: Location | None
    teachers: list[Location]
    classes: list[int]
    labellings: list[tuple[np.ndarray, bool]]
    feed: Feed
    resources: ResourceSettings


class Train(TrainingStage, NetworkStage):
    kind = "train"

    def __init__(
        self,
        label: str,
        source: DataStage,
        problems: Sequence[ProblemStage],
        recipe: Recipe,
        start: NetworkStage | None = None,
        teachers: Sequence[NetworkStage] = (),
        resources: ResourceSettings | None = None,
    ) -> None:
        inputs = keyed(recipe) | {
            "spec": recipe.spec.model_dump(mode="json", exclude_defaults=True),
            "teachers": len(teachers),
        }
        needs = [source, *problems, *([start] if start else []), *teachers]
        self.view, self.epochs = recipe.spec.view, recipe.settings.epochs
        self.resources = resources or ResourceSettings()
        passes = 3 + sum(teacher.passes for teacher in teachers)
        cost = passes * self.forward_cost(source.size * self.epochs)
        super().__init__(source.store, label, inputs, needs, cost)
        self.source, self.problems, self.recipe = source, problems, recipe
        self.start, self.teachers = start, teachers

    @property
    def classes(self) -> list[int]:
        return [len(stage.problem.groups) for stage in self.problems]

    def parameters(self) -> dict[str, Any]:
        return {
            **self.recipe.settings.model_dump(),
            "problem": "+".join(problem.label for problem in self.problems),
            "classes": self.classes[0],
            "kept_rate": self.recipe.kept_rate,
            "network_seed": self.recipe.seed,
        }

    def run(self, plan: Plan) -> dict[str, Any]:
        from univ_ray.runtime.worker import train_network

        shards, size = self.source.shards.undecoded(), self.batch_size
        if plan.workers < (self.resources.workers or 1):
            self.notes.append(
                f"a batch of {size} images has room for only {plan.workers} worker(s). "
                "Raise train.batch_size to use more."
            )
        held = shards.rows * shards.row_bytes <= self.resources.hold_gb * 2**30
        assignment = Assignment(
            recipe=self.recipe,
            start=self.start.folder if self.start else None,
            teachers=[teacher.folder for teacher in self.teachers],
            classes=self.classes,
            labellings=[problem.labelling() for problem in self.problems],
            feed=Feed(shards, _class_and_row, size, held, self.recipe.seed, _SHUFFLE_BYTES),
            resources=self.resources,
        )
        return self.fit(plan, partial(train_network, assignment))

    @property
    def batch_size(self) -> int:
        """For all workers together. A small source gets smaller batches, and so enough steps.

        It does not depend on the workers, whose number may differ when a run resumes. Until the
        source is ingested, it is an estimate.
        """
        rows = self.source.rows("train") if self.source.done else int(self.source.size)
        return min(rows, self.recipe.settings.batch_size or min(256, max(16, rows // 32)))

    @property
    def max_workers(self) -> int:
        share = _FEWEST_IMAGES if self.resources.workers else IMAGES_PER_WORKER
        return max(1, self.batch_size // share)

    @property
    def memory_remedy(self) -> str:
        return (
            f"Lower train.batch_size from {self.batch_size}, or raise resources.workers to share "
            "each batch among more GPUs."
        )


def _class_and_row(rows: pa.Table) -> np.ndarray:
    return np.stack([single_labels(rows), rows["row"].to_numpy()], axis=1)
