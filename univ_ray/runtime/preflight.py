"""The checks that a job makes before any stage runs. `doctor` makes the same, and more."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from univ_ray.errors import InputError, cause_of
from univ_ray.runtime import diagnoses
from univ_ray.runtime.cluster import WAITING_NOTE_SECONDS, may_grow, nodes_up, shortfall
from univ_ray.runtime.diagnoses import Diagnosis
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.storage import Location
from univ_ray.versions import versions

Note = Callable[[str], None]


def check_cluster(store: Location | None, data: Iterable[Location], plan: Plan, note: Note) -> None:
    """Refuse nodes that lack the software, cannot reach the job's paths, or have no working GPU."""
    wait_for_a_lane(plan, note)
    found: list[Diagnosis] = []
    if len(nodes := nodes_up()) > 1:
        with scratch_in(store) if store else contextlib.nullcontext() as scratch:
            asked = [ask(node, scratch, list(dict.fromkeys(data))) for node in nodes]
            found = [one for pair in zip(nodes, asked, strict=True) for one in answer(*pair)]
    if plan.gpu and not any(one.state == "FAILED" for one in found):
        found.append(run_remotely(plan, diagnoses.gpu))
    for one in dict.fromkeys(found):
        if one.state == "FAILED":
            raise InputError(str(one))
        if one.state == "warning":
            note(f"on a node, {one}")


def wait_for_a_lane(plan: Plan, note: Note) -> None:
    """Wait until a node for the stages is up, so that it is checked too."""
    import ray

    if may_grow():
        task = ray.remote(**plan.booking)(lambda: None).remote()
        while ray.wait([task], timeout=WAITING_NOTE_SECONDS)[1]:
            note(shortfall(plan, 1) or "waiting for a node that another job is using")


@contextlib.contextmanager
def scratch_in(folder: Location) -> Iterator[Location]:
    """Make a folder with a new name, which a node with another disk cannot have."""
    scratch = folder / f".check-{uuid.uuid4().hex}"
    scratch.mkdir()
    try:
        (scratch / "driver").write_bytes(b"")
        yield scratch
    finally:
        scratch.remove_dir()


def ask(
    node: dict[str, Any],
    scratch: Location | None,
    data: Sequence[Location] = (),
    more: Sequence[Callable[[], Diagnosis]] = (),
    gpus: int = 0,
) -> Any:
    """Start the node's diagnoses of its software and storage, and `more`."""
    import ray

    task = ray.remote(num_cpus=0, num_gpus=gpus, label_selector=on_nodes([node]))(_diagnose)
    return task.remote(versions(), scratch, data, more)


def answer(node: dict[str, Any], asked: Any) -> list[Diagnosis]:
    """Wait for what `ask` started. A node that has gone meanwhile has no faults."""
    import ray

    while any(node["NodeID"] == one["NodeID"] for one in nodes_up()):
        try:
            return ray.get(asked, timeout=1)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            found = f"{node['NodeManagerHostname']} cannot run univ-ray ({cause_of(error)})"
            return [Diagnosis.failed("versions", found, diagnoses.SAME_IMAGE)]
        except ray.exceptions.GetTimeoutError:
            continue
        except (ray.exceptions.NodeDiedError, ray.exceptions.WorkerCrashedError):
            break
    return []


def on_nodes(nodes: Sequence[dict[str, Any]]) -> dict[str, str]:
    return {"ray.io/node-id": f"in({','.join(node['NodeID'] for node in nodes)})"}


def _diagnose(
    expected: dict[str, str],
    scratch: Location | None,
    data: Sequence[Location],
    more: Sequence[Callable[[], Diagnosis]],
) -> list[Diagnosis]:
    return [diagnoses.software(expected), diagnoses.storage(scratch, data), *(f() for f in more)]
