"""The groupings that the user's files define."""

from collections.abc import Sequence

from univ_ray.data.hierarchy import read_groups, read_hierarchy, read_nodes
from univ_ray.data.named import locate
from univ_ray.errors import InputError
from univ_ray.muldip import groupings
from univ_ray.muldip.settings import HierarchySettings
from univ_ray.training.problems import Problem

NEEDED_SETTING = {"categorical": "groups", "superordinate": "super_groups", "hierarchical": "is_a"}


def given_groupings(files: HierarchySettings, classes: Sequence[str]) -> dict[str, Problem]:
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
            tables[name] = groupings.by_nodes(classes, hierarchy, listed)
    if hierarchy:
        tables["hierarchical"] = groupings.by_level(classes, hierarchy, files.level)
    return tables
