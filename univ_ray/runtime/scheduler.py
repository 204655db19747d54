"""Running stages side by side, as their inputs become ready and lanes become free."""

import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from univ_ray.errors import InputError, OutOfTime, StageError, cause_of, is_out_of_gpu_memory
from univ_ray.runtime.leases import Leases
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import Stage

_TICK_SECONDS = 1.0


def run_stages(
    stages: Sequence[Stage], plan: Plan, leases: Leases | None = None
) -> Iterator[list[Stage]]:
    """Run the stages that are not done. Yield the running ones on each change, and every second.

    `stages` is in the order that `with_needs` gives. The caller's thread does all the reporting,
    which keeps MLflow to one writer.
    """
    waiting = _most_urgent_first([stage for stage in stages if not stage.done])
    unfinished = {stage.key for stage in waiting}
    running: dict[Stage, Plan] = {}
    ended: queue.Queue[tuple[Stage, BaseException | None]] = queue.Queue()

    def execute(stage: Stage, lane: Plan) -> None:
        try:
            lane.check_time()
            stage.execute(lane)
            ended.put((stage, None))
        except BaseException as error:
            ended.put((stage, error))

    while unfinished:
        ready = [s for s in waiting if unfinished.isdisjoint(need.key for need in s.needs)]
        if leases:
            held = leases.hold([stage.key for stage in (*running, *ready)], plan.lanes)
            ready = [stage for stage in ready if stage.key in held]
        for stage in ready[: plan.lanes - len(running)]:
            waiting.remove(stage)
            running[stage] = lane = lane_for(stage, plan, list(running.values()))
            if plan.in_process:  # In this thread, where Ctrl-C reaches it.
                yield [stage]
                execute(stage, lane)
            else:  # A daemon, so that Ctrl-C does not wait for a trainer.
                threading.Thread(target=execute, args=(stage, lane), daemon=True).start()
        for stage in running:
            with contextlib.suppress(OSError):  # A failed look at progress must not end the work.
                stage.refresh()
        yield list(running)
        try:
            stage, error = ended.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            continue
        if isinstance(error, OutOfTime):
            for _ in range(len(running) - 1):  # The caller goes on, so no thread may be left.
                ended.get()
        if isinstance(error, InputError | OutOfTime | KeyboardInterrupt):
            raise error
        if error and is_out_of_gpu_memory(error):
            text = f"{stage.kind} {stage.label} ran out of GPU memory. {stage.memory_remedy}"
            raise StageError(text) from error
        if error:
            raise StageError(f"{stage.kind} {stage.label} failed: {cause_of(error)}") from error
        del running[stage]
        unfinished.remove(stage.key)
    yield []


def lane_for(stage: Stage, plan: Plan, in_use: Sequence[Plan]) -> Plan:
    """Give a stage what it can use of a lane, and a spare GPU if one is left."""
    has_spare = sum(lane.workers > plan.workers for lane in in_use) < plan.spare
    workers = min(stage.max_workers, plan.workers + has_spare)
    return replace(plan, lanes=1, workers=workers, gpu=plan.gpu and stage.uses_gpu, spare=0)


def _most_urgent_first(stages: list[Stage]) -> list[Stage]:
    """Sort by the cost of the longest chain behind each, so that no lane idles at the end."""
    behind: dict[str, float] = {}
    for stage in reversed(stages):
        behind[stage.key] = behind.get(stage.key, 0) + stage.cost
        for need in stage.needs:
            behind[need.key] = max(behind.get(need.key, 0), behind[stage.key])
    return sorted(stages, key=lambda stage: -behind[stage.key])
