"""What every stage that trains shares: a worker group, retries, and a live curve."""

from functools import partial
from typing import Any, TypeVar

from univ_ray.errors import InputError, StageError, cause_of, is_out_of_gpu_memory
from univ_ray.runtime.groups import Shape, causes_of, group_for, was_lost
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.worker import (
    CHECKPOINTS,
    PROGRESS_FILE,
    History,
    Work,
    last_checkpoint,
    work_alone,
    work_in_group,
)

H = TypeVar("H", bound=History, covariant=True)


class TrainingStage(Stage[H]):
    """A stage that trains. Its result is its history, with the fields that its work returns."""

    resumes = True
    uses_gpu = True
    outlived_by: tuple[str, ...] = ()  # kinds of stage that stay valid if it has to run again
    attempts = 4  # in a row that reach no new checkpoint
    placement: dict[str, str] | None = None  # a selector of nodes, by their labels
    epochs: int
    curve: tuple[dict[str, float], ...] = ()

    def parameters(self) -> dict[str, Any]:
        """Return what MLflow shows beside the curve."""
        raise NotImplementedError

    def refresh(self) -> None:
        if curve := (self.result if self.done else History.read(self.folder)).curve:
            self.curve = tuple(curve)
            self.fraction = curve[-1]["epoch"] / self.epochs

    def tidy(self) -> None:
        (self.folder / CHECKPOINTS).remove_dir()

    def fit(self, plan: Plan, work: Work) -> H:
        """Run `work` on each of the lane's workers; if one is lost, again from the checkpoint.

        Ray Train's own retries count all failures of a run together, and also repeat those
        that must recur, such as a loss that is not finite.
        """
        from ray.train import TrainingFailedError

        failures = 0
        reached = last_checkpoint(self.folder)
        while True:
            try:
                group = group_for(Shape.of(plan, self.placement), self.store)
                group.call(partial(work_in_group, work, plan, self.folder))
                return self._parsed((self.folder / PROGRESS_FILE).read_json())
            except TrainingFailedError as error:
                causes = causes_of(error)
                for cause in filter(_must_recur, causes):
                    raise cause from None
                before, reached = reached, last_checkpoint(self.folder)
                failures = 1 if reached != before else failures + 1
                if failures == self.attempts:
                    raise StageError(f"{cause_of(causes[0])} ({failures} attempt(s))") from error
                what = "was lost" if was_lost(error) else f"failed ({cause_of(causes[0])})"
                self.notes.append(f"a worker {what}; resuming from the last checkpoint")

    def fit_briefly(self, plan: Plan, work: Work) -> H:
        """Run in one task with no checkpoints, for work that is shorter than a trainer's start."""
        run_remotely(plan, work_alone, work, plan, self.folder)
        return self._parsed((self.folder / PROGRESS_FILE).read_json())


def _must_recur(error: BaseException) -> bool:
    is_full = is_out_of_gpu_memory(error) or "No space left" in str(error)
    return is_full or isinstance(error, InputError | StageError)
