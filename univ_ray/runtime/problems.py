"""Source problems as stages: label tables over the source's shards."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from univ_ray.data.samples import single_labels
from univ_ray.problems.groupings import Problem, by_clustering
from univ_ray.runtime.features import Features, feature_parts
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.session import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location, digest


class ProblemStage(Stage):
    kind = "problem"

    @property
    def problem(self) -> Problem:
        return Problem(**self.result)


class GivenProblem(ProblemStage):
    def __init__(self, store: Location, name: str, problem: Problem) -> None:
        super().__init__(store, name, {"table": digest(asdict(problem))})
        self._problem = problem

    def run(self, plan: Plan) -> dict[str, Any]:
        return asdict(self._problem)


class ClusteredProblem(ProblemStage):
    def __init__(self, features: Features, clusters: int, seed: int) -> None:
        inputs = {"clusters": clusters, "seed": seed}
        super().__init__(features.store, "clustering", inputs, [features])
        self.features, self.clusters, self.seed = features, clusters, seed

    def run(self, plan: Plan) -> dict[str, Any]:
        shape = (len(self.features.data.samples.classes), self.features.network.result["width"])
        means = run_remotely(plan, _class_means, self.features.folder, shape)
        return asdict(by_clustering(means, self.clusters, self.seed))


def _class_means(features: Location, shape: tuple[int, int]) -> np.ndarray:
    import torch

    from univ_ray.networks.representation import fuse

    sums, counts = torch.zeros(shape, dtype=torch.float64), np.zeros(shape[0])
    for rows, matrix in feature_parts(features):
        labels = single_labels(rows)
        sums.index_add_(0, torch.tensor(labels), fuse([torch.tensor(matrix)]).double())
        counts += np.bincount(labels, minlength=len(counts))
    return sums.numpy() / np.maximum(counts, 1)[:, None]
