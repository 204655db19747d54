"""Showing running stages in the terminal, and their curves in MLflow."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from univ_ray.data.ingest import Ingest
from univ_ray.jobs import facts
from univ_ray.jobs.activities import describe_work
from univ_ray.runtime.cluster import WAITING_NOTE_SECONDS, shortfall
from univ_ray.runtime.memory import release_unused
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.runtime.training import TrainingStage
from univ_ray.terminal import Progress, duration
from univ_ray.tracking.datasets import DataSet
from univ_ray.tracking.runs import Tracker
from univ_ray.training.stage import Train


class Watcher:
    """Runs stages, and reports their progress, notes and curves."""

    def __init__(
        self, pending: Sequence[Stage], progress: Progress, tracker: Tracker, announced: set[str]
    ) -> None:
        self.announced = announced
        self.progress = progress
        self.tracker = tracker
        self.total = sum(stage.cost for stage in pending) or 1
        self.spent = 0.0
        self.running: list[Stage] = []
        self.nodes_checked = time.monotonic()

    def watch(self, stages: Sequence[Stage], plan: Plan) -> None:
        """Run the stages."""
        release_unused()
        if not all(stage.done for stage in stages):
            ticker = self._tick_in_background() if plan.in_process else contextlib.nullcontext()
            with ticker, contextlib.closing(run_stages(stages, plan)) as updates:
                for running in updates:
                    self._update(running, plan)

    @contextlib.contextmanager
    def _tick_in_background(self) -> Iterator[None]:
        """Keep the progress moving while a stage has this thread."""
        ended = threading.Event()

        def tick() -> None:
            while not ended.wait(1):
                for stage in self.running:
                    with contextlib.suppress(OSError):
                        stage.refresh()
                self._show()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _update(self, running: list[Stage], plan: Plan) -> None:
        if time.monotonic() - self.nodes_checked > WAITING_NOTE_SECONDS and not plan.in_process:
            self.nodes_checked = time.monotonic()
            if waiting := shortfall(plan, sum(not isinstance(s, Ingest) for s in running)):
                self.progress.note(waiting)
        for stage in (*self.running, *running):
            while stage.notes:
                self.progress.note(f"{describe_work(stage)}: {stage.notes.pop(0)}")
        for stage in self.running:
            if stage not in running and stage.done:
                self.spent += stage.cost
                self._announce(stage)
        self.running = running
        for stage in running:
            if isinstance(stage, TrainingStage) and stage.curve:
                self.log_curve(stage, finished=False)
        self._show()

    def _show(self) -> None:
        running = self.running
        overall = (self.spent + sum(stage.cost * stage.fraction for stage in running)) / self.total
        self.progress.show(overall, [(describe_work(s), s.fraction) for s in running])

    def log_curve(self, stage: TrainingStage, finished: bool = True) -> None:
        if finished:
            stage.refresh()
        name = f"train {stage.label}"
        status = "FINISHED" if finished else None
        ingests = (need for need in in_dependency_order([stage]) if isinstance(need, Ingest))
        data = [DataSet(ingest.label, "source", ingest.samples) for ingest in ingests]
        self.tracker.log_curve(stage.key, name, stage.parameters(), stage.curve, status, data)

    def _announce(self, stage: Stage) -> None:
        if isinstance(stage, Ingest) and stage.samples.fingerprint not in self.announced:
            self.announced.add(stage.samples.fingerprint)  # Each input size has an ingest.
            data = facts.of_data(stage, "")
            counts = f"{stage.rows():,} images"
            if data.classes:
                counts += f" in {data.classes:,} classes"
            if data.skipped:
                counts += f", {len(data.skipped):,} skipped (skipped.csv will list them)"
            self.progress.note(" ".join([f"{stage.label}: {counts}.", *data.notes, *data.warnings]))
        if isinstance(stage, TrainingStage):
            self.log_curve(stage)
        if isinstance(stage, Train) and stage.validates:
            network = facts.of_network(stage)
            self.progress.note(
                f"trained {network.name} in {duration(network.seconds)}: "
                f"{network.top1:.1f}% top-1 on {network.classes:,} classes"
            )
