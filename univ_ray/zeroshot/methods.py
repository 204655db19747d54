"""The zero-shot methods: which side information each embeds, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from univ_ray.evaluation.classifier import Classifier
from univ_ray.settings import EmbeddingSettings
from univ_ray.zeroshot.coding import Coding
from univ_ray.zeroshot.sides import Side


@dataclass(frozen=True)
class Recipe:
    about: str
    sides: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # of `EmbeddingSettings`
    early: bool = False  # Several sides are concatenated, and not trained apart.


_BOTH = ("attributes", "hierarchy")
METHODS = {
    "ale": Recipe("Label embedding with attributes (ALE).", ("attributes",)),
    "ale-binary": Recipe(
        "ALE with attributes that are present or absent.", ("attributes",), {"values": "binary"}
    ),
    "dap": Recipe("Direct attribute prediction (DAP).", ("attributes",), {"objective": "dap"}),
    "hle": Recipe("Label embedding with each class's ancestors (HLE).", ("hierarchy",)),
    "ahle-early": Recipe("Attributes and ancestors, concatenated.", _BOTH, early=True),
    "ahle-late": Recipe("The mean of ALE's and HLE's scores.", _BOTH),
    "text": Recipe("Sentence embeddings of the classes' names or descriptions.", ("text",)),
    "identity": Recipe(
        "No side information: a classifier for each class.",
        ("identity",),
        {"mu": None, "centre": False},
    ),
    "gaussian": Recipe("No side information: random embeddings.", ("gaussian",), {"mu": None}),
    "wsabie": Recipe("No side information: learnt embeddings (WSABIE).", ("gaussian",), {"mu": 0}),
}


class Learner:
    """One method, ready to be fitted on any of a data set's rows."""

    def __init__(
        self,
        sides: Sequence[Side],
        early: bool,
        settings: EmbeddingSettings,
        classes: list[str],
        seed: int,
        device: str,
    ) -> None:
        self.sides, self.early, self.settings, self.classes = sides, early, settings, classes
        self.vectors = [side.vectors(seed) for side in sides]
        self.run_options: dict[str, Any] = {"random_state": seed % 2**32, "device": device}

    def fit(self, features: np.ndarray, labels: np.ndarray, few_shot: bool = False) -> Classifier:
        """For all the classes. Only few-shot learning moves their embeddings."""
        from univ_ray.zeroshot.embedding import LabelEmbedding

        options = self.settings.model_dump(exclude=set() if few_shot else {"mu"})
        parts = self.vectors
        if self.early:  # Each part is coded alone, so that the wider does not outweigh the other.
            coding = options["values"], options["centre"], options["normalize"]
            parts = [np.hstack([Coding.fit(v[np.unique(labels)], *coding)(v) for v in parts])]
            options["values"] = "continuous"
        weights, biases = [], []
        for vectors in parts:
            model = LabelEmbedding(**options, **self.run_options).fit(features, labels, vectors)
            embedded = model.embed_classes(vectors)
            weights.append(embedded @ model.coef_)
            biases.append(embedded @ model.intercept_)
        embedding = {}
        if len(self.sides) == 1 and self.sides[0].recipe:
            embedding = {"weights": model.coef_, "biases": model.intercept_}
            embedding |= asdict(model.coding_) | dict(self.sides[0].recipe)
        mean = np.mean(weights, axis=0), np.mean(biases, axis=0)
        return Classifier(*mean, self.classes, False, "hinge", embedding)
