"""`univ-ray doctor`: whether a job can run here, and the remedy for what would stop it."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from univ_ray.data.images import View
from univ_ray.data.shards import as_jpeg
from univ_ray.errors import InputError, StageError, cause_of
from univ_ray.models.spec import NetworkSpec
from univ_ray.runtime import diagnoses, idle, preflight
from univ_ray.runtime.cluster import nodes_up
from univ_ray.runtime.diagnoses import Diagnosis
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.runtime.session import session
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History, Worker
from univ_ray.settings import PathText, Section
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.tracking.store import TrackingSettings, reach_server
from univ_ray.training.settings import TrainSettings

_PATIENCE_SECONDS = 180  # A firewall makes an all-reduce hang, not fail.
_NODES_OF_A_KIND = 2  # enough for an all-reduce to cross the network
_TRAINING_REMEDY = (
    "Check that the nodes reach each other on every port, and that containers have a large "
    "/dev/shm. NCCL_DEBUG=INFO makes the workers' logs say more."
)


class DoctorSettings(Section):
    """The settings of `univ-ray doctor`."""

    out: PathText | None = None
    """A folder or bucket that every node must reach (`--out`)."""
    resources: ResourceSettings = ResourceSettings()
    tracking: TrackingSettings = TrackingSettings()


def doctor(settings: DoctorSettings) -> None:
    """Print each check's outcome, and raise a `StageError` if one failed."""
    failures = 0
    for title, outcomes in _run_checks(settings):
        say(title, "bold")
        for outcome in outcomes:
            say(f"  {outcome.state:<8}{outcome.subject:<10}{outcome}")
            failures += outcome.state == "FAILED"
    if failures:
        raise StageError(f"{failures} check(s) failed, so a job cannot run here as it is.")
    say("A job can run here.")


def _run_checks(settings: DoctorSettings) -> Iterator[tuple[str, list[Diagnosis]]]:
    with contextlib.ExitStack() as stack:
        on_driver = [_check_tracking(settings)]
        scratch = None
        try:
            scratch = stack.enter_context(_scratch(settings.out))
        except (OSError, InputError) as error:
            remedy = "Check --out, and this user's or role's right to write there."
            on_driver.append(
                Diagnosis.failed("storage", f"--out cannot be written ({error})", remedy)
            )
        try:
            plan = stack.enter_context(session(settings.resources))
        except (OSError, InputError, RuntimeError, ValueError) as error:
            remedy = "" if isinstance(error, InputError) else "Check RAY_ADDRESS and `ray status`."
            yield "The driver", [*on_driver, Diagnosis.failed("Ray", cause_of(error), remedy)]
            return
        yield "The driver", [*on_driver, Diagnosis("Ray", f"stages run {plan}")]
        preflight.wait_for_a_slot(plan, say)
        idle.release()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for checks in [_NodeChecks(nodes, plan.gpu, scratch) for nodes in _kinds_of_node()]:
            yield checks.title, checks.outcome(deadline)


def _check_tracking(settings: DoctorSettings) -> Diagnosis:
    try:
        return Diagnosis("tracking", reach_server(settings.tracking))
    except InputError as error:
        return Diagnosis.failed("tracking", str(error), "")


@contextlib.contextmanager
def _scratch(out: str | None) -> Iterator[Location]:
    """Make a folder in `out`, or in its nearest parent on a disk, so that nothing is left."""
    where = Location.of(out or tempfile.gettempdir())
    while not (where.scheme or where.exists()):
        where = where.parent
    with preflight.scratch_in(where) as scratch:
        yield scratch


def _kinds_of_node() -> list[list[dict[str, Any]]]:
    kinds: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for node in nodes_up():
        resources = node["Resources"]
        accelerators = (name for name in resources if name.startswith("accelerator_type"))
        kind = resources.get("CPU"), resources.get("GPU"), *accelerators
        kinds.setdefault(kind, []).append(node)
    return list(kinds.values())


