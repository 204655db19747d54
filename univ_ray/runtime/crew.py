"""A training worker's view of its job: its rank and device, the curve, and the checkpoints."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import ray.train
import ray.train.torch
import torch

from univ_ray.runtime.plan import Plan
from univ_ray.runtime.trainer import PROGRESS_FILE
from univ_ray.storage import Location

_STATE_FILE = "state.safetensors"
_PUBLISH_SECONDS = 2.0  # Google Cloud Storage takes one write a second to an object.


class Crew:
    """One worker alone, with no checkpoints."""

    def __init__(
        self, folder: Location, device: torch.device, rank: int = 0, size: int = 1
    ) -> None:
        self.folder, self.device, self.rank, self.size = folder, device, rank, size
        # The driver reads it from the stage's folder, and it ends as the stage's result.
        self.progress: dict[str, Any] = {"curve": [], "epochs": []}
        self._published = 0.0

    def log(self, **point: float) -> None:
        self.progress["curve"].append(point)
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self.publish()

    def publish(self) -> None:
        if self.rank == 0:
            (self.folder / PROGRESS_FILE).write_json(self.progress)
            self._published = time.monotonic()

    def resume(self, restore: Callable[[bytes], None]) -> None:
        """Hand the last checkpoint, if there is one, to `restore`."""

    def checkpoint(self, state: Callable[[], bytes]) -> None:
        """All workers call it together."""


class _TrainerCrew(Crew):
    def resume(self, restore: Callable[[bytes], None]) -> None:
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as path:
                self.progress = (Location.of(path) / PROGRESS_FILE).read_json()
                restore((Location.of(path) / _STATE_FILE).read_bytes())

    def checkpoint(self, state: Callable[[], bytes]) -> None:
        with tempfile.TemporaryDirectory() as path:
            checkpoint = None
            if self.rank == 0:
                (Location.of(path) / _STATE_FILE).write_bytes(state())
                (Location.of(path) / PROGRESS_FILE).write_json(self.progress)
                checkpoint = ray.train.Checkpoint.from_directory(path)
            ray.train.report(self.progress["curve"][-1], checkpoint)


def work_alone(work: Callable[[Crew], None], plan: Plan, folder: Location) -> None:
    work(crew := Crew(folder, torch.device(plan.device)))
    crew.publish()


def work_in_trainer(
    work: Callable[[Crew], None], plan: Plan, folder: Location, rendezvous: str | None
) -> None:
    rank = ray.train.get_context().get_world_rank()
    torch.set_num_threads(plan.threads)
    device = ray.train.torch.get_device() if plan.gpu else torch.device("cpu")
    if plan.gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if rendezvous and plan.workers > 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        backend = "nccl" if plan.gpu else "gloo"
        torch.distributed.init_process_group(
            backend, rendezvous, rank=rank, world_size=plan.workers
        )
    work(crew := _TrainerCrew(folder, device, rank, plan.workers))
    crew.publish()
