"""What a cluster has, what its autoscaler can add, and whether its nodes share a folder."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from univ_ray.errors import InputError, StageError
from univ_ray.runtime.plan import Plan, make_plan, wishes
from univ_ray.settings import ResourceSettings
from univ_ray.storage import Location

WAITING_NOTE_SECONDS = 30
_ANSWER_SECONDS = 120


def nodes_up() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def autoscales() -> bool:
    """Whether Ray's autoscaler, version 2, manages the nodes."""
    return any(node.instance_id for node in _status().cluster_resource_state.node_states)


def plan_on_cluster(wanted: int, settings: ResourceSettings) -> Plan:
    up = [node["Resources"] for node in nodes_up()]
    if not autoscales():
        return make_plan(up, wanted, settings)
    for wish in wishes(wanted, settings):
        # The autoscaler also says no where the nodes are there, and busy with another job.
        if lanes := _lanes_granted(wish) or min(wish.lanes, _lanes_up(wish)):
            return replace(wish, lanes=lanes)
    raise InputError(
        f"A network needs {wish.workers} {'GPU' if wish.gpu else 'CPU'}(s), and the autoscaler "
        "cannot provide them. Change resources.workers or resources.gpu, or the cluster's node "
        "types and their max_workers."
    )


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


def check_shared(
    store: Location | None, data: Iterable[Location], plan: Plan, note: Callable[[str], None]
) -> None:
    """Refuse local paths that another node cannot see."""
    import ray

    paths = {where.path: where for where in data if not where.scheme}
    places = [
        {"num_cpus": 0, "label_selector": {"ray.io/node-id": node["NodeID"]}} for node in nodes_up()
    ]
    if autoscales():  # Also where a stage will run, which may be on a node that is not up yet.
        places.append({"num_cpus": plan.booked_cpus, "num_gpus": int(plan.gpu)})
    if len(places) == 1:
        return
    with contextlib.ExitStack() as stack:
        if store and not store.scheme:  # A folder of the same name on another disk must not pass.
            (token := store / f".{uuid.uuid4().hex}").write_bytes(b"")
            stack.callback(token.remove)
            paths[token.path] = store
        asked = [ray.remote(**place)(_missing).remote(list(paths)) for place in places if paths]
        while asked and ray.wait(asked, num_returns=len(asked), timeout=WAITING_NOTE_SECONDS)[1]:
            note(shortfall(plan, 1) or "waiting for a node that another job is using")
        missing = ray.get(asked)
    if unseen := [paths[path] for own in missing for path in own]:
        raise InputError(
            f"{unseen[0]}: not every node of the cluster can see it. Keep data and --out on "
            "s3:// or gs://, or on a disk that all nodes mount under the same path."
        )


def _missing(paths: list[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


def _lanes_up(plan: Plan) -> int:
    def workers(has: dict[str, float]) -> float:
        by_cpus = has.get("CPU", 0) // plan.threads
        return min(by_cpus, has.get("GPU", 0)) if plan.gpu else by_cpus

    return int(sum(workers(node["Resources"]) for node in nodes_up())) // plan.workers


def _lanes_granted(wish: Plan) -> int:
    """Ask for each lane, and count those that the autoscaler does not call infeasible.

    That starts the nodes, and does not wait for them.
    """
    from ray.util import placement_group, remove_placement_group

    if _lanes_up(wish) >= wish.lanes:
        return wish.lanes
    worker = {"CPU": wish.threads} | ({"GPU": 1} if wish.gpu else {})
    groups = [placement_group([worker] * wish.workers) for _ in range(wish.lanes)]
    try:
        time.sleep(0.5)  # for the groups to be placed, or counted as demand
        asked = _status().cluster_resource_state.cluster_resource_state_version
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (
            answer := _status().autoscaling_state
        ).last_seen_cluster_resource_state_version < asked:
            if time.monotonic() > deadline:
                raise StageError("The autoscaler does not answer. See `ray status`.")
            time.sleep(0.25)
        refused = " ".join(request.details for request in answer.infeasible_gang_resource_requests)
        return sum(group.id.hex() not in refused for group in groups)
    finally:
        for group in groups:
            remove_placement_group(group)


def _status() -> Any:
    """What `ray status` reads. Ray has no public call that tells what is infeasible."""
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    client = GcsClient(ray.get_runtime_context().gcs_address)
    return GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=30))
