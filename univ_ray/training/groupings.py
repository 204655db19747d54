"""Source problems made by merging classes into groups, or by leaving classes out."""

import math
from collections.abc import Sequence

import numpy as np

from univ_ray.data.hierarchy import Hierarchy, read_groups, read_hierarchy, read_nodes
from univ_ray.data.named import locate
from univ_ray.errors import InputError
from univ_ray.training.clustering import check_cluster_count, default_group_count
from univ_ray.training.problems import Problem
from univ_ray.training.settings import HierarchySettings


def from_files(files: HierarchySettings, classes: Sequence[str]) -> dict[str, Problem]:
    """Read the groupings that the user's files define, by name."""
    if (files.nodes or files.super_nodes or files.level) and not files.is_a:
        raise InputError("hierarchy.nodes, .super_nodes and .level need hierarchy.is_a. Set it.")
    names = locate(files.names) if files.names else None
    hierarchy = read_hierarchy(locate(files.is_a), names, classes) if files.is_a else None

    tables = {}
    for name, groups, nodes in (
        ("categorical", files.groups, files.nodes),
        ("superordinate", files.super_groups, files.super_nodes),
    ):
        if groups and nodes:
            raise InputError(f"{groups} and {nodes} both define the {name} grouping. Keep one.")
        if groups:
            tables[name] = Problem.from_keys(read_groups(locate(groups), classes))
        elif nodes and hierarchy:
            listed = read_nodes(locate(nodes), hierarchy)
            tables[name] = by_nodes(classes, hierarchy, listed)
    if hierarchy:
        tables["hierarchical"] = by_level(classes, hierarchy, files.level)
    return tables


def by_nodes(classes: Sequence[str], hierarchy: Hierarchy, level_nodes: set[str]) -> Problem:
    """Group by the nearest listed ancestor (categorical). A class under none stays alone."""
    keys = [hierarchy.nearest(node, level_nodes) or node for node in hierarchy.nodes_of(classes)]
    return Problem.from_keys(keys, hierarchy.name)


def by_level(classes: Sequence[str], hierarchy: Hierarchy, level: int | None = None) -> Problem:
    """Group by the ancestor `level` steps below the root (hierarchical). Higher classes stay.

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


def at_random(classes: int, groups: int, seed: int) -> Problem:
    """Deal the classes into groups of equal size that mean nothing, as a control."""
    check_cluster_count(groups, classes)
    order = np.random.default_rng(seed).permutation(classes)
    return Problem.from_keys([f"group {place % groups}" for place in order])


def by_splitting(classes: Sequence[str], parts: int, seed: int) -> list[Problem]:
    """Split the classes into disjoint parts of equal size."""
    if len(classes) < 2 * parts:
        raise InputError(
            f"Splitting into {parts} parts needs {2 * parts} classes, and the source has "
            f"{len(classes)}. Lower parts, or leave that method out."
        )
    order = np.random.default_rng(seed).permutation(len(classes))
    return [Problem.of_only(classes, order[part::parts].tolist()) for part in range(parts)]
