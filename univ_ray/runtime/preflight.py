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
    wait_for_a_slot(plan, note)
    outcomes: list[Diagnosis] = []
    if len(nodes := nodes_up()) > 1:
        paths = list(dict.fromkeys(data))
        with scratch_in(store) if store else contextlib.nullcontext() as scratch:
            started = [(node, start_diagnoses(node, scratch, paths)) for node in nodes]
            for node, pending in started:
                outcomes += await_diagnoses(node, pending)
    if plan.gpu and not any(outcome.state == "FAILED" for outcome in outcomes):
        outcomes.append(run_remotely(plan, diagnoses.gpu))
    for outcome in dict.fromkeys(outcomes):
        if outcome.state == "FAILED":
            raise InputError(str(outcome))
        if outcome.state == "warning":
            note(f"on a node, {outcome}")


def wait_for_a_slot(plan: Plan, note: Note) -> None:
    """Wait until a node for the stages is up, so that it is checked too."""
    import ray

    if may_grow():
        task = ray.remote(**plan.worker_resources)(lambda: None).remote()
        while ray.wait([task], timeout=WAITING_NOTE_SECONDS)[1]:
            note(shortfall(plan, 1) or "waiting for a node that another job is using")


@contextlib.contextmanager
def scratch_in(folder: Location) -> Iterator[Location]:
    """Make a folder with a random name, which a node sees only if it shares the storage."""
    scratch = folder / f".check-{uuid.uuid4().hex}"
    scratch.mkdir()
    try:
        (scratch / "driver").write_bytes(b"")
        yield scratch
    finally:
        scratch.remove_dir()


def start_diagnoses(
    node: dict[str, Any],
    scratch: Location | None,
    data: Sequence[Location] = (),
    more: Sequence[Callable[[], Diagnosis]] = (),
    gpus: int = 0,
) -> Any:
    """Start a task on the node that checks its software and storage, and runs `more` checks."""
    import ray

    task = ray.remote(num_cpus=0, num_gpus=gpus, label_selector=on_nodes([node]))(_diagnose)
    return task.remote(versions(), scratch, data, more)


def await_diagnoses(node: dict[str, Any], pending: Any) -> list[Diagnosis]:
    """Wait for what `start_diagnoses` started. A node that has gone meanwhile has no faults."""
    import ray

    while any(node["NodeID"] == live["NodeID"] for live in nodes_up()):
        try:
            return ray.get(pending, timeout=1)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            problem = f"{node['NodeManagerHostname']} cannot run univ-ray ({cause_of(error)})"
            return [Diagnosis.failed("versions", problem, diagnoses.SAME_IMAGE)]
        except ray.exceptions.GetTimeoutError:
            continue
        except (ray.exceptions.NodeDiedError, ray.exceptions.WorkerCrashedError):
            break
    return []


def on_nodes(nodes: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Return a label selector for these nodes."""
    return {"ray.io/node-id": f"in({','.join(node['NodeID'] for node in nodes)})"}


def _diagnose(
    expected: dict[str, str],
    scratch: Location | None,
    data: Sequence[Location],
    more: Sequence[Callable[[], Diagnosis]],
) -> list[Diagnosis]:
    return [diagnoses.software(expected), diagnoses.storage(scratch, data), *(f() for f in more)]
