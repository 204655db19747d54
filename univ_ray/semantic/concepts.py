"""The concepts that a source can teach, and their levels relative to a target's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from univ_ray.data.hierarchy import Hierarchy


class Concept(NamedTuple):
    node: str
    name: str
    classes: list[int]  # of the source, whose images are its positives


@dataclass(frozen=True)
class Levels:
    of_concepts: list[str]
    descendants: dict[int, list[int]]  # of each superordinate concept
    matched: list[list[int]]  # each target class's basic-level concepts, which may be none


def concepts_of(classes: Sequence[str], hierarchy: Hierarchy | None) -> list[Concept]:
    """List the classes, and each ancestor that holds more of them than any of its children."""
    if not hierarchy:
        return [Concept(name, name, [index]) for index, name in enumerate(classes)]
    graph = hierarchy.graph
    nodes = hierarchy.nodes_of(classes)
    held: dict[str, set[int]] = {}
    for index, node in enumerate(nodes):
        for above in (node, *nx.ancestors(graph, node)):
            held.setdefault(above, set()).add(index)
    general = [
        node
        for node, below in sorted(held.items())
        if len(below) < len(classes) and all(held.get(child) != below for child in graph[node])
    ]
    return [
        Concept(node, hierarchy.names.get(node, node), sorted(held[node]))
        for node in dict.fromkeys([*nodes, *general])
    ]


def levels_of(nodes: Sequence[str], hierarchy: Hierarchy, places: Sequence[list[str]]) -> Levels:
    """Give a level to each of the bank's `nodes`, from `places`, each target class's nodes.

    A class's basic-level concepts are the highest at or below it. Those above them are
    superordinate, and all the others are subordinate.
    """
    graph = hierarchy.graph
    index = {node: number for number, node in enumerate(nodes)}
    above = {node: nx.ancestors(graph, node) for node in nodes if node in graph}
    matched = []
    for place in places:
        within = {node for node, up in above.items() if node in place or not up.isdisjoint(place)}
        matched.append(sorted(index[node] for node in within if within.isdisjoint(above[node])))
    basic = {nodes[number] for numbers in matched for number in numbers}
    general = {up for node in basic for up in above[node] if up in index} - basic
    descendants: dict[int, list[int]] = {index[node]: [] for node in sorted(general)}
    for node, up in above.items():
        if node not in general:
            for ancestor in up & general:
                descendants[index[ancestor]].append(index[node])
    named = dict.fromkeys(general, "superordinate") | dict.fromkeys(basic, "basic")
    return Levels([named.get(node, "subordinate") for node in nodes], descendants, matched)
