"""Ray Train worker groups that outlive a stage.

A `TorchTrainer` starts five processes, and takes about 12 seconds to reach its first batch. So
its training function is a loop, which runs one stage's work after another.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from univ_ray.runtime import idle
from univ_ray.runtime.cluster import is_own, is_private, on_the_driver
from univ_ray.runtime.mailbox import Mailbox
from univ_ray.runtime.plan import Plan
from univ_ray.storage import Location

# glibc otherwise returns each step's activations to the kernel and faults them in again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**27),  # Only this keeps a thread's heaps, and Ray trains in a thread.
}
_OWN_CPUS_IDLE_SECONDS = 120  # No other job waits for them.
_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 30
_closing: list[threading.Thread] = []


@dataclass(frozen=True)
class Shape:
    """What a group has booked."""

    workers: int
    gpu: bool
    cpus: float
    private: bool
    placement: Mapping[str, str] | None  # a selector of nodes, by their labels

    @classmethod
    def of(cls, plan: Plan, placement: Mapping[str, str] | None = None) -> Shape:
        return cls(plan.workers, plan.gpu, plan.booked_cpus, is_private(), placement)


class WorkerGroup:
    """A `TorchTrainer` whose workers wait for calls. It starts at once, in the background."""

    def __init__(self, shape: Shape, store: Location) -> None:
        import ray

        self.shape = shape
        self._mailbox = ray.remote(num_cpus=0, label_selector=on_the_driver())(Mailbox).remote()
        self._failure: BaseException = RuntimeError("the worker group has ended")
        self._thread = threading.Thread(target=self._fit, args=[store], daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def call(self, function: Callable[[], Any]) -> Any:
        """Call the function on every worker, and return the first one's result.

        An error in it ends the group, and comes as Ray's `TrainingFailedError`.
        """
        import ray

        self._send(function)
        answers = [self._mailbox.take.remote("answer", rank) for rank in range(self.shape.workers)]
        while ray.wait(answers, num_returns=len(answers), timeout=_POLL_SECONDS)[1]:
            if not self.is_alive:
                raise self._failure
        result = ray.cloudpickle.loads(ray.get(answers[0]))
        self.rest()
        return result

    def rest(self) -> None:
        if self.shape.placement:  # No other stage asks for those very nodes.
            self.close()
            self._thread.join(_CLOSING_SECONDS)
        else:
            idle.keep(self, self.close, _OWN_CPUS_IDLE_SECONDS * (is_own() and not self.shape.gpu))

    def close(self) -> None:
        import ray

        if ray.is_initialized():  # A caller may have shut its own session down.
            _closing.append(self._thread)
            self._send(None)

    def _send(self, function: Callable[[], Any] | None) -> None:
        import ray

        letter = ray.put(ray.cloudpickle.dumps(function))
        for rank in range(self.shape.workers):
            self._mailbox.put.remote("call", rank, letter)

    def _fit(self, store: Location) -> None:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                # Ray Train wants a folder that all workers reach, though it keeps nothing there.
                home = Location.of(scratch) if self.shape.private else store
                run = home / f".trainer-{uuid.uuid4().hex}"
                try:
                    _trainer(self.shape, self._mailbox, run).fit()
                finally:
                    with contextlib.suppress(OSError):
                        run.remove_dir()
        except BaseException as error:
            self._failure = error


def group_for(shape: Shape, store: Location) -> WorkerGroup:
    """Take an idle group of this shape, or else start one in place of all that is idle."""
    if group := idle.take(lambda one: is_group(one) and one.shape == shape):
        return group
    idle.release()
    return WorkerGroup(shape, store)


def warm_up(shape: Shape, store: Location, count: int) -> None:
    """Have so many groups start, ahead of their stages."""
    for group in [group_for(shape, store) for _ in range(count)]:
        group.rest()


def is_group(worker: Any) -> bool:
    return isinstance(worker, WorkerGroup) and worker.is_alive


def close_groups() -> None:
    """End all that is idle, and wait for the trainers, whose threads must not outlive Ray."""
    idle.release()
    while _closing:
        _closing.pop().join(_CLOSING_SECONDS)


def _trainer(shape: Shape, mailbox: Any, run: Location) -> Any:
    from ray import train
    from ray.train.torch import TorchTrainer

    from univ_ray.runtime.backend import UnconnectedWorkers
    from univ_ray.runtime.private_trainer import PrivateTrainer

    rendezvous = f"file://{run.parent.path}/rendezvous" if shape.private else None
    return (PrivateTrainer if shape.private else TorchTrainer)(
        functools.partial(_serve, mailbox, shape, rendezvous),
        torch_config=UnconnectedWorkers() if shape.private else None,
        scaling_config=train.ScalingConfig(
            num_workers=shape.workers,
            use_gpu=shape.gpu,
            label_selector=shape.placement,
            resources_per_worker={"CPU": shape.cpus} | ({"GPU": 1} if shape.gpu else {}),
        ),
        run_config=train.RunConfig(
            name=run.name,
            storage_path=run.parent.path,
            storage_filesystem=run.fs,
            worker_runtime_env={"env_vars": KEEP_FREED_MEMORY},
        ),
    )


def _serve(mailbox: Any, shape: Shape, rendezvous: str | None) -> None:
    import ray.train.torch
    import torch

    rank = ray.train.get_context().get_world_rank()
    if shape.gpu:
        torch.cuda.set_device(ray.train.torch.get_device())
    if rendezvous and shape.workers > 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        backend = "nccl" if shape.gpu else "gloo"
        torch.distributed.init_process_group(
            backend, rendezvous, rank=rank, world_size=shape.workers
        )
    while function := ray.cloudpickle.loads(ray.get(mailbox.take.remote("call", rank))):
        mailbox.put.remote("answer", rank, ray.cloudpickle.dumps(function()))


def causes_of(failure: BaseException) -> list[BaseException]:
    """List the workers' own errors in a `TrainingFailedError`, and then that error."""
    return [*getattr(failure, "worker_failures", {}).values(), failure]


def was_lost(failure: BaseException) -> bool:
    """Tell whether a worker died. Ray's own error stands for one that could not give any."""
    causes = causes_of(failure)
    return any(type(cause).__module__.startswith("ray.") for cause in causes[:-1] or causes)
