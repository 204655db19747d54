"""What is known about the classes: class-to-group tables and is-a graphs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

import networkx as nx

from univ_ray.data.tables import (
    Row,
    column_name,
    normalize_unicode,
    plain_name,
    read_rows,
    read_text,
)
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

_PARENT_COLUMNS = {"parent", "group", "superclass", "hypernym", "coarse", "coarselabel"}
_CHILD_COLUMNS = {"child", "class", "classname", "label", "hyponym", "fine", "finelabel", "wnid"}


@dataclass(frozen=True)
class Hierarchy:
    graph: nx.DiGraph  # edges run from parent to child
    names: dict[str, str]
    file: Location

    def matches(self, classes: Sequence[str]) -> list[list[str]]:
        """Find the nodes that each class could be: by its id or, failing that, by its name."""
        by_name: dict[str, list[str]] = {}
        for node in self.graph:
            for text in {node, *self.names.get(node, "").split(","), self.names.get(node, "")}:
                by_name.setdefault(plain_name(text), []).append(node)
        return [
            [name] if name in self.graph else sorted(set(by_name.get(plain_name(name), ())))
            for name in classes
        ]

    def nodes_of(self, classes: Sequence[str]) -> list[str]:
        matched = self.matches(classes)
        if unknown := [name for name, nodes in zip(classes, matched, strict=True) if not nodes]:
            raise InputError(f"{self.file}: it has no node for {some(unknown)}. Add their edges.")
        for name, nodes in zip(classes, matched, strict=True):
            if len(nodes) > 1:
                raise InputError(
                    f"{self.file}: {name!r} could be any of the nodes {some(nodes)}. "
                    "Name the class by its node's id."
                )
        return [nodes[0] for nodes in matched]

    def below(self, node: str) -> Hierarchy:
        (top,) = self.nodes_of([node])
        return replace(self, graph=self.graph.subgraph({top, *nx.descendants(self.graph, top)}))

    def kinds_of(self, classes: Sequence[str]) -> list[list[str]]:
        """Match each name's longest known ending: a `sooty albatross` is an albatross."""
        words = [plain_name(name).split() for name in classes]
        endings = [
            [name, *(" ".join(parts[start:]) for start in range(1, len(parts)))]
            for name, parts in zip(classes, words, strict=True)
        ]
        every = [ending for texts in endings for ending in texts]
        nodes = dict(zip(every, self.matches(every), strict=True))
        return [next(filter(None, map(nodes.get, texts)), []) for texts in endings]

    def lineages(self, classes: Sequence[str]) -> list[list[str]]:
        """Find each class's longest path from a root; among equals, that of the lowest ids."""
        paths: dict[str, list[str]] = {}
        for node in nx.topological_sort(self.graph):
            above = (paths[parent] for parent in self.graph.predecessors(node))
            paths[node] = [*min(above, key=lambda path: (-len(path), path), default=[]), node]
        return [paths[node] for node in self.nodes_of(classes)]

    def nearest(self, node: str, among: set[str]) -> str | None:
        """Find the first of `among` up from `node`, itself included; of equals, the lowest id."""
        for layer in nx.bfs_layers(self.graph.reverse(copy=False), node):
            if reached := among.intersection(layer):
                return min(reached)
        return None

    def name(self, node: str) -> str:
        return self.names.get(node, node).split(",")[0]


def read_groups(
    file: Location, classes: Sequence[str], titles: Set[str] = _PARENT_COLUMNS, whole: bool = True
) -> list[str]:
    """Read each class's group, from rows of `class group`. Rows for other classes are passed over.

    `titles` are what a header may call the group's column. Unless the table must be `whole`,
    a class without a row gets the empty text.
    """
    rows, named_parent_first = _read_pairs(file, titles)
    known = {plain_name(name) for name in classes}
    left, right = (len(known & {plain_name(row.cells[side]) for row in rows}) for side in (0, 1))
    if named_parent_first or (named_parent_first is None and right > left):
        rows = [Row(line, cells[::-1]) for line, cells in rows]

    exact = set(classes)
    groups: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for line, (name, group) in rows:
        group = spellings.setdefault(plain_name(group) if len(group) > 1 else group, group)
        key = name if name in exact else plain_name(name)
        if groups.setdefault(key, group) != group and plain_name(name) in known:
            raise InputError(
                f"{file}, line {line}: {name!r} is in both {groups[key]!r} and {group!r}. Keep one."
            )
    matched = [groups.get(name) or groups.get(plain_name(name), "") for name in classes]
    missing = [name for name, group in zip(classes, matched, strict=True) if not group]
    if missing and (whole or not any(matched)):
        raise InputError(
            f"{file}: it has no row for {some(missing)}. Add a row of `class,group` for each; "
            "a class may be its own group."
        )
    return matched


