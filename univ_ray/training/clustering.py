"""Merging classes that look alike, or that mean alike, into a coarser source problem."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from univ_ray.data.loader import read_batches
from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Batch, Shards
from univ_ray.errors import InputError
from univ_ray.models.features import Features, fuse_shards
from univ_ray.neighbours import kmeans
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.training.problems import Problem, ProblemStage


class FeatureProblem(ProblemStage):
    """A problem that is found in a network's features of the training images."""

    def __init__(self, name: str, features: Features, **inputs: Any) -> None:
        super().__init__(features.store, name, {"name": name, **inputs}, [features])
        self.features = features
        self.classes = features.data.samples.classes

    @property
    def shards(self) -> Shards:
        return fuse_shards([self.features], normalize=True)


class ClusteredProblem(FeatureProblem):
    """Classes merged by k-means on their mean features."""

    def __init__(self, features: Features, clusters: int, seed: int) -> None:
        super().__init__("clustering", features, clusters=clusters, seed=seed)
        self.clusters = clusters
        self.seed = seed

    def run(self, plan: Plan) -> Problem:
        start = np.zeros((len(self.classes), self.features.network.result.width), np.float32)
        means = run_remotely(plan, _class_means, self.shards.of("train"), start)
        return by_clustering(means, self.clusters, self.seed)


def by_clustering(class_vectors: np.ndarray, clusters: int, seed: int) -> Problem:
    """Group by k-means on a vector for each class: its mean features, or its name's."""
    check_cluster_count(clusters, len(class_vectors))
    use_all = {"max_points_per_centroid": len(class_vectors)}  # No class is to be sampled away.
    assigned = kmeans(class_vectors, clusters, seed, niter=50, nredo=10, **use_all)
    return Problem.from_keys([f"cluster {index}" for index in assigned[:, 0]])


def class_means(batches: Iterable[Batch], start: np.ndarray) -> np.ndarray:
    """Average each class's rows. A class without any keeps its row of `start`."""
    sums, counts = np.zeros(start.shape), np.zeros(len(start))
    for features, labels in batches:
        order = np.argsort(labels, kind="stable")
        present, firsts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
        sums[present] += np.add.reduceat(features[order], firsts, dtype=np.float64)
        counts[present] += sizes
    means = sums / counts.clip(min=1)[:, None]
    return np.where(counts[:, None] > 0, means, start).astype(np.float32)


def default_group_count(classes: int) -> int:
    """Return a fifth of the classes: the thesis's best clustering put 483 into 100 groups."""
    return max(2, round(classes / 5))


def check_cluster_count(clusters: int, classes: int) -> None:
    if clusters > classes:
        raise InputError(
            f"clusters={clusters}, but the source has only {classes} classes to cluster. "
            f"Choose at most {classes}."
        )


def _class_means(shards: Shards, start: np.ndarray) -> np.ndarray:
    return class_means(read_batches(shards, single_labels), start)
