"""Starting Ray or joining it, quietly.

Ray reads some of its environment variables on import, and takes seconds that a cached run does
not need. So this package imports it inside functions, after `session` has been entered.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from univ_ray.errors import InputError
from univ_ray.runtime import cluster
from univ_ray.runtime.plan import Plan, make_plan, wishes
from univ_ray.settings import ResourceSettings

T = TypeVar("T")

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray.train.report` waits for the controller's next poll, by default up to 2 s an epoch.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}
_LOCAL = {
    # Despite its name, this is what makes Ray bind to 127.0.0.1 on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # These serve dashboards and the draining of nodes; a laptop has neither.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
}


@contextlib.contextmanager
def session(settings: ResourceSettings, wanted_lanes: int = 1) -> Iterator[Plan]:
    with _connected(settings):
        yield cluster.plan_on_cluster(wanted_lanes, settings)


def intended(settings: ResourceSettings, wanted_lanes: int) -> str:
    """The plan in words. It starts no Ray and no node."""
    if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
        import torch

        own = {"CPU": settings.cpus or os.cpu_count() or 1, "GPU": torch.cuda.device_count()}
        return f"on this machine, {make_plan([dict(own)], wanted_lanes, settings)}"
    with _connected(settings):
        if cluster.autoscales():
            best, *others = wishes(wanted_lanes, settings)
            return f"asked of the autoscaler, {best}" + "; or less, if it refuses" * bool(others)
        return f"on the cluster, {cluster.plan_on_cluster(wanted_lanes, settings)}"


@contextlib.contextmanager
def _connected(settings: ResourceSettings) -> Iterator[None]:
    """Join the cluster at RAY_ADDRESS, which `ray job submit` sets, or start a private Ray.

    A session that the caller has already opened is used, and left open.
    """
    address = os.environ.get("RAY_ADDRESS") or "local"
    for name, value in (_ALWAYS | (_LOCAL if address == "local" else {})).items():
        os.environ.setdefault(name, value)

    import ray
    import ray.data
    import ray.train

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            local = {"num_cpus": settings.cpus, "include_dashboard": False}
            if settings.object_store_gb:
                local["object_store_memory"] = int(settings.object_store_gb * 2**30)
            stack.callback(ray.shutdown)
            ray.init(
                address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **(local if address == "local" else {}),
            )
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
            for name in ("ray.data", "ray.train"):
                for handler in logging.getLogger(name).handlers:
                    if handler.name and "console" in handler.name:
                        handler.setLevel(logging.CRITICAL)
        configure_data()
        yield


def configure_data() -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.shuffle_input_batch_bytes = 2**27  # A sorting task needs three times this in memory.
    context.enable_progress_bars = context.print_on_execution_start = False


def is_private() -> bool:
    """Whether Ray is one node that only this machine can reach."""
    addresses = [node["NodeManagerAddress"] for node in cluster.nodes_up()]
    return addresses in (["127.0.0.1"], ["::1"]) and not cluster.autoscales()


def run_remotely(plan: Plan, function: Callable[..., T], *arguments: Any) -> T:
    """Run one function in the lane, on a GPU if the plan has them."""
    import ray

    needs = {"num_cpus": plan.booked_cpus, "num_gpus": int(plan.gpu)}
    # In a trial of a search, the task would otherwise wait for room in the trial's own booking.
    task = ray.remote(**needs, scheduling_strategy="DEFAULT")(_with_threads)
    try:
        return ray.get(task.remote(plan.threads, function, *arguments))
    except InputError as error:  # Ray's copy of it has the remote traceback in its text.
        raise getattr(error, "cause", error) from None


def _with_threads(threads: int, function: Callable[..., T], *arguments: Any) -> T:
    import torch

    torch.set_num_threads(threads)
    return function(*arguments)
