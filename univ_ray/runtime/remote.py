"""Running one function in a lane, in a process that is kept for the next one."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from univ_ray.errors import InputError, StageError
from univ_ray.runtime import groups, idle
from univ_ray.runtime.plan import Plan

T = TypeVar("T")

_RETRIES = 3  # after a lost process; Ray's own number for tasks


def run_remotely(plan: Plan, function: Callable[..., T], *arguments: Any) -> T:
    """Call the function on a worker, which has a GPU if the plan says so."""
    call = partial(with_threads, plan.threads, function, *arguments)
    if plan.in_process:
        return call()
    if group := idle.take(partial(_suits, plan)):
        from ray.train import TrainingFailedError

        try:
            return group.call(call)
        except TrainingFailedError as failure:
            if not groups.was_lost(failure):
                raise groups.causes_of(failure)[0] from None
    # In a trial of a search, the call would otherwise wait for room in the trial's own booking.
    needs = plan.booking | {"scheduling_strategy": "DEFAULT"}
    try:
        return (_in_an_actor if plan.gpu else _in_a_task)(needs, call)
    except (InputError, StageError) as error:
        # Ray's copy of it has the remote traceback in its text.
        raise getattr(error, "cause", error) from None


def with_threads(threads: int, function: Callable[..., T], *arguments: Any) -> T:
    import torch

    torch.set_num_threads(threads)
    return function(*arguments)


def _suits(plan: Plan, worker: Any) -> bool:
    """Tell whether it is a group of one that can take the call. On a cluster, bookings count."""
    if not groups.is_group(worker):
        return False
    shape = worker.shape
    has_cpus = shape.private or shape.cpus == plan.booked_cpus
    return shape.workers == 1 and shape.gpu == plan.gpu and has_cpus


def _in_a_task(needs: dict[str, Any], call: Callable[[], T]) -> T:
    import ray

    return ray.get(ray.remote(**needs)(_called).remote(call))


def _in_an_actor(needs: dict[str, Any], call: Callable[[], T]) -> T:
    """Call in an actor, which stays warm: Ray ends a task's process once it has had a GPU."""
    import ray

    actor = idle.take(lambda worker: isinstance(worker, ray.actor.ActorHandle))
    if actor is None:
        idle.release()
        actor = ray.remote(**needs, max_restarts=-1, max_task_retries=_RETRIES)(_Worker).remote()
    try:
        result = ray.get(actor.call.remote(call))
        idle.keep(actor)
    finally:
        del actor  # Ray ends it with its last handle; after an error, CUDA may be unusable.
    return result


def _called(call: Callable[[], T]) -> T:
    return call()


class _Worker:
    def call(self, call: Callable[[], T]) -> T:
        return call()
