"""Source problems made by merging classes into groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from univ_ray.errors import InputError
from univ_ray.problems.hierarchy import Hierarchy


@dataclass(frozen=True)
class Problem:
    """A label table: the images of class `c` get the label `group_of[c]`."""

    group_of: list[int]
    groups: list[str]

    @classmethod
    def from_keys(cls, keys: Sequence[str], name: Callable[[str], str] = str) -> Problem:
        """Groups are numbered as they first appear, so equal groupings have equal tables."""
        index = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return cls([index[key] for key in keys], [name(key) for key in index])


def by_nodes(classes: Sequence[str], hierarchy: Hierarchy, level_nodes: set[str]) -> Problem:
    """Categorical grouping: the nearest ancestor in the list. A class under none stays alone."""
    keys = [hierarchy.nearest(node, level_nodes) or node for node in hierarchy.nodes_of(classes)]
    return Problem.from_keys(keys, hierarchy.name)


def by_level(classes: Sequence[str], hierarchy: Hierarchy, level: int | None = None) -> Problem:
    """Hierarchical grouping: the ancestor `level` steps below the root. Higher classes stay.

    With no level, the one that merges something and comes closest to `default_group_count`.
    """
    lineages = hierarchy.lineages(classes)

    def cut(depth: int) -> Problem:
        return Problem.from_keys([path[: depth + 1][-1] for path in lineages], hierarchy.name)

    def distance(problem: Problem) -> tuple[bool, float]:
        count = len(problem.groups)
        return count in (1, len(classes)), abs(math.log(count / default_group_count(len(classes))))

    if level is not None:
        return cut(level)
    return min(map(cut, range(max(map(len, lineages)))), key=distance)


def by_clustering(class_means: np.ndarray, clusters: int, seed: int) -> Problem:
    """k-means on each class's mean features."""
    import faiss  # Here only: on macOS its OpenMP runtime can clash with torch's.

    check_cluster_count(clusters, len(class_means))
    points = np.ascontiguousarray(class_means, dtype=np.float32)
    kmeans = faiss.Kmeans(
        points.shape[1],
        clusters,
        niter=50,
        nredo=10,
        seed=seed % 2**31,
        # A few classes to a cluster is the purpose; and no class is to be sampled away.
        min_points_per_centroid=1,
        max_points_per_centroid=len(points),
    )
    kmeans.train(points)
    return Problem.from_keys([f"cluster {index}" for index in kmeans.assign(points)[1]])


def default_group_count(classes: int) -> int:
    """The thesis's best clustering put 483 classes into 100 groups."""
    return max(2, round(classes / 5))


def check_cluster_count(clusters: int, classes: int) -> None:
    if clusters > classes:
        raise InputError(
            f"clusters={clusters}, but the source has only {classes} classes to cluster. "
            f"Choose at most {classes}."
        )
