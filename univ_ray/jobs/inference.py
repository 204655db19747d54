"""Running a model over any number of image files, for `embed` and `predict`.

Few images are computed in this process, and many on Ray. Either way the next ones are read while
the network runs, and rows come back in the order in which the images are stored.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.reading import passes, read_views_ahead
from univ_ray.data.samples import Samples, Skipped, with_column
from univ_ray.jobs.finished_rows import FinishedRows
from univ_ray.models.feature_shards import ExtractorSetup, load_extractor
from univ_ray.runtime.datasets import Shared, map_in_actors
from univ_ray.runtime.plan import SMALL_COST, Demand, Plan, ResourceSettings
from univ_ray.runtime.preflight import check_cluster
from univ_ray.runtime.session import plan_in_process, session
from univ_ray.storage import Location
from univ_ray.terminal import Progress

if TYPE_CHECKING:
    from univ_ray.models.representation import Representation

IMAGES_AT_ONCE = 256
# On Ray, a task has several steps, so that reading all but its first overlaps with the network.
_TASK_AND_STEP = {"cpu": (256, 64), "cuda": (2048, 256)}

ToRows = Callable[[list[str], np.ndarray], pa.Table]  # from ids and features; it keeps an `id`
Task = tuple[Location, pa.Table]  # images below a root, which are read in one pass
Outcome = tuple[pa.Table | None, int, list[Skipped]]  # the rows of so many readable images


def is_small(model: Representation, listed: Sequence[Samples]) -> bool:
    """Say whether this process would be done about as soon as Ray."""
    cost = sum((network.spec.view.size / 32) ** 2 for network in model.networks)
    return cost * sum(map(len, listed)) <= SMALL_COST


@contextlib.contextmanager
def planning(
    model: Representation,
    listed: Sequence[Samples],
    resources: ResourceSettings,
    progress: Progress,
) -> Iterator[Plan]:
    """Plan for this process or, for many images, connect to Ray and check its nodes."""
    if is_small(model, listed) and (plan := plan_in_process(resources, gpu=True)):
        yield plan
        return
    demand = Demand(-(-sum(map(len, listed)) // IMAGES_AT_ONCE))
    with session(resources, demand) as plan:
        check_cluster(None, [samples.root for samples in listed], plan, progress.note)
        yield plan


@dataclass
class Inference:
    """One run of a model, whose features `to_rows` turns into rows where they are computed.

    Attributes:
        graph: The model in int8, which then computes the features.
        finished: Where rows are kept for the next run, and taken from the last.
        done: How many images have their rows so far.
        skipped: The unreadable images so far.
    """

    model: Representation
    to_rows: ToRows
    precision: str
    plan: Plan
    progress: Progress
    graph: bytes | None = None
    finished: FinishedRows | None = None
    done: int = 0
    skipped: list[Skipped] = field(default_factory=list)

    def run(self, listed: Sequence[Samples]) -> Iterator[pa.Table]:
        """Yield the rows of every readable image, once."""
        sources = list(_list_sources(listed))
        total = sum(map(len, listed))
        if self.finished:
            sources = yield from self._resume(self.finished, sources)
        for rows, count, unreadable in self._compute(sources):
            self.done += count
            self.skipped += unreadable
            for name, reason in unreadable:
                self.progress.note(f"skipped {name}: {reason}")
            if rows is not None:
                if self.finished:
                    self.finished.add(rows)
                yield rows.drop_columns("stamp")
            self.progress.show((self.done + len(self.skipped)) / total, [])

    def _resume(
        self, finished: FinishedRows, sources: list[Task]
    ) -> Generator[pa.Table, None, list[Task]]:
        """Yield the saved rows whose images are unchanged, and return the other images."""
        waiting: set[str] | None = None
        for rows in finished.read():
            if waiting is None:
                waiting = {version for _, table in sources for version in _name_versions(table)}
            versions = _name_versions(rows)
            usable = waiting.intersection(versions)
            waiting -= usable
            self.done += len(usable)
            yield rows.filter([version in usable for version in versions]).drop_columns("stamp")
        if waiting is None or not self.done:
            return sources
        self.progress.note(f"going on after the {self.done:,} images of an earlier run")
        return [
            (root, table.filter([version in waiting for version in _name_versions(table)]))
            for root, table in sources
        ]

    def _compute(self, sources: list[Task]) -> Iterator[Outcome]:
        plan = self.plan
        size, step = _TASK_AND_STEP[plan.device]
        if plan.in_process:  # Tasks as long as can be, so that reading seldom pauses.
            size, step = max(len(table) for _, table in sources), IMAGES_AT_ONCE
        else:  # Every worker gets a share.
            size = min(size, max(step, sum(len(table) for _, table in sources) // plan.slots))
        tasks = [
            (root, rows) for root, table in sources if table for rows in passes(root, table, size)
        ]
        if not tasks:
            return
        graph = Shared.of(self.graph, plan) if self.graph else None
        setup = ExtractorSetup(Shared.of(self.model, plan), "", plan.device, self.precision, graph)
        work = partial(_compute_steps, setup, self.to_rows, step, plan.threads)
        # Only in this process can a task's steps come back one by one.
        for steps in map_in_actors(tasks, work if plan.in_process else partial(_list, work), plan):
            yield from steps


def _list_sources(listed: Sequence[Samples]) -> Iterator[Task]:
    for samples in listed:
        table = samples.table.select(["id", "file", "stamp", "part"]).sort_by("file")
        if len(listed) > 1:  # Ids are relative to their path, which is unambiguous only for one.
            ids = [f"{samples.root}/{name}" for name in table["id"].to_pylist()]
            table = with_column(table, "id", pa.array(ids, table["id"].type))
        yield samples.root, table


def _name_versions(table: pa.Table) -> list[str]:
    pairs = zip(table["id"].to_pylist(), table["stamp"].to_pylist(), strict=True)
    return [f"{stamp} {name}" for name, stamp in pairs]


def _compute_steps(
    setup: ExtractorSetup, to_rows: ToRows, step: int, threads: int, task: Task
) -> Iterator[Outcome]:
    extractor = load_extractor(setup)
    for kept, images, skipped in read_views_ahead(*task, extractor.model.views, step, threads):
        rows = None
        if images:
            rows = to_rows(kept["id"].to_pylist(), extractor.embed(images))
            places = pc.index_in(rows["id"], kept["id"].cast(rows["id"].type))
            rows = rows.append_column("stamp", kept["stamp"].take(places))
        yield rows, len(kept), skipped


def _list(work: Callable[[Task], Iterator[Outcome]], task: Task) -> list[Outcome]:
    return list(work(task))
