"""Training one network on one source problem, with a Ray Train `TorchTrainer`."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import asdict, dataclass
from typing import Any

from univ_ray.data.shards import Shards
from univ_ray.errors import InputError
from univ_ray.networks.spec import NetworkSpec
from univ_ray.runtime.ingest import Ingest
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.problems import ProblemStage
from univ_ray.runtime.session import is_private
from univ_ray.runtime.stages import NetworkStage
from univ_ray.settings import TrainSettings
from univ_ray.storage import Location

PROGRESS_FILE = "progress.json"
_RAY_RUN = "checkpoints"
# glibc otherwise returns each step's activations to the kernel and faults them in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


@dataclass(frozen=True)
class Recipe:
    """How a network is trained. With a network to start from, its backbone is kept."""

    spec: NetworkSpec
    settings: TrainSettings
    seed: int
    backbone_rate: float = 1.0
    share: tuple[int, int] = (0, 1)  # The neck is part i of n of the full width.

    def neck_width(self, full: int) -> int:
        index, parts = self.share
        return max(1, (full + parts - 1 - index) // parts)


@dataclass(frozen=True)
class Assignment:
    """All that a worker is told."""

    recipe: Recipe
    start: Location | None
    group_of: list[int]
    source: Shards
    batch_size: int
    held: bool  # whether each worker keeps the whole source in memory
    plan: Plan
    folder: Location
    rendezvous: str | None


class Train(NetworkStage):
    kind = "train"
    resumes = True

    def __init__(
        self,
        label: str,
        source: Ingest,
        problem: ProblemStage,
        recipe: Recipe,
        start: NetworkStage | None = None,
        hold_gb: float = 1.0,
    ) -> None:
        inputs = asdict(recipe) | {
            "spec": recipe.spec.model_dump(mode="json"),
            "settings": recipe.settings.model_dump(),
        }
        needs = [source, problem, *([start] if start else [])]
        self.view, self.hold_gb = recipe.spec.view, hold_gb
        cost = 3 * self.forward_cost(len(source.samples) * recipe.settings.epochs)
        super().__init__(source.store, label, inputs, needs, cost)
        self.source, self.problem, self.recipe, self.start = source, problem, recipe, start
        self.curve: list[dict[str, float]] = []

    def refresh(self) -> None:
        progress = self.result if self.done else (self.folder / PROGRESS_FILE).read_json()
        if progress and progress["curve"]:
            self.curve = progress["curve"]
            self.fraction = self.curve[-1]["epoch"] / self.recipe.settings.epochs

    def run(self, plan: Plan) -> dict[str, Any]:
        from ray import train
        from ray.train.torch import TorchTrainer

        from univ_ray.runtime.backend import UnconnectedWorkers
        from univ_ray.runtime.worker import train_worker

        # Ray cannot resume from a list of checkpoints that a kill cut short.
        if (self.folder / _RAY_RUN / "checkpoint_manager_snapshot.json").read_json() is None:
            self.tidy()
        held = self.source.rows() * self.source.codec.image_bytes <= self.hold_gb * 2**30
        private = is_private()
        with tempfile.TemporaryDirectory() as scratch:
            assignment = Assignment(
                recipe=self.recipe,
                start=self.start.folder if self.start else None,
                group_of=self.problem.problem.group_of,
                source=self.source.shards,
                batch_size=self._batch_size(plan.workers),
                held=held,
                plan=plan,
                folder=self.folder,
                rendezvous=f"file://{scratch}/rendezvous" if private else None,
            )
            TorchTrainer(
                functools.partial(train_worker, assignment),
                torch_config=UnconnectedWorkers() if private else None,
                scaling_config=train.ScalingConfig(
                    num_workers=plan.workers,
                    use_gpu=plan.gpu,
                    resources_per_worker={"CPU": plan.booked_cpus}
                    | ({"GPU": 1} if plan.gpu else {}),
                ),
                run_config=train.RunConfig(
                    name=_RAY_RUN,
                    storage_path=self.folder.path,
                    storage_filesystem=self.folder.fs,
                    checkpoint_config=train.CheckpointConfig(num_to_keep=1),
                    worker_runtime_env={"env_vars": _KEEP_FREED_MEMORY},
                ),
            ).fit()
        return (self.folder / PROGRESS_FILE).read_json()

    def tidy(self) -> None:
        (self.folder / _RAY_RUN).remove_dir()

    def _batch_size(self, workers: int) -> int:
        """For all workers together. A small source gets smaller batches, and so enough steps.

        It does not depend on the workers, whose number may differ when a run resumes.
        """
        rows = self.source.rows("train")
        size = min(rows, self.recipe.settings.batch_size or min(256, max(16, rows // 32)))
        if size < 2 * workers:
            raise InputError(
                f"A batch of {size} images is too small for {workers} workers, which need two "
                "each. Raise train.batch_size, or lower resources.workers."
            )
        return size
