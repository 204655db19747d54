"""The time that `fit` has: what is spent, what is left, and what further stages would take."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from univ_ray.data.ingest import Ingest
from univ_ray.evaluation.stage import Evaluation
from univ_ray.jobs.execution import Executor, without_ray
from univ_ray.models.features import Features, count_multiply_adds
from univ_ray.models.stages import Import
from univ_ray.portfolio.hardware import Hardware
from univ_ray.runtime import clock
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.runtime.training import TrainingStage
from univ_ray.training.stage import Train

# Stages run in phases, each of which is timed on its own. A phase has the stages of these kinds,
# with all that they need; a last phase has the rest. The journal stores the phases' names.
_PHASES = {
    "read": ("ingest",),
    "pass": ("pass",),
    "tune": ("top",),
    "stream": ("train",),
    "top": ("toppass", "features"),
}
_EXTRACTION, _STREAMING = "pass", "stream"
_RELATIVE_TO_EXTRACTION = {"tune": 1.25, "stream": 1.25, "top": 1.0}  # the time of one multiply-add
_PRIOR_SECONDS = 10  # of measurements, which weigh as much as the first estimate
_RAY_DATA_START_SECONDS, _GPU_WORKER_START_SECONDS, _TRAINER_START_SECONDS = 3, 8, 14
_SECONDS_AN_IMAGE = 0.002  # on one unit, to decode it and to store it and its features
_OVERRUN = 0.04  # A step that was estimated to fit may go over by this share of the budget.

Timings = dict[str, tuple[float, float]]  # by phase: the seconds estimated, and those measured


class _Phase(NamedTuple):
    name: str
    stages: list[Stage]  # with their needs, finished or not
    slots: int | None
    units: int  # the GPUs or cores that it can use
    work_seconds: float  # by the stages' own estimates
    start_seconds: float
    limit: float  # on its work's seconds, if its trainings shorten their schedules


class Budget:
    """The minutes of a fit, over all of its runs.

    It adds up the stages' own estimates of their time, and corrects them by how long the stages
    that it has run really took.
    """

    hardware: Hardware  # It is set once it has been measured, before the first estimate.

    def __init__(self, minutes: float, started: float) -> None:
        """`started` is when this run began, by `clock.now()`."""
        self.total = 60 * minutes
        self.timings: Timings = {}
        self.spent_elsewhere = 0.0  # seconds: in earlier runs, or those that a dry run imagines
        self._started = started
        self._assumed_done: set[str] = set()

    @property
    def spent(self) -> float:
        return self.spent_elsewhere + clock.now() - self._started

    @property
    def left(self) -> float:
        return self.total - self.spent

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Leave the time of this block out of the budget."""
        started = clock.now()
        try:
            yield
        finally:
            self._started += clock.now() - started

    def deadline(self, reserve: float) -> float:
        """Return the time at which work must stop, to leave `reserve` seconds for what follows."""
        return clock.now() + self.left + _OVERRUN * self.total - reserve

    def estimate(self, stages: Sequence[Stage], after: Sequence[Stage] = ()) -> float:
        """Estimate the seconds that the pending stages take, once those of `after` have run."""
        done = self._assumed_done | {stage.key for stage in in_dependency_order(after)}
        return sum(map(self._estimate_phase, self._phases(stages, done)))

    def estimate_without_training(self, stages: Sequence[Stage]) -> float:
        """Estimate the seconds of all but the steps of those fine-tunings that stream pixels."""
        phases = self._phases(stages, self._assumed_done)
        cut = (p._replace(limit=0) if p.name == _STREAMING else p for p in phases)
        return sum(map(self._estimate_phase, cut))

    def estimate_training(self, stage: Train, units: int | None = None) -> float:
        """Estimate the seconds of all of a streaming training's epochs, if it runs alone."""
        units = units or self.count_units(stage)
        work = count_multiply_adds(stage) / (self.hardware.rate * units)
        return self._slowdown(_STREAMING) * work

    def count_units(self, *stages: Stage) -> int:
        """Count the GPUs, or the cores, that these stages can use side by side."""
        if not self.hardware.gpu:
            return self.hardware.units
        return min(self.hardware.units, sum(stage.max_workers for stage in stages))

    def estimate_extraction(self, multiply_adds: float, images: int) -> float:
        """Estimate the seconds for the features of a model that has not been loaded yet."""
        an_image = multiply_adds / self.hardware.rate + _SECONDS_AN_IMAGE
        return self._slowdown(_EXTRACTION) * images * an_image / self.hardware.units

    def estimate_evaluations(self, stages: Sequence[Stage]) -> float:
        """Estimate the seconds of these evaluations alone, as if none had run."""
        units, rate = self.hardware.units, self.hardware.rate
        return self._slowdown("probe") * sum(s.estimate_seconds(units, rate) for s in stages)

    def run(
        self, executor: Executor, stages: Sequence[Stage], deadline: float | None = None
    ) -> None:
        """Run the pending stages, and time them. Past the deadline, raise `OutOfTime`."""
        executor.pending(in_dependency_order(stages))  # Damaged stages become pending.
        phases = list(self._phases(stages))
        for index, phase in enumerate(phases):
            if deadline and phase.name == _STREAMING:
                later = sum(map(self._estimate_phase, phases[index + 1 :]))
                for stage in phase.stages:
                    if isinstance(stage, Train):
                        stage.finish_by = deadline - _OVERRUN * self.total - later
            pending = [stage for stage in phase.stages if not (stage.done or stage.on_driver)]
            uses_ray = pending and not without_ray(pending, executor.settings)
            if uses_ray:
                executor.start()  # Ray's start is no measure of the machine's speed.
            started = clock.now()
            executor.run(phase.stages, phase.slots, deadline)
            seconds = max(0, clock.now() - started - phase.start_seconds)
            if uses_ray and (busy := _count_busy_seconds(pending, phase.units, self.hardware.gpu)):
                seconds = min(seconds, busy)  # Nor is a node's boot, or a process's start.
            estimated, measured = self.timings.get(phase.name, (0, 0))
            work = phase.work_seconds
            if phase.name == _STREAMING:  # It may have taken fewer steps than were planned.
                work = sum(s.estimate_seconds(phase.units, self.hardware.rate) for s in pending)
            self.timings[phase.name] = estimated + work, measured + seconds

    def assume_run(self, stages: Sequence[Stage], seconds: float) -> None:
        """For a dry run: count the stages as done, and the seconds as spent."""
        self._assumed_done |= {stage.key for stage in in_dependency_order(stages)}
        self.spent_elsewhere += seconds

    def _phases(self, stages: Sequence[Stage], done: Collection[str] = ()) -> Iterator[_Phase]:
        """Group the pending stages. Those with a key in `done` count as finished."""
        waiting = [
            stage for stage in in_dependency_order(stages) if not (stage.done or stage.key in done)
        ]
        for name, kinds in _PHASES.items():
            if leading := [stage for stage in waiting if _kind_of(stage) in kinds]:
                keys = {stage.key for stage in in_dependency_order(leading)}
                yield self._phase(name, leading, [stage for stage in waiting if stage.key in keys])
                waiting = [stage for stage in waiting if stage.key not in keys]
        if waiting:
            has_probes = any(isinstance(stage, Evaluation) for stage in waiting)
            yield self._phase("probe" if has_probes else "rate", waiting, waiting)

    def _phase(self, name: str, leading: list[Stage], pending: list[Stage]) -> _Phase:
        hardware = self.hardware
        units = hardware.units if name == "read" else self.count_units(*leading)
        seconds = sum(stage.estimate_seconds(units, hardware.rate) for stage in pending)
        slots = None
        if name in ("read", "pass", "top"):
            slots = min(len(leading), hardware.extraction_slots)
        start = 0
        if any(isinstance(stage, TrainingStage) and not stage.is_brief for stage in pending):
            start = _TRAINER_START_SECONDS
        elif any(isinstance(stage, Ingest) and not stage.is_small for stage in pending):
            start = _RAY_DATA_START_SECONDS
        elif hardware.gpu and name in ("pass", "top"):
            start = _GPU_WORKER_START_SECONDS
        limits = (s.recipe.seconds if isinstance(s, Train) else None for s in leading)
        at_a_time = min(len(leading), units) if hardware.gpu else 1
        limit = sum(seconds or math.inf for seconds in limits) / at_a_time
        return _Phase(name, in_dependency_order(leading), slots, units, seconds, start, limit)

    def _estimate_phase(self, phase: _Phase) -> float:
        work = phase.work_seconds * self._slowdown(phase.name)
        return phase.start_seconds + min(work, phase.limit)

    def _slowdown(self, phase: str) -> float:
        """Return measured over estimated time. Unmeasured network phases use extraction's ratio."""
        prior = 1.0
        if phase in _RELATIVE_TO_EXTRACTION:
            prior = _RELATIVE_TO_EXTRACTION[phase] * self._slowdown(_EXTRACTION)
        estimated, measured = self.timings.get(phase, (0, 0))
        return (measured + prior * _PRIOR_SECONDS) / (estimated + _PRIOR_SECONDS)


def _kind_of(stage: Stage) -> str:
    """Return its kind. An extraction is a `pass` if, and only if, its network is pretrained."""
    if not isinstance(stage, Features):
        return stage.kind
    if isinstance(stage.network, Import):
        return "pass"
    return "features" if stage.kind == "pass" else stage.kind


def _count_busy_seconds(stages: Sequence[Stage], units: int, on_gpus: bool) -> float:
    """Sum the time for which networks computed, by their workers' own clocks."""
    seconds = 0.0
    for stage in stages:
        if isinstance(stage, Features) and stage.result:
            seconds += stage.result.busy_seconds / units
        elif isinstance(stage, TrainingStage):
            seconds += stage.result.seconds * (stage.result.workers / units if on_gpus else 1)
    return seconds
