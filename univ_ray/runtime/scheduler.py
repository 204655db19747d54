"""Running stages side by side, as their inputs become ready and slots become free."""

import contextlib
import queue
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, cast

from univ_ray.errors import InputError, OutOfTime, StageError, cause_of, is_out_of_gpu_memory
from univ_ray.runtime.cancellation import cancelled_by, seconds_to_stop
from univ_ray.runtime.locks import Busy, retry_seconds
from univ_ray.runtime.plan import POOL_COST, Plan
from univ_ray.runtime.stages import BUSY_NOTE, Stage
from univ_ray.runtime.training import TrainingStage, execute_chain

_TICK_SECONDS = 1.0


def run_stages(stages: Sequence[Stage], plan: Plan) -> Generator[list[Stage], None, None]:
    """Run the stages that are not done. Yield the running ones on each change, and every second.

    `stages` must be in dependency order. The caller's thread does all the reporting,
    which keeps MLflow to one writer. If a stage fails, or the caller is interrupted or closes the
    generator, the running stages are stopped first.
    """
    scheduler = _Scheduler(stages, plan)
    try:
        while scheduler.unfinished:
            while slot := scheduler.fill_a_slot():
                if plan.in_process:  # In this thread, where Ctrl-C reaches it.
                    yield scheduler.running
                    scheduler.execute(slot)
                else:
                    scheduler.execute_in_background(slot)
            for stage in scheduler.running:
                with contextlib.suppress(OSError):  # A bucket may be out of reach for a moment.
                    stage.refresh()
            yield scheduler.running
            scheduler.wait_for_a_stage()
        yield []
    finally:
        scheduler.stop()


def slot_for(stage: Stage, plan: Plan, in_use: Sequence[Plan]) -> Plan:
    """Return the plan for one stage: the workers of a slot that it can use, and any spare GPU."""
    has_spare = sum(slot.workers > plan.workers for slot in in_use) < plan.spare
    workers = min(stage.max_workers, plan.workers + has_spare)
    return replace(plan, slots=1, workers=workers, gpu=plan.gpu and stage.uses_gpu, spare=0)


@dataclass(eq=False)
class _Slot:
    """A slot in use. Its first stage is running, and any others follow in the same trainer."""

    stages: list[Stage]
    plan: Plan


