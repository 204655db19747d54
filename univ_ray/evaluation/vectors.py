"""The stages whose feature vectors a classifier is fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from univ_ray.data import leaks
from univ_ray.data.ingest import Ingest
from univ_ray.data.resplit import without_test
from univ_ray.data.shards import Shards, VectorCodec
from univ_ray.evaluation.metrics import Grouping
from univ_ray.evaluation.target import StoredTarget
from univ_ray.models.features import FeatureStage, fuse_shards
from univ_ray.models.stages import NetworkStage, training_tables
from univ_ray.runtime.stages import Stage

_SLOWDOWN_OF_LAYERS = 5  # Multi-layer features are that much wider.


@dataclass(frozen=True)
class CVResult:
    """The weights that cross-validation gave a target's features, and the score out of fold.

    A part is a network's output or one of its inner layers. Parts are listed under the key of
    the stage that extracted them.
    """

    score: float
    ids: list[str]  # of the scored rows, sorted
    losses: list[float]  # their log losses
    shares: dict[str, list[float]]  # of each part, in the weighted features' variance
    factors: dict[str, list[float]]  # by which each part is multiplied
    name_weight: float  # the class names' share of the head
    labels: int  # how many the target has to learn from
    is_whole: bool  # whether the stored head learnt from all of them, and not from a sample
    is_one_shot: bool
    optimism: float  # the points by which the weights fit the sample better than other rows
    shortfall: float  # the share of the error that may be due to learning without a fold


@dataclass(frozen=True)
class Vectors:
    """A target as a classifier sees it: some networks' features, fused, or its own ready ones."""

    data: Ingest
    features: Sequence[FeatureStage] = ()
    normalize: bool = False
    score_on: str = "test"
    choice: Stage[CVResult] | None = None  # the cross-validation that weighs their layers

    @property
    def inputs(self) -> dict[str, Any]:
        return {"normalize": self.normalize, "score_on": self.score_on}

    @property
    def needs(self) -> Sequence[Stage]:
        stored: Sequence[Stage] = self.features or [self.data]
        return [*stored, self.choice] if self.choice else stored

    @property
    def shards(self) -> Shards:
        """The vectors, without the `part_weights`."""
        return fuse_shards(self.features, self.normalize) if self.features else self.data.shards

    @property
    def networks(self) -> list[NetworkStage]:
        return [stage.network for stage in self.features]

    @property
    def parts(self) -> dict[str, Sequence[int]]:
        """The widths of the parts, by the key of the stage that holds them."""
        if isinstance(self.data.codec, VectorCodec):
            return {self.data.key: [self.data.codec.width]}
        return {stage.key: stage.parts for stage in self.features}

    def part_weights(self) -> np.ndarray | None:
        """Return each feature's factor from cross-validation, or None without a `choice`."""
        if not self.choice:
            return None
        factors = self.choice.result.factors
        by_stage = [stage.among(factors) for stage in self.features] or list(factors.values())
        widths = np.concatenate(list(self.parts.values()))
        return np.repeat(np.concatenate(by_stage), widths).astype(np.float32)

    def for_scoring(self) -> Shards:
        """Return the shards, with the split that is scored as their test split."""
        if self.score_on == "test" or leaks.is_cross_validated(self.data.samples.table):
            return self.shards
        samples = self.data.samples
        return without_test(self.shards, len(samples.classes), samples.task, self.data.groups)

    def stored_target(self, other_networks: Sequence[NetworkStage] = ()) -> StoredTarget:
        """Return what a worker needs to read the target, once the features are there.

        A row counts as trained on if its own networks, or the `other_networks`, learnt from an
        image of its group. Such a row is never scored.
        """
        data = self.data
        trained = training_tables([*self.networks, *other_networks])
        table = leaks.with_trained_on(data.samples.table, trained)
        given_labels = None
        if "given_labels" in table.column_names:
            given_labels = table["given_labels"].take(data.by_row(np.arange(len(table))))
        masks = np.column_stack([leaks.leaked(table, self.score_on), leaks.trained_on(table)])
        leaked, trained_on = data.by_row(masks).T
        labels = list(data.samples.classes), data.samples.task
        shards, is_cv = self.for_scoring(), leaks.is_cross_validated(table)
        return StoredTarget(shards, *labels, data.groups, leaked, trained_on, given_labels, is_cv)

    def grouping(self) -> Grouping:
        """Return the groups of the scored split's rows in their stored order, and which leaked."""
        table = self.data.samples.table
        rows = self.shards.of(self.score_on).listing()["row"].to_numpy()
        leaked = self.data.by_row(leaks.leaked(table, self.score_on))[rows]
        return Grouping(rows if self.data.groups is None else self.data.groups[rows], leaked)

    def estimate_seconds(self, for_one_network: float, units: int) -> float:
        """Scale a first guess of a stage's time to these vectors and to the cores or GPUs."""
        layered = sum(stage.is_view for stage in self.features)
        return for_one_network * (1 + layered * (_SLOWDOWN_OF_LAYERS - 1)) / min(units, 4)
