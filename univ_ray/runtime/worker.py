"""The context that a training function gets: its rank and device, logging and checkpoints."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from univ_ray.runtime import checkpoints
from univ_ray.runtime.plan import ON_THE_DRIVER, Plan
from univ_ray.storage import Location

if TYPE_CHECKING:
    import torch

PROGRESS_FILE = "progress.json"
_PUBLISH_SECONDS = 2.0  # Google Cloud Storage takes one write a second to an object.
# Ray Train takes one report at each health check, and a worker that reports more often waits.
CHECKPOINT_GAP_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class History:
    """A training's curve of metrics, and its timing."""

    curve: list[dict[str, float]] = field(default_factory=list)
    epochs: list[tuple[float, float]] = field(default_factory=list)  # when each began and ended
    workers: int = 1

    @property
    def seconds(self) -> float:
        """The time spent on training steps, by the first worker's clock."""
        return sum(end - start for start, end in self.epochs)

    @staticmethod
    def read(folder: Location) -> History:
        """Read what a stage's first worker has published so far."""
        return _HISTORY.validate_python((folder / PROGRESS_FILE).read_json() or {})


_HISTORY = TypeAdapter(History)


@dataclass(eq=False)
class Worker:
    """The argument of a training function. Only its subclasses store checkpoints."""

    folder: Location
    device: torch.device
    rank: int = 0
    size: int = 1
    check_time: Callable[[], None] = ON_THE_DRIVER.check_time
    last_checkpoint: Location | None = None  # from which it resumes

    def __post_init__(self) -> None:
        self.history = History(workers=self.size)
        self._published_at = self._saved_at = -math.inf

    def log(self, **point: float) -> None:
        """Add a point to the curve, which the driver shows and passes on to MLflow."""
        self.check_time()
        self.history.curve.append(point)
        if time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self.publish()

    def publish(self, result: Any = None) -> dict[str, Any]:
        """Write the history, and at the end the work's result, for the driver. Return both."""
        values = asdict(self.history) | (asdict(result) if result else {})
        if self.rank == 0:
            (self.folder / PROGRESS_FILE).write_json(values)
            self._published_at = time.monotonic()
        return values

    def resume(self) -> bytes | None:
        """Return the state in the last checkpoint, if there is one, and take up its history."""
        if not self.last_checkpoint:
            return None
        state, history = checkpoints.read_checkpoint(self.last_checkpoint)
        self.history = replace(_HISTORY.validate_python(history), workers=self.size)
        return state

    def checkpoint(self, state: Callable[[], bytes]) -> None:
        """Save the first worker's state, unless it was saved within the last second.

        All workers call it together.
        """
        if self._broadcast(time.monotonic() - self._saved_at >= CHECKPOINT_GAP_SECONDS):
            self._save(state)
            self._saved_at = time.monotonic()

    def _broadcast(self, decision: bool) -> bool:
        """Return the first worker's decision."""
        return decision

    def _save(self, state: Callable[[], bytes]) -> None:
        pass


Work = Callable[[Worker], Any]  # A training function. On rank 0 it returns a dataclass.


@dataclass(eq=False, kw_only=True)
class _LoneWorker(Worker):
    """The only worker of a training that runs without Ray Train."""

    run: Location
    key: str

    def _save(self, state: Callable[[], bytes]) -> None:
        checkpoints.save_checkpoint(self.run, self.key, state(), asdict(self.history))


def train_alone(
    work: Work, plan: Plan, store: Location, key: str, folder: Location
) -> dict[str, Any]:
    """Run a stage's work in this process, from its last checkpoint. Return the result's fields."""
    import torch

    run = checkpoints.open_run(store, folder.parent.name)
    try:
        worker = _LoneWorker(
            folder,
            torch.device(plan.device),
            check_time=plan.check_time,
            last_checkpoint=checkpoints.last_checkpoint(store, key),
            run=run,
            key=key,
        )
        return worker.publish(work(worker))
    finally:
        checkpoints.close_run(run)
