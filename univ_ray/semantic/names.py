"""A bank of concepts from their names alone, by a CLIP- or SigLIP-style model's text tower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from univ_ray.data.class_names import (
    PROMPTS,
    NamedClass,
    list_wordnet_nouns,
    look_up_lemmas,
    name_classes,
    read_classes,
)
from univ_ray.data.hierarchy import Hierarchy
from univ_ray.evaluation.class_vectors import ClassVectors
from univ_ray.models.spec import TEXT_SPACE
from univ_ray.models.stages import Composed, Import
from univ_ray.models.text_space import TextFeatures, describe_text_head
from univ_ray.models.text_tower import TextTower, ZeroShotHead
from univ_ray.semantic.stages import Concepts, write_bank
from univ_ray.storage import Location

WORDNET = "wordnet"


@dataclass(frozen=True)
class Vocabulary:
    """Concepts as a text tower reads them."""

    classes: list[NamedClass]
    prompts: Sequence[str]

    @classmethod
    def read(cls, given: str | None) -> "Vocabulary":
        """Read a user's list or file. By default, and for `wordnet`, take WordNet's nouns."""
        if given in (None, WORDNET):  # One prompt only, since each takes minutes to embed.
            return cls(name_classes(list_wordnet_nouns()), PROMPTS[:1])
        return cls(read_classes(given or ""), PROMPTS)

    @property
    def names(self) -> list[str]:
        return [look_up_lemmas(named.label) or named.label for named in self.classes]

    def list_concepts(self, hierarchy: Hierarchy | None) -> Concepts:
        """List them as one softmax. A name that fits no node, or several, stands alone."""
        nodes = [named.label for named in self.classes]
        if hierarchy:
            pairs = zip(nodes, hierarchy.matches(nodes), strict=True)
            nodes = [matches[0] if len(matches) == 1 else label for label, matches in pairs]
        return Concepts(self.names, nodes, exclusive=len(nodes))


class TextSpaceNetwork(Composed):
    """An image tower that gives unit vectors in the space that it shares with its text tower."""

    def __init__(self, network: Import) -> None:
        super().__init__([network], TEXT_SPACE)
        self.name = network.network.name

    def head(self) -> tuple[Mapping[str, Any] | None, dict[str, np.ndarray]]:
        return describe_text_head(TextTower(self.name))


class NamedBank(ClassVectors):
    """Stores the concepts' vectors as a bank, which reads a `TextSpaceNetwork`'s output."""

    kind = "namedbank"

    def __init__(
        self, store: Location, model: str, vocabulary: Vocabulary, hierarchy: Hierarchy | None
    ) -> None:
        columns = TextFeatures(model, is_projected=True)
        super().__init__(store, columns, vocabulary.classes, vocabulary.prompts)
        self.label = f"of {len(vocabulary.classes):,} concepts"
        self.vocabulary = vocabulary
        self.hierarchy = hierarchy

    def concepts(self) -> Concepts:
        return self.vocabulary.list_concepts(self.hierarchy)

    def write(self, head: ZeroShotHead) -> None:
        write_bank(self.folder, head.weights, np.zeros(len(head.weights), np.float32))
