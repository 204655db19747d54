"""What every stage that trains shares: its trainer, its checkpoints and a live curve."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from univ_ray.runtime.checkpoints import remove_checkpoints
from univ_ray.runtime.locks import Busy
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.worker import History, Work, train_alone

H = TypeVar("H", bound=History, covariant=True)


class TrainingStage(Stage[H]):
    """A stage that trains. Its result is its history, with the fields that its work returns.

    A subclass's `run` passes the workers' function to `fit`. If it also returns that function from
    `work`, the scheduler may run several such stages in one trainer, and then skips `run`.
    """

    resumes = True
    uses_gpu = True
    outlived_by: tuple[str, ...] = ()  # kinds of stage that stay valid if it has to run again
    max_failures = 10  # of one trainer. Ray Train does not count preemptions that were announced.
    label_selector: dict[str, str] | None = None  # of the nodes that may run it
    is_brief = False  # Whether it is too short to be worth a trainer's start, of about 12 seconds.
    is_elastic = False  # Whether it can go on with fewer workers, and take up more.
    epochs: int
    curve: tuple[dict[str, float], ...] = ()

    @property
    def continues(self) -> TrainingStage | None:
        """The training whose weights it starts from."""
        return None

    def work(self, plan: Plan) -> Work:
        """Return what each worker runs. This may be called before `continues` has run."""
        raise NotImplementedError

    def parameters(self) -> dict[str, Any]:
        """Return what MLflow shows beside the curve."""
        raise NotImplementedError

    def refresh(self) -> None:
        if curve := (self.result if self.done else History.read(self.folder)).curve:
            self.curve = tuple(curve)
            self.fraction = curve[-1].get("progress", curve[-1]["epoch"] / self.epochs)

    def tidy(self) -> None:
        remove_checkpoints(self.store, self.key)
        if self.continues:  # Its last checkpoint remains if the job was killed mid-chain.
            remove_checkpoints(self.store, self.continues.key)

    def needs_trainer(self, plan: Plan) -> bool:
        return not (plan.in_process or (self.is_brief and plan.workers == 1))

    def can_share_trainer(self, plan: Plan) -> bool:
        return type(self).work is not TrainingStage.work and self.needs_trainer(plan)

    def fit(self, plan: Plan, work: Work) -> H:
        """Run `work` on each of the plan's workers, from the stage's last checkpoint."""
        if not self.needs_trainer(plan):
            return self.fit_briefly(plan, work)
        from univ_ray.runtime.trainer import TrainerRun

        with TrainerRun(
            {self: work}, plan, self.max_failures, self.label_selector, self.is_elastic
        ) as run:
            return self._parse_result(run.wait_for(self))

    def fit_briefly(self, plan: Plan, work: Work) -> H:
        """Run `work` on one worker without Ray Train: in a task, or in this process."""
        result = run_remotely(plan, train_alone, work, plan, self.store, self.key, self.folder)
        return self._parse_result(result)


def execute_chain(chain: Sequence[TrainingStage], plan: Plan) -> Iterator[None]:
    """Run several trainings in one trainer. Yield once for each, as soon as it is done.

    Raises `Busy` at the first one that another job is running.
    """
    from univ_ray.runtime.trainer import TrainerRun

    with contextlib.ExitStack() as stack:
        locks = {}
        with contextlib.suppress(Busy):
            for stage in chain:
                lock = stack.enter_context(contextlib.ExitStack())
                lock.enter_context(stage.lock())
                locks[stage] = lock
        started = time.monotonic()
        stack.callback(_tidy_finished, chain)  # when the trainer has ended
        works: dict[Stage, Work] = {stage: stage.work(plan) for stage in locks if not stage.done}
        if works:
            first, is_elastic = chain[0], all(stage.is_elastic for stage in chain)
            run = TrainerRun(works, plan, first.max_failures, first.label_selector, is_elastic)
            stack.enter_context(run)
        for stage, lock in locks.items():
            if stage in works:
                stage.commit(stage._parse_result(run.wait_for(stage)), time.monotonic() - started)
                started = time.monotonic()
            lock.close()
            yield
    if len(locks) < len(chain):
        raise Busy


def _tidy_finished(chain: Sequence[TrainingStage]) -> None:
    for stage in chain:
        if stage.done:
            stage.tidy()
