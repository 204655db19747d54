"""What every stage that trains shares: a `TorchTrainer`, checkpoints, and a live curve."""

import functools
import tempfile
from typing import Any, TypeVar

from univ_ray.errors import InputError, StageError, cause_of, is_out_of_gpu_memory
from univ_ray.runtime.cluster import is_private
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import release_gpus, run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.worker import PROGRESS_FILE, History, Work, work_alone, work_in_trainer

H = TypeVar("H", bound=History, covariant=True)
_RAY_RUN = "checkpoints"
# glibc otherwise returns each step's activations to the kernel and faults them in again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**27),  # Only this keeps a thread's heaps, and Ray trains in a thread.
}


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
        (self.folder / _RAY_RUN).remove_dir()

    def fit(self, plan: Plan, work: Work) -> H:
        """Run `work` on each of the lane's workers; if one is lost, again from the checkpoint.

        Ray Train's own retries count all failures of a run together, and also repeat those
        that must recur, such as a loss that is not finite.
        """
        from ray.train import TrainingFailedError

        failures = 0
        reached = self._checkpoints()
        while True:
            try:
                self._fit_once(plan, work)
                return self._parsed((self.folder / PROGRESS_FILE).read_json())
            except TrainingFailedError as error:
                causes = [*getattr(error, "worker_failures", {}).values(), error]
                for cause in filter(_must_recur, causes):
                    raise cause from None
                before, reached = reached, self._checkpoints()
                failures = 1 if reached != before else failures + 1
                if failures == self.attempts:
                    raise StageError(f"{cause_of(causes[0])} ({failures} attempt(s))") from error
                self.notes.append(f"{_what_happened(causes)}; resuming from the last checkpoint")

    def _checkpoints(self) -> list[Any]:
        """Read Ray's records of the run, whatever it calls them. One that is cut short is None."""
        run = self.folder / _RAY_RUN
        files = run.children() if run.is_dir() else []
        return [file.read_json() for file in files if file.name.endswith(".json")]

    def _fit_once(self, plan: Plan, work: Work) -> None:
        from ray import train
        from ray.train.torch import TorchTrainer

        from univ_ray.runtime.backend import UnconnectedWorkers

        # Ray cannot resume from a list of checkpoints that a kill cut short.
        if None in self._checkpoints():
            self.tidy()
        release_gpus()
        private = is_private()
        resources = {"CPU": plan.booked_cpus} | ({"GPU": 1} if plan.gpu else {})
        with tempfile.TemporaryDirectory() as scratch:
            rendezvous = f"file://{scratch}/rendezvous" if private else None
            TorchTrainer(
                functools.partial(work_in_trainer, work, plan, self.folder, rendezvous),
                torch_config=UnconnectedWorkers() if private else None,
                scaling_config=train.ScalingConfig(
                    num_workers=plan.workers,
                    use_gpu=plan.gpu,
                    label_selector=self.placement,
                    resources_per_worker=resources,
                ),
                run_config=train.RunConfig(
                    name=_RAY_RUN,
                    storage_path=self.folder.path,
                    storage_filesystem=self.folder.fs,
                    checkpoint_config=train.CheckpointConfig(num_to_keep=1),
                    worker_runtime_env={"env_vars": KEEP_FREED_MEMORY},
                ),
            ).fit()

    def fit_briefly(self, plan: Plan, work: Work) -> H:
        """Run in one task with no checkpoints, for work that is shorter than a trainer's start."""
        run_remotely(plan, work_alone, work, plan, self.folder)
        return self._parsed((self.folder / PROGRESS_FILE).read_json())


def _must_recur(error: BaseException) -> bool:
    is_full = is_out_of_gpu_memory(error) or "No space left" in str(error)
    return is_full or isinstance(error, InputError | StageError)


def _what_happened(causes: list[BaseException]) -> str:
    """Describe a failure. Ray's own error stands for a worker that could not give one."""
    if any(type(cause).__module__.startswith("ray.") for cause in causes[:-1] or causes):
        return "a worker was lost"
    return f"a worker failed ({cause_of(causes[0])})"
