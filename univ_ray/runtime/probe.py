"""Scoring one method on one target, with all its features in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from univ_ray.data.samples import Task
from univ_ray.data.shards import Shards
from univ_ray.keys import keyed
from univ_ray.networks.spec import probe_file
from univ_ray.runtime.features import FeatureStage, fused
from univ_ray.runtime.ingest import Ingest
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.settings import ProbeSettings
from univ_ray.storage import Location

_DRAW_NOTHING = ("svm", "logistic", "knn", "retrieval")


@dataclass(frozen=True)
class Vectors:
    """A target as a classifier sees it: some networks' features, fused, or its own ready ones."""

    data: Ingest
    features: Sequence[FeatureStage] = ()
    normalize: bool = False
    score_on: str = "test"

    @property
    def inputs(self) -> dict[str, Any]:
        return {"normalize": self.normalize, "score_on": self.score_on}

    @property
    def needs(self) -> Sequence[Stage]:
        return self.features or [self.data]

    @property
    def shards(self) -> Shards:
        return fused(self.features, self.normalize) if self.features else self.data.shards


class Probe(Stage):
    """The result is what `Outcome.saved` gives."""

    kind = "probe"

    def __init__(self, method: str, vectors: Vectors, settings: ProbeSettings, seed: int) -> None:
        self.vectors, self.settings, data = vectors, settings, vectors.data
        self.seed = 0 if settings.protocol in _DRAW_NOTHING else seed
        self.uses_gpu = settings.protocol not in ("knn", "retrieval")  # faiss searches on the CPU.
        inputs = {**vectors.inputs, "seed": self.seed, **keyed(settings, settings.in_effect())}
        cost = len(data.samples) * len(vectors.needs)
        super().__init__(data.store, f"{method} on {data.label}", inputs, vectors.needs, cost)

    def run(self, plan: Plan) -> dict[str, Any]:
        samples = self.vectors.data.samples
        target = (self.vectors.shards, list(samples.classes), samples.task, self.vectors.score_on)
        return run_remotely(
            plan, _probe, *target, self.settings, self.seed, plan.device, self.folder
        )


def _probe(
    shards: Shards,
    classes: list[str],
    task: Task,
    score_on: str,
    settings: ProbeSettings,
    seed: int,
    device: str,
    out: Location,
) -> dict[str, Any]:
    from univ_ray.evaluation.protocols import Target, evaluate

    target = Target.from_table(*shards.of("train", "val", score_on).read_all(), classes, task)
    if score_on == "val":
        target = target.without_test()
    return evaluate(target, settings, seed, device).saved(probe_file(out))
