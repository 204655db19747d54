"""Side information: each kind gives a vector for every class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np

from univ_ray.data.class_names import to_words
from univ_ray.data.hierarchy import read_groups
from univ_ray.data.named import locate
from univ_ray.data.taxonomy import find_class_nodes, read_taxonomy
from univ_ray.errors import InputError, some
from univ_ray.models.checkpoints import pin
from univ_ray.models.names import identify
from univ_ray.storage import digest
from univ_ray.zeroshot.attributes import read_attributes
from univ_ray.zeroshot.settings import ZeroshotSettings

_RANDOM_WIDTH = 128
TEXT_COLUMNS = {"description", "text", "definition"}


@dataclass(frozen=True)
class SideInformation:
    kind: str
    known: list[Any]  # for each class: its attributes, its nodes or its text
    # What a saved model needs, to make such a vector for a new class.
    recipe: Mapping[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        encoder = identify(self.recipe["encoder"]) if self.kind == "text" else []
        return digest([self.kind, self.known, self.recipe, encoder])

    def vectors(self, seed: int) -> np.ndarray:
        match self.kind:
            case "identity":
                return np.eye(len(self.known))
            case "gaussian":
                return np.random.default_rng(seed).normal(size=(len(self.known), _RANDOM_WIDTH))
            case "hierarchy":
                nodes = sorted({node for ancestors in self.known for node in ancestors})
                return np.array([np.isin(nodes, ancestors) for ancestors in self.known], float)
            case "text":
                from univ_ray.models.text import embed_texts

                return embed_texts(self.known, self.recipe["encoder"])
        return np.array(self.known)


def read_side_information(
    kind: str, settings: ZeroshotSettings, classes: Sequence[str]
) -> SideInformation:
    if kind == "attributes":
        if not settings.attributes:
            raise InputError("This method needs a table of attributes. Set attributes=PATH.")
        table = read_attributes(locate(settings.attributes))
        return SideInformation(kind, table.of(classes).tolist(), {"attributes": table.names})
    if kind == "hierarchy":
        return SideInformation(kind, _ancestors(settings, classes))
    if kind == "text":
        texts = to_words(classes)
        if settings.descriptions:
            texts = read_groups(locate(settings.descriptions), classes, TEXT_COLUMNS)
        return SideInformation(kind, texts, {"encoder": pin(settings.encoder)})
    return SideInformation(kind, list(classes))


def _ancestors(settings: ZeroshotSettings, classes: Sequence[str]) -> list[list[str]]:
    """List for each class itself, its node, and all above that."""
    files = settings.hierarchy
    hierarchy = read_taxonomy(files, classes)
    class_nodes = find_class_nodes(hierarchy, files, classes)
    if files.under:  # All that is known of such a class is that it is one of these.
        class_nodes = [nodes or hierarchy.nodes_of([files.under]) for nodes in class_nodes]
    unclear = [name for name, nodes in zip(classes, class_nodes, strict=True) if len(nodes) != 1]
    if unclear and not files.under:
        raise InputError(
            f"{hierarchy.file}: no node, or several, fit {some(unclear)}. Set "
            "hierarchy.class_nodes to a table of `class,node`, or hierarchy.under to a node "
            "above all the classes."
        )
    above = [
        [{node, *nx.ancestors(hierarchy.graph, node)} for node in nodes] for nodes in class_nodes
    ]
    return [
        [f"class {name}", *sorted(set.intersection(*senses))]  # true in every sense of the name
        for name, senses in zip(classes, above, strict=True)
    ]
