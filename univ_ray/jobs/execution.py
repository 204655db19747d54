"""Running a job's stages while the terminal and MLflow watch."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from univ_ray.data.ingest import Ingest
from univ_ray.jobs.comparison import stage_store
from univ_ray.jobs.settings import JobSettings
from univ_ray.jobs.watcher import Watcher
from univ_ray.runtime.cluster import plan_on_cluster
from univ_ray.runtime.groups import Shape, warm_up
from univ_ray.runtime.plan import ON_THE_DRIVER, SMALL_COST, Demand, Plan
from univ_ray.runtime.preflight import check_cluster
from univ_ray.runtime.repair import discard_damaged
from univ_ray.runtime.scheduler import lane_for
from univ_ray.runtime.session import in_process, intended, session
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.storage import Location
from univ_ray.terminal import Progress, print_table, say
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
        self._own_cores = in_process(settings.resources, gpu=False)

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
        watcher = Watcher(pending, self.progress, self.tracker, self._announced)
        for stage in stages:
            if isinstance(stage, TrainingStage) and stage.done and stage.key not in self._logged:
                watcher.log_curve(stage)
            self._logged.add(stage.key)
        for stage in pending:
            if stage.on_driver:
                stage.execute(ON_THE_DRIVER)
        plan = reading = ON_THE_DRIVER
        if pending := [stage for stage in pending if not stage.on_driver]:
            plan = reading = replace(self._plan_for(pending, lanes), deadline=deadline)
            if self._own_cores and all(ingest.done or ingest.is_small for ingest in ingests):
                reading = self._own_cores
                _warm_up(pending, plan)
        watcher.watch(ingests, reading)
        for ingest in ingests:
            ingest.check(self.settings.max_unreadable)
        watcher.watch(stages, plan)

    def _plan_for(self, pending: Sequence[Stage], lanes: int | None) -> Plan:
        demand = demand_of(pending)
        if not self._is_up and (plan := without_ray(pending, self.settings)):
            self.note(f"stages run {plan}")
            return plan
        reads = [where for stage in pending for where in stage.reads]
        return self.plan(replace(demand, lanes=lanes or demand.lanes), reads)


def without_ray(pending: Sequence[Stage], settings: JobSettings) -> Plan | None:
    """Plan to run in this process, if nothing trains and Ray's start would be much of the time."""
    trains = any(isinstance(stage, TrainingStage) for stage in pending)
    reads_much = any(isinstance(stage, Ingest) and not stage.is_small for stage in pending)
    if trains or reads_much or sum(stage.cost for stage in pending) > SMALL_COST:
        return None
    return in_process(settings.resources, any(stage.uses_gpu for stage in pending))


def _warm_up(pending: Sequence[Stage], plan: Plan) -> None:
    """Start the first networks' worker groups, while the driver still reads the images."""
    first = [stage for stage in _chains(pending) if isinstance(stage, Train)][: plan.lanes]
    if first and plan.workers == 1 and not plan.spare:
        warm_up(Shape.of(lane_for(first[0], plan, [])), first[0].store, len(first))


def preview(stages: Sequence[Stage], settings: JobSettings) -> None:
    """Print what `execute` would do."""
    pending = [stage for stage in stages if not stage.done]
    rows = [("cached" if s.done else "to run", s.kind, s.label, s.key) for s in stages]
    print_table(["state", "stage", "of", "key"], rows, text_columns=4)
    say(f"{len(pending)} to run and {len(stages) - len(pending)} cached in {stage_store(settings)}")
    if pending and (plan := without_ray(pending, settings)):
        say(f"Resources: {plan}")
    elif pending:
        say(f"Resources: {intended(settings.resources, demand_of(pending))[1]}")


def demand_of(pending: Sequence[Stage]) -> Demand:
    """Ask for a lane for each network; if none trains, for each stage of the costliest step."""
    leading = _chains(pending) or _costliest_step(pending)
    workers = max((stage.max_workers for stage in leading), default=1)
    return Demand(len(leading), workers, any(stage.uses_gpu for stage in pending))


def _chains(pending: Sequence[Stage]) -> list[Stage]:
    """List the trainings, without those that only continue another, as FSFT does."""
    keys = {stage.key for stage in pending}
    later = {s.key for s in pending if isinstance(s, Train) and s.start and s.start.key in keys}
    return [s for s in pending if isinstance(s, TrainingStage) and s.key not in later]


def _costliest_step(pending: Sequence[Stage]) -> list[Stage]:
    """Group the stages by how many must run before them. Those of a group can run side by side."""
    depths: dict[str, int] = {}
    steps: dict[int, list[Stage]] = {}
    for stage in pending:
        depths[stage.key] = max((depths.get(need.key, 0) for need in stage.needs), default=0)
        if not (isinstance(stage, Ingest) or stage.on_driver):
            depths[stage.key] += 1
            steps.setdefault(depths[stage.key], []).append(stage)
    return max(steps.values(), key=lambda step: sum(stage.cost for stage in step), default=[])
