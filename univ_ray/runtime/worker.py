"""A training worker's view of its job: its rank and device, the curve, and the checkpoints."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from univ_ray.runtime.checksums import damaged_files
from univ_ray.runtime.plan import ON_THE_DRIVER, Plan
from univ_ray.storage import Location

if TYPE_CHECKING:
    import torch

PROGRESS_FILE = "progress.json"
CHECKPOINTS = "checkpoints"
_STATE_FILE = "state.safetensors"
_PUBLISH_SECONDS = 2.0  # Google Cloud Storage takes one write a second to an object.


@dataclass(frozen=True, kw_only=True)
class History:
    """How a training went."""

    curve: list[dict[str, float]] = field(default_factory=list)
    epochs: list[tuple[float, float]] = field(default_factory=list)  # when each began and ended
    workers: int = 1

    @staticmethod
    def read(folder: Location) -> History:
        return TypeAdapter(History).validate_python((folder / PROGRESS_FILE).read_json() or {})


@dataclass(eq=False)
class Worker:
    """One worker alone, with no checkpoints."""

    folder: Location
    device: torch.device
    rank: int = 0
    size: int = 1
    check_time: Callable[[], None] = ON_THE_DRIVER.check_time

    def __post_init__(self) -> None:
        self.history = History(workers=self.size)
        self._published = 0.0

    def log(self, **point: float) -> None:
        self.check_time()
        self.history.curve.append(point)
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self.publish()

    def publish(self, result: Any = None) -> None:
        """Leave the history, and at the end the work's result, for the driver to read."""
        if self.rank == 0:
            values = asdict(self.history) | (asdict(result) if result else {})
            (self.folder / PROGRESS_FILE).write_json(values)
            self._published = time.monotonic()

    def resume(self) -> bytes | None:
        """Return the state in the last checkpoint, if there is one, and take up its history."""
        return None

    def checkpoint(self, state: Callable[[], bytes]) -> None:
        """Keep the first worker's state. All workers call it together."""


Work = Callable[[Worker], Any]  # On the first worker, it returns a dataclass.


class _GroupWorker(Worker):
    """Keeps checkpoints in its stage's folder. Ray Train's would belong to the whole group."""

    def resume(self) -> bytes | None:
        if not (checkpoint := last_checkpoint(self.folder)):
            return None
        self.history = replace(History.read(checkpoint), workers=self.size)
        return (checkpoint / _STATE_FILE).read_bytes()

    def checkpoint(self, state: Callable[[], bytes]) -> None:
        if self.rank == 0:
            older = _checkpoints(self.folder)
            new = self.folder / CHECKPOINTS / uuid.uuid4().hex
            new.mkdir()
            (new / _STATE_FILE).write_bytes(state())
            (new / PROGRESS_FILE).write_json(asdict(self.history))
            for checkpoint in older:
                checkpoint.remove_dir()


def last_checkpoint(folder: Location) -> Location | None:
    """Find the furthest checkpoint of a stage that a kill did not cut short."""
    whole = [
        one
        for one in _checkpoints(folder)
        if History.read(one).curve and (one / _STATE_FILE).exists() and not damaged_files(one, None)
    ]
    return max(whole, key=lambda one: len(History.read(one).curve), default=None)


def _checkpoints(folder: Location) -> list[Location]:
    home = folder / CHECKPOINTS
    return [home / info.base_name for info in home.entries() if not info.is_file]


def work_alone(work: Work, plan: Plan, folder: Location) -> None:
    import torch

    worker = Worker(folder, torch.device(plan.device), check_time=plan.check_time)
    worker.publish(work(worker))


def work_in_group(work: Work, plan: Plan, folder: Location) -> None:
    import ray.train.torch
    import torch

    rank = ray.train.get_context().get_world_rank()
    torch.set_num_threads(plan.threads)
    device = ray.train.torch.get_device() if plan.gpu else torch.device("cpu")
    worker = _GroupWorker(folder, device, rank, plan.workers, plan.check_time)
    torch.backends.cudnn.benchmark = True
    worker.publish(work(worker))
    torch.backends.cudnn.benchmark = False  # Extraction, which may follow, has too few batches.