class _NodeChecks:
    """The checks of one kind of node. They start at once, beside the other kinds'."""

    def __init__(self, nodes: list[dict[str, Any]], gpu: bool, scratch: Location | None) -> None:
        self.cpus = int(nodes[0]["Resources"].get("CPU", 0))
        self.gpus = min(self.cpus, int(nodes[0]["Resources"].get("GPU", 0))) if gpu else 0
        self.title = f"{len(nodes)} node(s) with {self.cpus} CPU(s) and {self.gpus} GPU(s)"
        self.nodes = nodes[:_NODES_OF_A_KIND]
        self.scratch = scratch
        self.outcomes: list[Diagnosis] = []
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def outcome(self, deadline: float) -> list[Diagnosis]:
        self.thread.join(max(0, deadline - time.monotonic()))
        if not self.thread.is_alive():
            return self.outcomes
        problem = f"no answer in {_PATIENCE_SECONDS} seconds"
        remedy = f"Another job may hold the node: see `ray status`. {_TRAINING_REMEDY}"
        return [*self.outcomes, Diagnosis.failed("training", problem, remedy)]

    def _run(self) -> None:
        node = self.nodes[0]
        check_gpu = diagnoses.gpu if self.gpus else diagnoses.unused_gpu
        try:
            pending = preflight.start_diagnoses(
                node, self.scratch, more=[check_gpu], gpus=min(1, self.gpus)
            )
            results = preflight.await_diagnoses(node, pending)
            self.outcomes = [
                result for result in results if self.scratch or result.subject != "storage"
            ]
            if self.cpus and self.scratch and all(result.state != "FAILED" for result in results):
                self.outcomes.append(self._train(self.scratch))
        except Exception as error:
            self.outcomes.append(Diagnosis.failed("training", cause_of(error), _TRAINING_REMEDY))

    def _train(self, scratch: Location) -> Diagnosis:
        stage = _TestStep(scratch, "doctor", {"node": self.nodes[0]["NodeID"]})
        stage.label_selector = preflight.on_nodes(self.nodes)
        workers = self.gpus * len(self.nodes) or 1
        stage.execute(Plan(1, workers, threads=1, gpu=bool(self.gpus)))
        shared = f", and an all-reduce among {workers} GPUs" if workers > 1 else ""
        return Diagnosis("training", f"a step in {stage.result.precision}{shared}")


@dataclass(frozen=True, kw_only=True)
class _StepResult(History):
    precision: str


class _TestStep(TrainingStage[_StepResult]):
    """One training step and a checkpoint, under Ray Train as for any network."""

    kind = "doctor"
    max_failures = 0

    def run(self, plan: Plan) -> _StepResult:
        return self.fit(plan, _train_one_step)


def _train_one_step(worker: Worker) -> _StepResult:
    from univ_ray.models.devices import has_bf16
    from univ_ray.models.network import Network
    from univ_ray.training.image_trainer import ImageTrainer
    from univ_ray.training.losses import Task
    from univ_ray.training.parallel import all_gather

    network = Network(NetworkSpec(backbone="small", view=View(32, 32), neck=16))
    trainer = ImageTrainer(network, Task([2], 0), TrainSettings(), 1, worker.device)
    pixels = np.random.default_rng(worker.rank).integers(256, size=(8, 40, 40, 3), dtype=np.uint8)
    files = np.array([as_jpeg(image) for image in pixels], object)  # as a large source is stored
    labels = np.arange(8)[:, None] % 2
    (loss,) = trainer.train_on([(files, labels)])
    worker.log(epoch=1, loss=loss)
    worker.checkpoint(trainer.checkpoint)
    total = sum(weight.double().sum().item() for weight in network.parameters())
    if len(set(all_gather(total))) > 1:
        raise StageError("the workers' weights differ after an all-reduce")
    automatic = "bf16" if has_bf16(worker.device) else "fp32"
    return _StepResult(precision=automatic if trainer.precision == "auto" else trainer.precision)
