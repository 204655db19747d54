"""Starting Ray or joining it, quietly.

Ray reads some of its environment variables on import, and takes seconds that a cached run does
not need. So this package imports it inside functions, after `session` has been entered.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from univ_ray.runtime import cluster, idle
from univ_ray.runtime.plan import (
    Demand,
    Plan,
    ResourceSettings,
    autoscaler_requests,
    make_plan,
    share_out,
)

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # A report waits for the next check.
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

# A private Ray has no dashboard to report to and no other node to tell, and each of these timers
# would interrupt the training threads.
_QUIET = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    "raylet_report_resources_period_milliseconds": 500,
    "raylet_check_gc_period_milliseconds": 2000,
    "object_manager_timer_freq_ms": 2000,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


@contextlib.contextmanager
def session(settings: ResourceSettings, demand: Demand = Demand()) -> Iterator[Plan]:  # noqa: B008
    """Connect to Ray, and plan for the demand."""
    with connect(settings):
        if on_a_cluster():
            import ray

            # Ray Data leaves an actor on the node that first uses it, which then never scales down.
            ray.data.from_items([0]).take_all()
        yield cluster.plan_on_cluster(demand, settings)


def plan_in_process(settings: ResourceSettings, gpu: bool) -> Plan | None:
    """Plan for small work in this process, unless the settings or the caller have chosen Ray."""
    ray = sys.modules.get("ray")
    has_ray = on_a_cluster() or (ray and ray.is_initialized())
    if has_ray or settings.ray or max(settings.workers or 1, settings.concurrent or 1) > 1:
        return None
    demand = Demand(gpu=gpu)
    plan = make_plan([_local_node(settings, demand)], demand, settings)
    return replace(plan, slots=1, spare=0, in_process=True)


def preview_plan(settings: ResourceSettings, demand: Demand) -> tuple[Plan, str]:
    """Return the plan that a job would get, and its description. It starts no Ray and no node."""
    if not on_a_cluster():
        plan = make_plan([_local_node(settings, demand)], demand, settings)
        return plan, f"on this machine, {plan}"
    with connect(settings):
        if not cluster.may_grow():
            plan = cluster.plan_on_cluster(demand, settings)
            return plan, f"on the cluster, {plan}"
        best, *others = autoscaler_requests(demand, settings)
        current = cluster.plan_on_current_nodes(best, demand, settings)
        if current and current.capacity >= best.capacity:
            return current, f"on the cluster, {current}"
        caveat = "; or less, if it refuses" if others else ""
        best = share_out(best, demand)
        return best, f"asked of the autoscaler, {best}{caveat}"


@contextlib.contextmanager
def connect(settings: ResourceSettings) -> Iterator[None]:
    """Join the cluster at RAY_ADDRESS, which `ray job submit` sets, or start a private Ray.

    A session that the caller has already opened is used, and left open.
    """
    address = _address()
    for name, value in (_ALWAYS | (_LOCAL if address == "local" else {})).items():
        os.environ.setdefault(name, value)

    import ray
    import ray.data
    import ray.train

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            stack.callback(idle.release)
            with _keep_sigterm_handler():
                options = {}
                if address == "local":
                    _free_cached_gpu_memory()
                    options = _private_ray_options(settings)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
            for name in ("ray.data", "ray.train"):
                for handler in logging.getLogger(name).handlers:
                    if handler.name and "console" in handler.name:
                        handler.setLevel(logging.CRITICAL)
        ray.put(None)  # Only then does Ray pickle a table's slice without the rest of the table.
        configure_data()
        yield


def on_a_cluster() -> bool:
    return _address() != "local"


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"


def _local_node(settings: ResourceSettings, demand: Demand) -> dict[str, float]:
    import joblib  # Its count heeds a container's limit, as Ray's does.

    gpus = _local_gpus() if demand.gpu and settings.gpu is not False else 0
    return {"CPU": settings.cpus or joblib.cpu_count(), "GPU": gpus}


def _local_gpus() -> int:
    """Count the GPUs as torch does. Ray would also count those that this torch cannot use."""
    import torch

    return torch.cuda.device_count()


def _free_cached_gpu_memory() -> None:
    """Leave to Ray's workers what earlier stages in this process have cached on a GPU."""
    import torch

    torch.cuda.empty_cache()


def _private_ray_options(settings: ResourceSettings) -> dict[str, Any]:
    import joblib

    store = settings.object_store_gb
    # Ray would keep only as many idle processes as there are CPUs that no trainer has reserved.
    idle_processes = {"num_workers_soft_limit": settings.cpus or joblib.cpu_count()}
    return {
        "num_cpus": settings.cpus,
        "num_gpus": _local_gpus(),
        "object_store_memory": int(store * 2**30) if store else None,
        "include_dashboard": False,
        "_system_config": _QUIET | idle_processes,
        "labels": {cluster.OWN_RAY_LABEL: "true"},
    }


@contextlib.contextmanager
def _keep_sigterm_handler() -> Iterator[None]:
    """Restore our SIGTERM handler. `ray.init` installs its own, which dumps the stack and exits."""
    handler = signal.getsignal(signal.SIGTERM)
    was_terminated = False
    try:
        yield
    except SystemExit:
        was_terminated = True
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    if was_terminated:
        signal.raise_signal(signal.SIGTERM)


def configure_data() -> None:
    """Make Ray Data in this process quiet, and keep its blocks in order."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.shuffle_input_batch_bytes = 2**27  # A sorting task needs three times this in memory.
    context.enable_progress_bars = context.print_on_execution_start = False
