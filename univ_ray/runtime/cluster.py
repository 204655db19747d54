"""What a cluster has, and the plan for it."""

import contextlib
import re
from dataclasses import replace
from functools import partial
from typing import Any

from univ_ray.errors import InputError
from univ_ray.runtime import autoscaler
from univ_ray.runtime.plan import Demand, Plan, ResourceSettings, make_plan, wishes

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
    return resources | {"GPU": 0} if any(map(_NOT_CUDA.fullmatch, resources)) else resources


def is_own() -> bool:
    """Whether a job started this Ray for itself."""
    return any(OWN_RAY_LABEL in node["Labels"] for node in nodes_up())


def may_grow() -> bool:
    """Whether an autoscaler may add nodes."""
    return not is_own() and autoscaler.manages_nodes()


def is_private() -> bool:
    """Whether Ray is one node that only this machine can reach."""
    addresses = [node["NodeManagerAddress"] for node in nodes_up()]
    return addresses in (["127.0.0.1"], ["::1"]) and not may_grow()


def on_the_driver() -> dict[str, str]:
    """Select this process's node for an actor: other nodes may be preempted."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def plan_on_cluster(demand: Demand, settings: ResourceSettings) -> Plan:
    """Divide the nodes that are up, or take what an autoscaler grants, if that is more."""
    if not may_grow():
        return make_plan([node["Resources"] for node in nodes_up()], demand, settings)
    for wish in wishes(demand, settings):
        plans = plan_at_hand(wish, demand, settings)
        lanes_up = partial(_lanes_up, wish)
        if lanes_up() < wish.lanes and (lanes := autoscaler.lanes_granted(wish, lanes_up)):
            plans.append(replace(wish, lanes=lanes))
        if plans:
            return max(plans, key=lambda plan: plan.capacity)
    raise InputError(
        f"A network needs {wish.workers} {'GPU' if wish.gpu else 'CPU'}(s), and the autoscaler "
        "cannot provide them. Change resources.workers or resources.gpu, or the cluster's node "
        "types and their max_workers."
    )


def plan_at_hand(wish: Plan, demand: Demand, settings: ResourceSettings) -> list[Plan]:
    """Give the plan for the nodes that are up, on the wish's kind of device, if they allow one."""
    with contextlib.suppress(InputError):
        nodes = [node["Resources"] for node in nodes_up()]
        return [make_plan(nodes, demand, settings.model_copy(update={"gpu": wish.gpu}))]
    return []


def shortfall(plan: Plan, lanes: int) -> str:
    """Why that many lanes cannot all be running, if the nodes are the reason."""
    if not any(node["Resources"].get("CPU") for node in nodes_up()):
        return "waiting for nodes: none with CPUs is up. `ray status` shows what is pending."
    if (up := _lanes_up(plan)) >= lanes:
        return ""
    return (
        f"waiting for nodes with {'GPUs' if plan.gpu else 'CPUs'}: {lanes} stage(s) need them, "
        f"and {up} fit. `ray status` shows what is pending."
    )


def _lanes_up(plan: Plan) -> int:
    return sum(plan.workers_on(node["Resources"]) for node in nodes_up()) // plan.workers
