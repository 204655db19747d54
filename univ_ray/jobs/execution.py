"""Running a job's stages while the terminal and MLflow watch."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.jobs import facts
from univ_ray.jobs.comparison import stage_store
from univ_ray.jobs.settings import JobSettings
from univ_ray.runtime.cluster import WAITING_NOTE_SECONDS, plan_on_cluster, shortfall
from univ_ray.runtime.plan import ON_THE_DRIVER, Demand, Plan
from univ_ray.runtime.preflight import check_cluster
from univ_ray.runtime.repair import discard_damaged
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.session import intended, session
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.storage import Location
from univ_ray.terminal import Progress, duration, print_table, say
from univ_ray.tracking.runs import Tracker
from univ_ray.training.stage import Train


def execute(stages: Sequence[Stage], settings: JobSettings, tracker: Tracker) -> None:
    with Executor(settings, tracker) as executor:
        pending = executor.pending(stages)
        executor.note(f"{len(pending)} stages to run, {len(stages) - len(pending)} reused")
        executor.run(stages)


class Executor(contextlib.ExitStack):
    """Runs one batch of stages after another. Ray starts when the first one needs it."""

    def __init__(self, settings: JobSettings, tracker: Tracker) -> None:
        super().__init__()
        self.settings = settings
        self.tracker = tracker
        self.progress = self.enter_context(Progress())
        self.note = self.progress.note
        self._checked: set[str] = set()
        self._logged: set[str] = set()
        self._announced: set[str] = set()
        self._is_up = False

    def pending(self, stages: Sequence[Stage]) -> list[Stage]:
        """List the stages that have yet to run, the damaged ones among them."""
        for note in discard_damaged(stages, self._checked):
            self.note(note)
        return [stage for stage in stages if not stage.done]

    def start(self) -> None:
        if not self._is_up:
            self.plan(Demand())

    def plan(self, demand: Demand, reads: Sequence[Location] = ()) -> Plan:
        """Plan for the demand, on nodes that can reach the store and `reads`."""
        if self._is_up:
            plan = plan_on_cluster(demand, self.settings.resources)
        else:
            plan = self.enter_context(session(self.settings.resources, demand))
            self.note(f"Ray is up; stages run {plan}")
        if reads or not self._is_up:
            check_cluster(stage_store(self.settings), reads, plan, self.note)
        self._is_up = True
        return plan

    def run(
        self, stages: Sequence[Stage], lanes: int | None = None, deadline: float | None = None
    ) -> None:
        """Run the pending stages. Ingest is first, so that bad data is refused before any training.

        `stages` is in the order that `with_needs` gives.
        """
        ingests = [stage for stage in stages if isinstance(stage, Ingest)]
        pending = self.pending(stages)
        watcher = _Watcher(pending, self.progress, self.tracker, self._announced)
        for stage in stages:
            if isinstance(stage, TrainingStage) and stage.done and stage.key not in self._logged:
                watcher.log_curve(stage)
            self._logged.add(stage.key)
        for stage in pending:
            if stage.on_driver:
                stage.execute(ON_THE_DRIVER)
        if pending := [stage for stage in pending if not stage.on_driver]:
            demand = demand_of(pending)
            reads = [where for stage in pending for where in stage.reads]
            plan = self.plan(replace(demand, lanes=lanes or demand.lanes), reads)
            plan = replace(plan, deadline=deadline)
        for batch in (ingests, stages):
            pa.default_memory_pool().release_unused()  # Long listings leave much behind.
            for running in run_stages(batch, plan) if pending else ():
                watcher.update(running, plan)
            if batch is ingests:
                for ingest in ingests:
                    ingest.check(self.settings.max_unreadable)


def preview(stages: Sequence[Stage], settings: JobSettings) -> None:
    """Print what `execute` would do."""
    pending = [stage for stage in stages if not stage.done]
    rows = [("cached" if s.done else "to run", s.kind, s.label, s.key) for s in stages]
    print_table(["state", "stage", "of", "key"], rows, text_columns=4)
    say(f"{len(pending)} to run and {len(stages) - len(pending)} cached in {stage_store(settings)}")
    if pending:
        say(f"Resources: {intended(settings.resources, demand_of(pending))[1]}")


def demand_of(pending: Sequence[Stage]) -> Demand:
    """Ask for a lane for each network, with its FSFT counted in; if none trains, for each stage."""
    keys = {stage.key for stage in pending}
    later = {s.key for s in pending if isinstance(s, Train) and s.start and s.start.key in keys}
    chains = [s for s in pending if isinstance(s, TrainingStage) and s.key not in later]
    on_lanes = [s for s in pending if not (isinstance(s, Ingest) or s.on_driver)]
    leading: Sequence[Stage] = chains or on_lanes
    workers = max((stage.max_workers for stage in leading), default=1)
    return Demand(len(leading), workers, any(stage.uses_gpu for stage in pending))


class _Watcher:
    def __init__(
        self, pending: Sequence[Stage], progress: Progress, tracker: Tracker, announced: set[str]
    ) -> None:
        self.announced = announced
        self.progress = progress
        self.tracker = tracker
        self.total = sum(stage.cost for stage in pending) or 1
        self.spent = 0.0
        self.running: list[Stage] = []
        self.nodes_checked = time.monotonic()

    def update(self, running: list[Stage], plan: Plan) -> None:
        if time.monotonic() - self.nodes_checked > WAITING_NOTE_SECONDS:
            self.nodes_checked = time.monotonic()
            if waiting := shortfall(plan, sum(not isinstance(s, Ingest) for s in running)):
                self.progress.note(waiting)
        for stage in self.running:
            if stage not in running:
                self.spent += stage.cost
                self._announce(stage)
        self.running = running
        for stage in running:
            while stage.notes:
                self.progress.note(f"{stage.kind} {stage.label}: {stage.notes.pop(0)}")
            if isinstance(stage, TrainingStage) and stage.curve:
                self.log_curve(stage, finished=False)
        overall = (self.spent + sum(stage.cost * stage.fraction for stage in running)) / self.total
        self.progress.show(overall, [(f"{s.kind} {s.label}", s.fraction) for s in running])

    def log_curve(self, stage: TrainingStage, finished: bool = True) -> None:
        if finished:
            stage.refresh()
        name = f"train {stage.label}"
        status = "FINISHED" if finished else None
        self.tracker.log_curve(stage.key, name, stage.parameters(), stage.curve, status)

    def _announce(self, stage: Stage) -> None:
        if isinstance(stage, Ingest) and stage.samples.fingerprint not in self.announced:
            self.announced.add(stage.samples.fingerprint)  # Each input size has an ingest.
            data = facts.of_data(stage, "")
            skipped = f", {len(data.skipped):,} skipped (skipped.csv will list them)"
            skipped *= bool(data.skipped)
            classes = f" in {data.classes:,} classes" * bool(data.classes)
            counts = f"{stage.rows():,} images{classes}{skipped}."
            self.progress.note(" ".join([f"{stage.label}: {counts}", *data.notes, *data.warnings]))
        if isinstance(stage, TrainingStage):
            self.log_curve(stage)
        if isinstance(stage, Train):
            network = facts.of_network(stage)
            self.progress.note(
                f"trained {network.name} in {duration(network.seconds)}: "
                f"{network.top1:.1f}% top-1 on {network.classes:,} classes"
            )