class _Scheduler:
    def __init__(self, stages: Sequence[Stage], plan: Plan) -> None:
        self.plan = plan
        self.unfinished = {
            stage.key: stage for stage in _most_urgent_first([s for s in stages if not s.done])
        }
        self._slots: list[_Slot] = []
        self._threads: list[threading.Thread] = []
        self._ended: queue.Queue[tuple[_Slot, BaseException | None]] = queue.Queue()
        self._cancel = threading.Event()
        self._retry_at: dict[Stage, float] = {}  # for the stages that another job was running

    @property
    def running(self) -> list[Stage]:
        return [slot.stages[0] for slot in self._slots]

    def fill_a_slot(self) -> _Slot | None:
        """Give a free slot to the most urgent stage that is ready, if there are both."""
        if len(self._slots) == self.plan.slots:
            return None
        taken = {stage for slot in self._slots for stage in slot.stages}
        now = time.monotonic()
        waiting = [
            stage
            for stage in self.unfinished.values()
            if stage not in taken and self._retry_at.get(stage, now) <= now
        ]
        first = next((stage for stage in waiting if not self._unfinished_needs(stage)), None)
        if first is None:
            return None
        in_use = [slot.plan for slot in self._slots]
        plan = slot_for(first, self.plan, in_use)
        stages = [first]
        if isinstance(first, TrainingStage) and first.can_share_trainer(plan):
            trainings = [
                stage
                for stage in waiting
                if isinstance(stage, TrainingStage) and stage.can_share_trainer(plan)
                if slot_for(stage, self.plan, in_use) == plan
            ]
            stages = self._chain(first, trainings)
        self._slots.append(_Slot(stages, plan))
        return self._slots[-1]

    def _chain(self, first: Stage, trainings: Sequence[TrainingStage]) -> list[Stage]:
        """Choose the trainings that one trainer runs in a row, since a trainer is slow to start.

        They are `first` and those that continue it. If more trainings are ready than there are
        slots, this slot also takes its share of the short ones.
        """
        chain = self._with_continuations(first, trainings)
        ready = [stage for stage in trainings if not self._unfinished_needs(stage)]
        stride = self.plan.slots - sum(isinstance(s, TrainingStage) for s in self.running)
        added_cost = 0.0
        for stage in ready[stride::stride]:
            more = self._with_continuations(stage, trainings)
            added_cost += sum(training.cost for training in more)
            if added_cost > POOL_COST:  # Longer ones are better left to whichever slot frees first.
                break
            chain += more
        return chain

    def _with_continuations(self, first: Stage, trainings: Sequence[TrainingStage]) -> list[Stage]:
        for stage in trainings:
            continues_it = stage.continues and stage.continues.key == first.key
            if continues_it and self._unfinished_needs(stage) == {first.key}:
                return [first, *self._with_continuations(stage, trainings)]
        return [first]

    def _unfinished_needs(self, stage: Stage) -> set[str]:
        """Also look behind the views: one stays done while a damaged input of it runs again."""
        keys = {need.key for need in stage.needs if need.key in self.unfinished}
        return keys.union(*(self._unfinished_needs(need) for need in stage.needs if need.is_view))

    def execute_in_background(self, slot: _Slot) -> None:
        # A daemon, so that a second Ctrl-C ends the job at once.
        thread = threading.Thread(target=self.execute, args=[slot], daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def execute(self, slot: _Slot) -> None:
        """Run a slot's stages, and report the end of each."""
        try:
            with cancelled_by(self._cancel):
                slot.plan.check_time()
                for _ in _execute(list(slot.stages), slot.plan):
                    self._ended.put((slot, None))
        except BaseException as error:
            self._ended.put((slot, error))

    def wait_for_a_stage(self) -> None:
        """Wait up to a second for a stage to end, and raise its error if it failed."""
        try:
            slot, error = self._ended.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        if slot not in self._slots:  # Its stages are done; only the trainer's shutdown failed.
            return
        stage = slot.stages.pop(0)
        if error is None:
            del self.unfinished[stage.key]
        elif isinstance(error, Busy):
            if stage not in self._retry_at:
                stage.notes.append(BUSY_NOTE)
            self._retry_at[stage] = time.monotonic() + _TICK_SECONDS + retry_seconds(stage.store)
        else:
            if isinstance(error, OutOfTime):
                # The others give up by themselves, and what is nearly done is worth having.
                for thread in self._threads:
                    thread.join()
            _raise_failure(stage, error)
        if error or not slot.stages:
            self._slots.remove(slot)

    def stop(self) -> None:
        """Cancel the stages that are running, and wait until they and all trainers have ended."""
        self._cancel.set()
        deadline = time.monotonic() + seconds_to_stop()
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


def _execute(stages: list[Stage], plan: Plan) -> Iterator[None]:
    """Run one stage, or a chain of trainings. Yield once for each stage."""
    if len(stages) > 1:
        yield from execute_chain(cast(list[TrainingStage], stages), plan)
        return
    with stages[0].lock():
        stages[0].execute_locked(plan)
    yield


def _raise_failure(stage: Stage, error: BaseException) -> NoReturn:
    if isinstance(error, InputError | OutOfTime) or not isinstance(error, Exception):
        raise error
    if is_out_of_gpu_memory(error):
        text = f"{stage.kind} {stage.label} ran out of GPU memory. {stage.memory_remedy}"
        raise StageError(text) from error
    raise StageError(f"{stage.kind} {stage.label} failed: {cause_of(error)}") from error


def _most_urgent_first(stages: list[Stage]) -> list[Stage]:
    """Sort by the costliest path from each stage to the job's end (the critical path first)."""
    path_cost: dict[str, float] = {}
    for stage in reversed(stages):
        path_cost[stage.key] = path_cost.get(stage.key, 0) + stage.cost
        for need in stage.needs:
            path_cost[need.key] = max(path_cost.get(need.key, 0), path_cost[stage.key])
    return sorted(stages, key=lambda stage: -path_cost[stage.key])
