"""Running a job's stages while the terminal and MLflow watch."""

import contextlib
import time
from collections.abc import Sequence

import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.jobs import facts
from univ_ray.jobs.comparison import stage_store
from univ_ray.jobs.settings import JobSettings
from univ_ray.runtime.cluster import WAITING_NOTE_SECONDS, shortfall
from univ_ray.runtime.plan import ON_THE_DRIVER, Demand, Plan
from univ_ray.runtime.preflight import check_cluster
from univ_ray.runtime.repair import discard_damaged
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.session import intended, session
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.terminal import Progress, duration, print_table, say
from univ_ray.tracking.runs import Tracker
from univ_ray.training.stage import Train


def execute(stages: Sequence[Stage], settings: JobSettings, tracker: Tracker) -> None:
    """Run the pending stages. Ingest is first, so that bad data is refused before any training."""
    ingests = [stage for stage in stages if isinstance(stage, Ingest)]
    with Progress() as progress, contextlib.ExitStack() as stack:
        for note in discard_damaged(stages):
            progress.note(note)
        pending = [stage for stage in stages if not stage.done]
        watcher = _Watcher(pending, progress, tracker)
        progress.note(f"{len(pending)} stages to run, {len(stages) - len(pending)} reused")
        for stage in stages:
            if isinstance(stage, TrainingStage) and stage.done:
                watcher.log_curve(stage)
        for stage in pending:
            if stage.on_driver:
                stage.execute(ON_THE_DRIVER)
        if pending := [stage for stage in pending if not stage.on_driver]:
            plan = stack.enter_context(session(settings.resources, demand_of(pending)))
            progress.note(f"Ray is up; stages run {plan}")
            read = [where for stage in pending for where in stage.reads]
            check_cluster(stage_store(settings), read, plan, progress.note)
        for batch in (ingests, stages):
            pa.default_memory_pool().release_unused()  # Long listings leave much behind.
            for running in run_stages(batch, plan) if pending else ():
                watcher.update(running, plan)
            if batch is ingests:
                for ingest in ingests:
                    ingest.check(settings.max_unreadable)


def preview(stages: Sequence[Stage], settings: JobSettings) -> None:
    """Print what `execute` would do."""
    pending = [stage for stage in stages if not stage.done]
    rows = [("cached" if s.done else "to run", s.kind, s.label, s.key) for s in stages]
    print_table(["state", "stage", "of", "key"], rows, text_columns=4)
    say(f"{len(pending)} to run and {len(stages) - len(pending)} cached in {stage_store(settings)}")
    if pending:
        say(f"Resources: {intended(settings.resources, demand_of(pending))}")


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
    def __init__(self, pending: Sequence[Stage], progress: Progress, tracker: Tracker) -> None:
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
        if isinstance(stage, Ingest):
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
