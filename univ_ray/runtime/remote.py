"""Running one function in a lane, in a process that is kept for the next one."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from univ_ray.errors import InputError, StageError
from univ_ray.runtime.plan import Plan

T = TypeVar("T")

_RETRIES = 3  # after a lost process; Ray's own number for tasks
_IDLE_SECONDS = 10  # An idle actor holds its GPU, and keeps the autoscaler from ending its node.
_idle_actors: dict[object, Any] = {}


def run_remotely(plan: Plan, function: Callable[..., T], *arguments: Any) -> T:
    """Call the function on a worker, which has a GPU if the plan says so."""
    # In a trial of a search, the call would otherwise wait for room in the trial's own booking.
    needs = plan.booking | {"scheduling_strategy": "DEFAULT"}
    try:
        return (_in_an_actor if plan.gpu else _in_a_task)(needs, plan.threads, function, *arguments)
    except (
        InputError,
        StageError,
    ) as error:  # Ray's copy of it has the remote traceback in its text.
        raise getattr(error, "cause", error) from None


def release_gpus() -> None:
    """End the idle actors, whose GPUs other work is about to ask for."""
    _idle_actors.clear()


def _in_a_task(needs: dict[str, Any], *call: Any) -> Any:
    import ray

    return ray.get(ray.remote(**needs)(with_threads).remote(*call))


def _in_an_actor(needs: dict[str, Any], *call: Any) -> Any:
    """Call in an actor, which stays warm: Ray ends a task's process once it has had a GPU."""
    import ray

    try:
        _, actor = _idle_actors.popitem()
    except KeyError:
        actor = ray.remote(**needs, max_restarts=-1, max_task_retries=_RETRIES)(_Worker).remote()
    try:
        result = ray.get(actor.call.remote(*call))
        _idle_actors[ticket := object()] = actor
    finally:
        del actor  # Ray ends it with its last handle; after an error, CUDA may be unusable.
    timer = threading.Timer(_IDLE_SECONDS, _idle_actors.pop, (ticket, None))
    timer.daemon = True
    timer.start()
    return result


def with_threads(threads: int, function: Callable[..., T], *arguments: Any) -> T:
    import torch

    torch.set_num_threads(threads)
    return function(*arguments)


class _Worker:
    def call(self, *call: Any) -> Any:
        return with_threads(*call)