def read_hierarchy(is_a: Location, names: Location | None, classes: Sequence[str]) -> Hierarchy:
    """Read rows of `parent child`, or WordNet's data.noun or the folder that holds it."""
    known_names = read_names(names) if names else {}
    if is_a.is_dir():
        is_a = is_a / ("dict/data.noun" if (is_a / "dict").exists() else "data.noun")
    if is_a.name == "data.noun":
        graph, own_names = _read_wordnet(is_a)
        known_names = own_names | known_names
    else:
        rows, named_parent_first = _read_pairs(is_a, _PARENT_COLUMNS)
        graph = nx.DiGraph(_unify_spelling(rows, classes))
        matches = Hierarchy(graph, known_names, is_a).matches(classes)
        # Classes are leaves, so if more of them look like roots, the columns are the other way.
        nodes = {node for matched in matches for node in matched}
        upside_down = sum(bool(graph.out_degree[n]) - bool(graph.in_degree[n]) for n in nodes) > 0
        if named_parent_first is False or (named_parent_first is None and upside_down):
            graph = graph.reverse()
    if not nx.is_directed_acyclic_graph(graph):
        cycle = [parent for parent, _ in nx.find_cycle(graph)]
        path = " > ".join([*cycle, cycle[0]])
        raise InputError(f"{is_a}: it has a cycle, {path}. Remove an edge.")
    return Hierarchy(graph, known_names, is_a)


def read_nodes(file: Location, hierarchy: Hierarchy) -> set[str]:
    """Read a node a line, by id (a name may follow) or by name."""
    lines = filter(None, map(str.strip, read_text(file).splitlines()))
    ids = [(re.split(r"[\s,;]", line)[0], line) for line in lines]
    return set(hierarchy.nodes_of([id_ if id_ in hierarchy.graph else line for id_, line in ids]))


def _unify_spelling(rows: list[Row], classes: Sequence[str]) -> Iterator[list[str]]:
    """Give `Bird` and `bird` one node, unless they are two classes or single letters."""
    exact = set(classes)
    spellings = {name.casefold(): name for name in classes}

    def node(name: str) -> str:
        name = normalize_unicode(name)
        return (
            name if name in exact or len(name) < 2 else spellings.setdefault(name.casefold(), name)
        )

    return (list(map(node, row.cells)) for row in rows)


def _read_pairs(file: Location, titles: Set[str]) -> tuple[list[Row], bool | None]:
    """The two-column rows below any title and header, and whether a header puts parents first."""
    rows = read_rows(file, max_space_columns=2)
    while len(rows) > 1 and sum(map(bool, rows[0].cells)) < 2:
        del rows[0]
    parent_first = None
    columns, width = [0, 1], 2
    for index, row in enumerate(rows[:10]):
        header = [column_name(cell) for cell in row.cells]
        parents = [i for i, name in enumerate(header) if name in titles]
        children = [i for i, name in enumerate(header) if name in _CHILD_COLUMNS - titles]
        if parents and children:
            parent_first = parents[0] < children[0]
            columns = sorted([parents[0], children[0]])
            rows = rows[index + 1 :]
            width = len(header)
            break
    for line, cells in rows:
        complete = len(cells) > columns[1] and all(cells[column] for column in columns)
        if not complete or any(cells[width:]):
            raise InputError(
                f"{file}, line {line}: expected two cells and found {some(filter(None, cells))}. "
                "With more columns, add a header that names `class` and `group`."
            )
    return [Row(line, [cells[column] for column in columns]) for line, cells in rows], parent_first


def read_names(file: Location) -> dict[str, str]:
    """Read lines of an id and its names, which may themselves hold commas."""
    lines = (line.strip().replace('"', "") for line in read_text(file).splitlines())
    pairs = (re.split(r"[\s,;]+", line, maxsplit=1) for line in lines)
    return {pair[0]: pair[1] for pair in pairs if len(pair) == 2}


def _read_wordnet(file: Location) -> tuple[nx.DiGraph, dict[str, str]]:
    """The format is WordNet's wndb(5). A node's id is `n` and its offset, as in ImageNet."""
    graph = nx.DiGraph()
    names = {}
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if not line.strip() or line.startswith("  "):  # the licence
            continue
        fields = line.partition("|")[0].split()
        try:
            node = f"n{fields[0]}"
            pointers_at = 5 + 2 * int(fields[3], 16)
        except (IndexError, ValueError):
            raise InputError(f"{file}, line {number}: not a line of WordNet's data.noun.") from None
        names[node] = ", ".join(fields[4 : pointers_at - 1 : 2]).replace("_", " ")
        graph.add_node(node)
        pointers = zip(fields[pointers_at::4], fields[pointers_at + 1 :: 4], strict=False)
        graph.add_edges_from((f"n{to}", node) for symbol, to in pointers if symbol in ("@", "@i"))
    return graph, names
