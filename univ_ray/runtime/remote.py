"""Running one function on a worker, in a process that stays warm for the next one."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from univ_ray.errors import InputError, StageError
from univ_ray.runtime import idle
from univ_ray.runtime.cancellation import PATIENCE_SECONDS, check_cancelled
from univ_ray.runtime.plan import Plan

T = TypeVar("T")

# glibc otherwise returns each step's activations to the kernel and faults them in again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**27),  # The same for other threads' heaps; Ray trains in a thread.
}
# Ray reuses a process only for the same `runtime_env`, so our tasks get those that imported torch.
WORKER_ENVIRONMENT = {"env_vars": KEEP_FREED_MEMORY}
_RETRIES = 3  # after a lost process; Ray's own number for tasks
_POLL_SECONDS = 0.25


def run_remotely(plan: Plan, function: Callable[..., T], *arguments: Any) -> T:
    """Call the function on a worker, which has a GPU if the plan says so."""
    call = partial(with_threads, plan.threads, function, *arguments)
    if plan.in_process:
        return call()
    try:
        return _call_in_actor(plan, call) if plan.gpu else _call_in_task(plan, call)
    except (InputError, StageError) as error:
        # Ray's copy of it has the remote traceback in its text.
        raise getattr(error, "cause", error) from None


def warm_up(plan: Plan, load: Callable[[], None]) -> None:
    """Start a process for each slot of a plan on CPUs, and call `load` there. It does not wait."""
    for _ in range(plan.slots):
        _submit(plan, load)


def with_threads(threads: int, function: Callable[..., T], *arguments: Any) -> T:
    import torch

    torch.set_num_threads(threads)
    return function(*arguments)


def _options(plan: Plan) -> dict[str, Any]:
    # In a trial of a search, the call would otherwise wait for room in the trial's placement group.
    return plan.worker_resources | {
        "scheduling_strategy": "DEFAULT",
        "runtime_env": WORKER_ENVIRONMENT,
    }


def _submit(plan: Plan, call: Callable[[], Any]) -> Any:
    import ray

    return ray.remote(**_options(plan))(_call).remote(call)


def _call_in_task(plan: Plan, call: Callable[[], T]) -> T:
    import ray

    result = _submit(plan, call)
    return _get(result, cancel=partial(ray.cancel, result, force=True))


def _call_in_actor(plan: Plan, call: Callable[[], T]) -> T:
    """Call in an actor, which stays warm: Ray ends a task's process once it has had a GPU."""
    import ray

    actor = idle.take()
    if actor is None:
        options = _options(plan) | {"max_restarts": -1, "max_task_retries": _RETRIES}
        actor = ray.remote(**options)(_GpuWorker).remote()
    try:
        result = _get(actor.call.remote(call), cancel=partial(ray.kill, actor))
    except BaseException:
        ray.kill(actor)  # After an error, CUDA may be unusable.
        raise
    idle.keep(actor)
    return result


def _get(result: Any, cancel: Callable[[], None]) -> Any:
    """Wait for a result. If the stage is cancelled or interrupted meanwhile, end the call."""
    import ray

    try:
        while not ray.wait([result], timeout=_POLL_SECONDS)[0]:
            check_cancelled()
    except BaseException:
        cancel()
        ray.wait([result], timeout=PATIENCE_SECONDS)
        raise
    return ray.get(result)


def _call(call: Callable[[], T]) -> T:
    return call()


class _GpuWorker:
    def call(self, call: Callable[[], T]) -> T:
        return call()
