"""Asking an autoscaler what it can add. This is the only module that uses Ray's private calls.

Ray has no public call that tells what is infeasible. If a private one fails, the cluster counts
as fixed. An answer may take a minute, so it is remembered for the rest of the job.
"""

import json
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from univ_ray.runtime.plan import Plan

_ANSWER_SECONDS = 60
_V1_STATUS_KEY = b"__autoscaling_status"
_V1_ROUNDS = 3  # The first that we see may have begun before the request.


class _Grant(NamedTuple):
    requested: int
    granted: int


@dataclass
class _Answers:
    """What a cluster's autoscaler has told this job."""

    manages_nodes: bool
    is_silent: bool = False
    # By a slot's workers, threads and use of GPUs.
    grants: dict[tuple[int, int, bool], _Grant] = field(default_factory=dict)


_answers: dict[str, _Answers] = {}  # by the cluster's address


def manages_nodes() -> bool:
    """Whether the nodes are a provider's instances. KubeRay's are, with or without autoscaling."""
    return _answers_so_far().manages_nodes


def slots_granted(request: Plan, slots_up: Callable[[], int]) -> int:
    """Count how many of the request's slots the autoscaler can provide.

    Asking starts the nodes, but does not wait for them. The question is repeated only if the last
    request was granted in full and this one is larger.
    """
    answers = _answers_so_far()
    kind = request.workers, request.threads, request.gpu
    requested, granted = answers.grants.get(kind, (0, 0))
    if granted == requested < request.slots and not answers.is_silent:
        try:
            granted = _request_slots(request, slots_up)
            answers.grants[kind] = _Grant(request.slots, granted)
        except Exception as error:
            _warn(error)
            answers.is_silent = True
    return min(granted, request.slots)


def forget_answers() -> None:
    """Clear the remembered answers when a job ends: the cluster may change before the next."""
    _answers.clear()


def _answers_so_far() -> _Answers:
    import ray

    address = ray.get_runtime_context().gcs_address
    if address not in _answers:
        _answers[address] = _Answers(_has_instances())
    return _answers[address]


def _has_instances() -> bool:
    try:
        return any(node.instance_id for node in _status().cluster_resource_state.node_states)
    except Exception as error:
        _warn(error)
        return False


def _request_slots(request: Plan, slots_up: Callable[[], int]) -> int:
    """Create a placement group for each slot, for as long as the autoscaler takes to answer."""
    from ray.util import placement_group, remove_placement_group

    worker = {"CPU": request.threads} | ({"GPU": 1} if request.gpu else {})
    groups = [placement_group([worker] * request.workers) for _ in range(request.slots)]
    try:
        time.sleep(0.5)  # for the groups to be placed, or counted as demand
        return _await_answer(request, [group.id.hex() for group in groups], slots_up)
    finally:
        for group in groups:
            remove_placement_group(group)


def _await_answer(request: Plan, groups: list[str], slots_up: Callable[[], int]) -> int:
    """Poll the autoscaler until it has seen the placement groups, and count the feasible ones.

    Version 2 lists the requests that it can never meet. Version 1 lists only pending nodes.
    """
    version = _status().cluster_resource_state.cluster_resource_state_version
    deadline = time.monotonic() + _ANSWER_SECONDS
    rounds = set()
    before = slots_up()  # Version 1 still calls a node pending for a while after it is up.
    while time.monotonic() < deadline:
        state = _status().autoscaling_state
        if state.last_seen_cluster_resource_state_version >= version:
            refused = " ".join(gang.details for gang in state.infeasible_gang_resource_requests)
            return sum(group not in refused for group in groups)
        if report := json.loads(_client().internal_kv_get(_V1_STATUS_KEY, None) or "{}"):
            rounds.add(report["time"])
            pending = report.get("autoscaler_report", {}).get("pending_resources", {})
            coming = request.workers_on(pending) // request.workers
            if coming or len(rounds) > _V1_ROUNDS:
                return min(request.slots, max(slots_up(), before + coming))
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
