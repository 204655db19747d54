"""Running a `TorchTrainer` in the background, and following it from the driver."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ray
from ray import train
from ray.train.torch import TorchTrainer

from univ_ray.errors import StageError, cause_of
from univ_ray.runtime import checkpoints, idle
from univ_ray.runtime.cancellation import PATIENCE_SECONDS
from univ_ray.runtime.cluster import is_private
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import WORKER_ENVIRONMENT
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.train_loop import (
    FAILURE_FILE,
    STARTS_FILE,
    STOP_FILE,
    EndHopelessRun,
    LoopbackConfig,
    Training,
    train_loop,
)
from univ_ray.runtime.worker import Work

_POLL_SECONDS = 0.5
RESIZE_SECONDS = 60.0  # how often an elastic training looks for more workers


class TrainerRun:
    """One `TorchTrainer`, which runs the given stages' work in order.

    It starts on entering the context. Leaving it stops what has not finished, and waits for that.
    An elastic one trains on as many of the plan's workers as the cluster has room for.
    """

    def __init__(
        self,
        works: Mapping[Stage, Work],
        plan: Plan,
        max_failures: int,
        label_selector: dict[str, str] | None,
        is_elastic: bool = False,
    ) -> None:
        self._stages: Sequence[Stage] = list(works)
        self._plan = plan
        self._max_failures = max_failures
        self._label_selector = label_selector
        self._is_elastic = is_elastic
        self._unfinished = {
            stage: Training(
                stage.key,
                stage.folder,
                ray.cloudpickle.dumps(work),
                checkpoints.last_checkpoint(stage.store, stage.key),
            )
            for stage, work in works.items()
        }
        self._starts = 1
        self._error: BaseException = RuntimeError("the trainer ended without a result")

    def __enter__(self) -> "TrainerRun":
        first = self._stages[0]
        title = f"{first.kind} {'+'.join(stage.label for stage in self._stages)}"
        self._run = checkpoints.open_run(first.store, title)
        idle.release()
        # In a thread, also because `fit` takes over Ctrl-C in the main one.
        self._thread = threading.Thread(target=self._fit, args=[self._trainer()], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            if self._unfinished and self._thread.is_alive():
                (self._run / STOP_FILE).write_bytes(b"")
            self._thread.join(PATIENCE_SECONDS)
            # A trainer that still waits for nodes will find the stop file when it has them.
            if not self._thread.is_alive():
                checkpoints.close_run(self._run)

    def wait_for(self, stage: Stage) -> dict[str, Any]:
        """Wait until a stage's work has finished, and return its result's fields."""
        file = self._unfinished[stage].result_in(self._run)
        while True:
            has_ended = not self._thread.is_alive()
            with contextlib.suppress(OSError):  # A bucket may be out of reach for a moment.
                self._note_restart(stage.notes.append)
                if result := file.read_json():
                    del self._unfinished[stage]
                    return result
            if has_ended:
                raise self._error
            self._plan.check_time()
            self._thread.join(_POLL_SECONDS)

    def _trainer(self) -> TorchTrainer:
        plan, run, private = self._plan, self._run, is_private()
        loop = partial(train_loop, list(self._unfinished.values()), plan, run, private)
        resizes = self._is_elastic and plan.workers > 1 and not private
        return TorchTrainer(
            loop,
            torch_config=LoopbackConfig() if private else None,
            scaling_config=train.ScalingConfig(
                num_workers=(1, plan.workers) if resizes else plan.workers,
                elastic_resize_monitor_interval_s=RESIZE_SECONDS,
                use_gpu=plan.gpu,
                resources_per_worker={"CPU": plan.reserved_cpus} | ({"GPU": 1} if plan.gpu else {}),
                label_selector=self._label_selector,
            ),
            run_config=train.RunConfig(
                name=run.name,
                storage_path=run.parent.path,
                storage_filesystem=run.fs,
                checkpoint_config=train.CheckpointConfig(num_to_keep=1),
                failure_config=train.FailureConfig(max_failures=self._max_failures),
                callbacks=[EndHopelessRun(run)],
                worker_runtime_env=WORKER_ENVIRONMENT,
            ),
        )

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            trainer.fit()
        except train.ControllerError as error:  # which carries what `EndHopelessRun` raises
            self._error = error.controller_failure
        except train.WorkerGroupError as error:
            cause = cause_of(next(iter(error.worker_failures.values())))
            self._error = StageError(f"{cause} ({self._max_failures + 1} attempt(s))")
            self._error.__cause__ = error
        except BaseException as error:
            self._error = error

    def _note_restart(self, note: Callable[[str], None]) -> None:
        starts = (self._run / STARTS_FILE).read_json() or 0
        if starts > self._starts:
            self._starts = starts
            cause = (self._run / FAILURE_FILE).read_json()
            (self._run / FAILURE_FILE).remove()
            change = "was lost or added" if self._is_elastic else "was lost"
            what = f"failed ({cause})" if cause else change
            note(f"a worker {what}; resuming from the last checkpoint")
