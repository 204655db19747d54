"""Asking an autoscaler what it can add. This is the only module that uses Ray's private calls.

Ray has no public call that tells what is infeasible. If a private one fails, the cluster counts
as fixed.
"""

import json
import time
import warnings
from collections.abc import Callable
from typing import Any

from univ_ray.runtime.plan import Plan

_ANSWER_SECONDS = 60
_V1_STATUS_KEY = b"__autoscaling_status"
_V1_ROUNDS = 3  # The first that we see may have begun before the request.


def manages_nodes() -> bool:
    """Whether the nodes are a provider's instances. KubeRay's are, with or without autoscaling."""
    try:
        return any(node.instance_id for node in _status().cluster_resource_state.node_states)
    except Exception as error:
        _warn(error)
        return False


def lanes_granted(wish: Plan, lanes_up: Callable[[], int]) -> int:
    """Ask for each lane, and count those that can come. That starts nodes, and does not wait."""
    from ray.util import placement_group, remove_placement_group

    worker = {"CPU": wish.threads} | ({"GPU": 1} if wish.gpu else {})
    groups = [placement_group([worker] * wish.workers) for _ in range(wish.lanes)]
    try:
        time.sleep(0.5)  # for the groups to be placed, or counted as demand
        return _answer(wish, [group.id.hex() for group in groups], lanes_up)
    except Exception as error:
        _warn(error)
        return 0
    finally:
        for group in groups:
            remove_placement_group(group)


def _answer(wish: Plan, groups: list[str], lanes_up: Callable[[], int]) -> int:
    """Count the lanes that can come. Version 2 names what it refuses, and 1 what it starts."""
    asked = _status().cluster_resource_state.cluster_resource_state_version
    deadline = time.monotonic() + _ANSWER_SECONDS
    rounds = set()
    before = lanes_up()  # Version 1 still calls a node pending for a while after it is up.
    while time.monotonic() < deadline:
        state = _status().autoscaling_state
        if state.last_seen_cluster_resource_state_version >= asked:
            refused = " ".join(each.details for each in state.infeasible_gang_resource_requests)
            return sum(group not in refused for group in groups)
        if report := json.loads(_client().internal_kv_get(_V1_STATUS_KEY, None) or "{}"):
            rounds.add(report["time"])
            pending = report.get("autoscaler_report", {}).get("pending_resources", {})
            coming = wish.workers_on(pending) // wish.workers
            if coming or len(rounds) > _V1_ROUNDS:
                return min(wish.lanes, max(lanes_up(), before + coming))
        time.sleep(0.25)
    raise TimeoutError("it does not answer")


def _status() -> Any:
    """Fetch what `ray status` reads."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    return GetClusterStatusReply.FromString(_client().get_cluster_status(timeout_s=30))


def _client() -> Any:
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    return GcsClient(ray.get_runtime_context().gcs_address)


def _warn(error: Exception) -> None:
    text = f"Ray's autoscaler cannot be asked ({error}), so only the nodes that are up are used."
    warnings.warn(text, stacklevel=1)
