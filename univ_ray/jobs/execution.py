"""Running a job's stages while the terminal and MLflow watch."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from univ_ray.data.ingest import Ingest
from univ_ray.jobs.comparison import stage_store
from univ_ray.jobs.settings import JobSettings
from univ_ray.jobs.watcher import Watcher
from univ_ray.runtime.autoscaler import forget_answers
from univ_ray.runtime.cluster import plan_on_cluster
from univ_ray.runtime.plan import LARGE_COST, ON_THE_DRIVER, SMALL_COST, Demand, Plan
from univ_ray.runtime.preflight import check_cluster
from univ_ray.runtime.remote import warm_up
from univ_ray.runtime.repair import discard_damaged
from univ_ray.runtime.session import plan_in_process, preview_plan, session
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.storage import Location
from univ_ray.terminal import Progress, print_table, say
from univ_ray.tracking.runs import Tracker


def execute(stages: Sequence[Stage], settings: JobSettings, tracker: Tracker) -> None:
    """Run all of a job's stages."""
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
        self._said_in_process = False
        self._is_up = False
        self.callback(forget_answers)
        self._driver_plan = plan_in_process(settings.resources, gpu=False)

    def pending(self, stages: Sequence[Stage]) -> list[Stage]:
        """List the stages that have yet to run, the damaged ones among them."""
        for note in discard_damaged(stages, self._checked):
            self.note(note)
        return [stage for stage in stages if not stage.done]

    def start(self) -> None:
        """Start Ray, or join the cluster, if that has not happened yet."""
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
        self, stages: Sequence[Stage], slots: int | None = None, deadline: float | None = None
    ) -> None:
        """Run the pending stages. Ingest is first, so that bad data is refused before any training.

        `stages` is in the order that `in_dependency_order` gives.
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
        plan = ingest_plan = ON_THE_DRIVER
        if pending := [stage for stage in pending if not stage.on_driver]:
            plan = ingest_plan = replace(self._plan_for(pending, slots), deadline=deadline)
            if self._driver_plan and all(ingest.done or ingest.is_small for ingest in ingests):
                ingest_plan = self._driver_plan
                if not (plan.in_process or plan.gpu or all(ingest.done for ingest in ingests)):
                    warm_up(plan, _import_libraries)  # while the driver reads the images
        watcher.watch(ingests, ingest_plan)
        for ingest in ingests:
            ingest.check(self.settings.max_unreadable)
        watcher.watch(stages, plan)

    def _plan_for(self, pending: Sequence[Stage], slots: int | None) -> Plan:
        demand = demand_of(pending)
        if not self._is_up and (plan := without_ray(pending, self.settings)):
            if not self._said_in_process:
                self.note(f"stages run {plan}")
                self._said_in_process = True
            return plan
        reads = [where for stage in pending for where in stage.reads]
        return self.plan(replace(demand, slots=slots or demand.slots), reads)


def without_ray(pending: Sequence[Stage], settings: JobSettings) -> Plan | None:
    """Plan to run in this process, if Ray's start would be much of the job's time."""
    trainings = [stage for stage in pending if isinstance(stage, TrainingStage)]
    needs_trainer = not all(stage.is_brief for stage in trainings)
    reads_much = any(isinstance(stage, Ingest) and not stage.is_small for stage in pending)
    cost = sum(stage.cost for stage in pending if stage not in trainings)
    if needs_trainer or reads_much or cost > SMALL_COST:
        return None
    return plan_in_process(settings.resources, any(stage.uses_gpu for stage in pending))


def _import_libraries() -> None:
    """Import what feature extraction needs, which takes a new process several seconds."""
    import univ_ray.models.extractor  # noqa: F401


def preview(stages: Sequence[Stage], settings: JobSettings) -> None:
    """Print what `execute` would do."""
    pending = [stage for stage in stages if not stage.done]
    rows = [("cached" if s.done else "to run", s.kind, s.label, s.key) for s in stages]
    print_table(["state", "stage", "of", "key"], rows, text_columns=4)
    say(f"{len(pending)} to run and {len(stages) - len(pending)} cached in {stage_store(settings)}")
    if pending and (plan := without_ray(pending, settings)):
        say(f"Resources: {plan}")
    elif pending:
        say(f"Resources: {preview_plan(settings.resources, demand_of(pending))[1]}")


def demand_of(pending: Sequence[Stage]) -> Demand:
    """Ask for a slot for each network; if none trains, for each stage of the costliest step."""
    leading = _chain_heads(pending) or _costliest_step(pending)
    workers = max((stage.max_workers for stage in leading), default=1)
    # A training of a fixed size would wait for its last node, and stop whenever one is lost.
    can_grow = all(stage.is_elastic for stage in leading if isinstance(stage, TrainingStage))
    is_large = can_grow and sum(stage.cost for stage in leading) > LARGE_COST
    return Demand(len(leading), workers, any(stage.uses_gpu for stage in pending), is_large)


def _chain_heads(pending: Sequence[Stage]) -> list[Stage]:
    """List the trainings, without those that only continue another, as FSFT does."""
    keys = {stage.key for stage in pending}
    trainings = [stage for stage in pending if isinstance(stage, TrainingStage)]
    return [stage for stage in trainings if not (stage.continues and stage.continues.key in keys)]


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
