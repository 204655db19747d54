"""Scoring one method on one target, with all its features in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from univ_ray.data.ingest import Ingest
from univ_ray.data.resplit import Resplit, without_test
from univ_ray.data.samples import Task
from univ_ray.data.shards import ScaledShards, Shards
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.examination import Exam
from univ_ray.evaluation.held_out import Examiner
from univ_ray.evaluation.metrics import Grouping
from univ_ray.evaluation.protocols import PROTOCOLS, ProbeSettings, evaluate
from univ_ray.evaluation.target import Choice, Scored, Target
from univ_ray.keys import keyed
from univ_ray.models.features import FeatureStage, fused
from univ_ray.models.spec import probe_file
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage, with_needs
from univ_ray.storage import Location


@dataclass(frozen=True)
class Vectors:
    """A target as a classifier sees it: some networks' features, fused, or its own ready ones."""

    data: Ingest
    features: Sequence[FeatureStage] = ()
    normalize: bool = False
    score_on: str = "test"
    choice: Stage[Choice] | None = None  # of their parts

    @property
    def inputs(self) -> dict[str, Any]:
        return {"normalize": self.normalize, "score_on": self.score_on}

    @property
    def needs(self) -> Sequence[Stage]:
        stored: Sequence[Stage] = self.features or [self.data]
        return [*stored, self.choice] if self.choice else stored

    @property
    def shards(self) -> Shards:
        whole = fused(self.features, self.normalize) if self.features else self.data.shards
        factors = self.factors()
        return whole if factors is None else ScaledShards.of_whole(whole, factors)

    def factors(self) -> np.ndarray | None:
        """Give what the choice multiplies each feature by."""
        if not self.choice:
            return None
        found = self.choice.result.factors
        runs = [np.repeat(stage.among(found), stage.parts) for stage in self.features]
        return np.concatenate(runs).astype(np.float32)

    def grouping(self) -> Grouping | None:
        """Give the groups of the scored split's rows, in their stored order."""
        if self.data.groups is None:
            return None
        trained = ["train", "val"] if self.score_on == "test" else ["train"]
        parts = self.shards.of(self.score_on), self.shards.of(*trained)
        return Grouping.of(self.data.groups, *(part.listing()["row"].to_numpy() for part in parts))

    @property
    def unweighed(self) -> "Vectors":
        return replace(self, choice=None)

    def trained_a_network(self) -> bool:
        """Tell whether some of its images are among those that its networks rest on."""
        networks = with_needs(
            need
            for stage in self.features
            for need in stage.needs
            if isinstance(need, NetworkStage)
        )
        tables = [one.samples.table for one in (self.data, *networks) if isinstance(one, Ingest)]
        if any("content" not in table.column_names for table in tables):
            return False
        own, *others = (table["content"].to_numpy() for table in tables)
        return any(np.isin(own, other).any() for other in others)

    def for_scoring(self) -> Shards:
        """Give the shards with the split that is scored as their test split."""
        if self.score_on == "test":
            return self.shards
        samples = self.data.samples
        return without_test(self.shards, len(samples.classes), samples.task, self.data.groups)


class Probe(Stage[Scored]):
    """Scores one method's vectors of one target, by a protocol."""

    kind = "probe"

    def __init__(self, method: str, vectors: Vectors, settings: ProbeSettings, seed: int) -> None:
        self.vectors = vectors
        self.settings = settings
        data = vectors.data
        self.seed = seed if PROTOCOLS[settings.protocol].draws else 0
        self.uses_gpu = PROTOCOLS[settings.protocol].uses_gpu
        inputs = {**vectors.inputs, "seed": self.seed, **keyed(settings, settings.in_effect())}
        if not data.samples.by_content and data.groups is not None:
            inputs["grouped"] = True  # Version 0.1.0 scored it as if it had no groups.
        cost = len(data.samples) * len(vectors.needs)
        super().__init__(data.store, f"{method} on {data.label}", inputs, vectors.needs, cost)

    def run(self, plan: Plan) -> Scored:
        samples = self.vectors.data.samples
        target = self.vectors.for_scoring(), list(samples.classes), samples.task
        how = self.vectors.data.groups, self.settings, self.seed, plan.device
        return run_remotely(plan, _probe, *target, *how, self.vectors.factors(), self.folder)

    @property
    def classifies(self) -> bool:
        return self.settings.protocol != "retrieval"

    def exam(self) -> Callable[[str], Exam]:
        vectors = self.vectors
        samples = vectors.data.samples
        seen = vectors.trained_a_network()
        examiner = Examiner(self.settings, self.result, self.seed, vectors.factors(), seen)
        target = vectors.unweighed.for_scoring(), list(samples.classes), samples.task
        return partial(_exam, examiner, *target, vectors.data.groups, self.folder)


def _read(
    shards: Shards, classes: list[str], task: Task, groups: np.ndarray | None
) -> tuple[Target, list[str]]:
    """Read a target, and its rows' ids."""
    rows, features = shards.read_all()
    if isinstance(shards, Resplit):  # In their stored order, which SGD's batches follow from.
        order = np.argsort(rows["row"].to_numpy())
        rows, features = rows.take(order), features[order]
    return Target.from_table(rows, features, classes, task, groups), rows["id"].to_pylist()


def _exam(
    examiner: Examiner,
    shards: Shards,
    classes: list[str],
    task: Task,
    groups: np.ndarray | None,
    folder: Location,
    device: str,
) -> Exam:
    classifier = Classifier.load(probe_file(folder)) if examiner.scored.has_classifier else None
    return examiner.exam(*_read(shards, classes, task, groups), classifier, device)


def _probe(
    shards: Shards,
    classes: list[str],
    task: Task,
    groups: np.ndarray | None,
    settings: ProbeSettings,
    seed: int,
    device: str,
    factors: np.ndarray | None,
    out: Location,
) -> Scored:
    target, _ = _read(shards, classes, task, groups)
    outcome = evaluate(target, settings, seed, device)
    if factors is not None and outcome.classifier:
        outcome = replace(outcome, classifier=outcome.classifier.unscaled(factors))
    return outcome.saved(out)
