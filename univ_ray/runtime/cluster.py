"""The nodes of the running Ray, and the resource plan that fits them."""

import contextlib
import re
from dataclasses import replace
from functools import partial
from typing import Any

from univ_ray.errors import InputError
from univ_ray.runtime import autoscaler
from univ_ray.runtime.plan import (
    Demand,
    Plan,
    ResourceSettings,
    autoscaler_requests,
    make_plan,
    share_out,
)

OWN_RAY_LABEL = "univ-ray/own"  # on the node of a Ray that a job started for itself
WAITING_NOTE_SECONDS = 30
# Ray counts Apple's and Intel's GPUs as `GPU`, and torch's "cuda" reaches neither.
_NOT_CUDA = re.compile(r"accelerator_type:(M\d(-.*)?|Apple.*|Intel.*)")


def nodes_up() -> list[dict[str, Any]]:
    """List the live nodes, without the GPUs that we cannot use."""
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"]]
    return [node | {"Resources": usable(node["Resources"])} for node in nodes]


def usable(resources: dict[str, float]) -> dict[str, float]:
    """Return a node's resources, without its GPUs if torch's "cuda" cannot reach them."""
    return resources | {"GPU": 0} if any(map(_NOT_CUDA.fullmatch, resources)) else resources


def _was_started_by_job() -> bool:
    """Whether a job started this Ray for itself."""
    return any(OWN_RAY_LABEL in node["Labels"] for node in nodes_up())


def may_grow() -> bool:
    """Whether an autoscaler may add nodes."""
    return not _was_started_by_job() and autoscaler.manages_nodes()


def is_private() -> bool:
    """Whether Ray is one node that only this machine can reach."""
    addresses = [node["NodeManagerAddress"] for node in nodes_up()]
    return addresses in (["127.0.0.1"], ["::1"]) and not may_grow()


def plan_on_cluster(demand: Demand, settings: ResourceSettings) -> Plan:
    """Divide the nodes that are up, or take what an autoscaler grants, if that is more."""
    if not may_grow():
        return make_plan([node["Resources"] for node in nodes_up()], demand, settings)
    for request in autoscaler_requests(demand, settings):
        current = plan_on_current_nodes(request, demand, settings)
        plans = [current] if current else []
        slots_up = partial(_slots_up, request)
        if slots_up() < request.slots and (slots := autoscaler.slots_granted(request, slots_up)):
            plans.append(share_out(replace(request, slots=slots), demand))
        if plans:
            return max(plans, key=lambda plan: plan.capacity)
    unit = "GPU" if request.gpu else "CPU"
    raise InputError(
        f"A network needs {request.workers} {unit}(s), and the autoscaler cannot provide them. "
        "Change resources.workers or resources.gpu, or the cluster's node types and their "
        "max_workers."
    )


def plan_on_current_nodes(request: Plan, demand: Demand, settings: ResourceSettings) -> Plan | None:
    """Plan for the nodes that are up, on the request's kind of device, if they have room."""
    with contextlib.suppress(InputError):
        nodes = [node["Resources"] for node in nodes_up()]
        return make_plan(nodes, demand, settings.model_copy(update={"gpu": request.gpu}))
    return None


def shortfall(plan: Plan, slots: int) -> str:
    """Return a note if the nodes that are up have room for fewer than `slots`, else nothing."""
    if not any(node["Resources"].get("CPU") for node in nodes_up()):
        return "waiting for nodes: none with CPUs is up. `ray status` shows what is pending."
    if (up := _slots_up(plan)) >= slots:
        return ""
    return (
        f"waiting for nodes with {'GPUs' if plan.gpu else 'CPUs'}: {slots} stage(s) need them, "
        f"and {up} fit. `ray status` shows what is pending."
    )


def _slots_up(plan: Plan) -> int:
    return sum(plan.workers_on(node["Resources"]) for node in nodes_up()) // plan.workers
