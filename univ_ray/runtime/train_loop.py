"""What Ray Train runs for us: the workers' training function, its backend and its callback.

Ray's controller imports this module too, so torch is imported only inside functions.
"""

import contextlib
import os
import posixpath
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import barrier, broadcast_from_rank_zero

from univ_ray.errors import StageError, cause_of, is_out_of_gpu_memory
from univ_ray.runtime import checkpoints
from univ_ray.runtime.cancellation import Cancelled
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.worker import Worker
from univ_ray.storage import Location

# Our files in a run's folder, beside Ray's.
STOP_FILE = "stop"  # The driver writes it. Ray Train has no public call that ends a run.
STARTS_FILE = "starts.json"  # how often the workers have started
FAILURE_FILE = "failure.json"  # what the last worker to fail raised
_STOP_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Training:
    """One of the trainings that a trainer runs in a row."""

    key: str
    folder: Location
    pickled_work: bytes  # Unpickled in its turn, so that the data that it loads is freed after it.
    earlier_checkpoint: Location | None  # from an interrupted job

    def result_in(self, run: Location) -> Location:
        """Return the file that is written when the work has finished."""
        return run / f"{self.key}.json"


def train_loop(trainings: Sequence[Training], plan: Plan, run: Location, is_private: bool) -> None:
    """Run each training that has not finished. After a failure, Ray Train calls this anew."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if rank == 0:
        threading.Thread(target=_exit_when_stopped, args=[run], daemon=True).start()
        (run / STARTS_FILE).write_json(((run / STARTS_FILE).read_json() or 0) + 1)

    import torch
    from ray.train.torch import get_device

    device = get_device() if plan.gpu else torch.device("cpu")
    if plan.gpu:
        torch.cuda.set_device(device)
    if is_private and plan.workers > 1:
        _join_process_group(rank, plan)
    torch.set_num_threads(plan.threads)
    torch.backends.cudnn.benchmark = True

    for training in trainings:
        if training.result_in(run).read_json():
            continue
        training.folder.mkdir()
        last = _last_checkpoint(training, run)
        worker = _RayTrainWorker(
            training.folder, device, rank, size, last_checkpoint=last, key=training.key
        )
        result = worker.publish(ray.cloudpickle.loads(training.pickled_work)(worker))
        if rank == 0:
            training.result_in(run).write_json(result)
        barrier()  # The next training may read what the first worker has just saved.


def _last_checkpoint(training: Training, run: Location) -> Location | None:
    """Return Ray Train's last checkpoint if it is this training's, or else an earlier job's."""
    reported = ray.train.get_checkpoint()
    if reported and (name := posixpath.basename(reported.path)).startswith(training.key):
        return run / name
    return training.earlier_checkpoint


@dataclass(eq=False, kw_only=True)
class _RayTrainWorker(Worker):
    """A worker that reports its metrics and checkpoints to Ray Train."""

    key: str

    def _broadcast(self, decision: bool) -> bool:
        return bool(broadcast_from_rank_zero(decision)) if self.size > 1 else decision

    def _save(self, state: Callable[[], bytes]) -> None:
        metrics = self.history.curve[-1]
        name = checkpoints.new_checkpoint_name(self.key)
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = None
            if self.rank == 0:
                checkpoints.write_checkpoint(Location.of(scratch), state(), asdict(self.history))
                checkpoint = ray.train.Checkpoint.from_directory(scratch)
            ray.train.report(metrics, checkpoint, checkpoint_dir_name=name)


def _exit_when_stopped(run: Location) -> None:
    """End this worker once the driver asks. Ray Train then ends the others."""
    while True:
        with contextlib.suppress(OSError):  # A bucket may be out of reach for a moment.
            if (run / STOP_FILE).exists():
                ray.kill(ray.get_runtime_context().current_actor)
        time.sleep(_STOP_POLL_SECONDS)


@dataclass
class LoopbackConfig(BackendConfig):
    """Stands in for `TorchConfig` on a private Ray, where the workers meet through a file.

    `TorchConfig` starts torch's TCP store, which listens on every interface.
    """

    backend: str | None = None  # `TorchTrainer` sets it.

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True


def _join_process_group(rank: int, plan: Plan) -> None:
    import torch

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    file = broadcast_from_rank_zero(f"{tempfile.gettempdir()}/univ-ray-{uuid.uuid4().hex}")
    backend = "nccl" if plan.gpu else "gloo"
    torch.distributed.init_process_group(
        backend, f"file://{file}", rank=rank, world_size=plan.workers
    )


class EndHopelessRun(ray.train.UserCallback):
    """Ends a run whose error would recur. `FailureConfig` alone retries after any error."""

    def __init__(self, run: Location) -> None:
        self.run = run

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = list(worker_exceptions.values())
        with contextlib.suppress(OSError):
            if (self.run / STOP_FILE).exists():
                raise Cancelled("it was cancelled")
        if any(map(_is_from_ray, errors)):  # The others' errors may only follow from that loss.
            return
        if hopeless := [error for error in errors if _would_recur(error)]:
            raise hopeless[0]
        with contextlib.suppress(OSError):
            (self.run / FAILURE_FILE).write_json(cause_of(errors[0]))


def _would_recur(error: Exception) -> bool:
    """Whether a retry would fail again, unlike after a storage outage or a broken all-reduce."""
    is_full = is_out_of_gpu_memory(error) or "No space left" in str(error)
    return is_full or isinstance(error, StageError) or not isinstance(error, OSError | RuntimeError)


def _is_from_ray(error: Exception) -> bool:
    """Whether Ray made the error, as it does for a worker that has died."""
    return type(error).__module__.startswith("ray.")
