"""The zero-shot methods: which side information each embeds, and how."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from univ_ray.config import Preset
from univ_ray.evaluation.classifier import Classifier
from univ_ray.zeroshot.coding import Coding
from univ_ray.zeroshot.settings import EmbeddingSettings
from univ_ray.zeroshot.side_information import SideInformation


@dataclass(frozen=True, kw_only=True)
class ZeroShotMethod(Preset):
    kinds: tuple[str, ...]  # of side information
    early: bool = False  # Several kinds are concatenated, and not trained apart.


_BOTH = ("attributes", "hierarchy")
METHODS = {
    "ale": ZeroShotMethod("Label embedding with attributes (ALE).", kinds=("attributes",)),
    "ale-binary": ZeroShotMethod(
        "ALE with attributes that are present or absent.",
        {"values": "binary"},
        kinds=("attributes",),
    ),
    "dap": ZeroShotMethod(
        "Direct attribute prediction (DAP).", {"objective": "dap"}, kinds=("attributes",)
    ),
    "hle": ZeroShotMethod(
        "Label embedding with each class's ancestors (HLE).", kinds=("hierarchy",)
    ),
    "ahle-early": ZeroShotMethod(
        "Attributes and ancestors, concatenated.", kinds=_BOTH, early=True
    ),
    "ahle-late": ZeroShotMethod("The mean of ALE's and HLE's scores.", kinds=_BOTH),
    "text": ZeroShotMethod(
        "Sentence embeddings of the classes' names or descriptions.", kinds=("text",)
    ),
    "identity": ZeroShotMethod(
        "No side information: a classifier for each class.",
        {"mu": None, "centre": False},
        kinds=("identity",),
    ),
    "gaussian": ZeroShotMethod(
        "No side information: random embeddings.", {"mu": None}, kinds=("gaussian",)
    ),
    "wsabie": ZeroShotMethod(
        "No side information: learnt embeddings (WSABIE).", {"mu": 0}, kinds=("gaussian",)
    ),
}


@dataclass
class Estimator:
    """One method, ready to be fitted on any of a data set's rows."""

    information: Sequence[SideInformation]
    early: bool
    settings: EmbeddingSettings
    classes: list[str]
    seed: int
    device: str

    def __post_init__(self) -> None:
        self.vectors = [one.vectors(self.seed) for one in self.information]

    def fit(self, features: np.ndarray, labels: np.ndarray, few_shot: bool = False) -> Classifier:
        """Fit a classifier of all the classes. Only few-shot learning moves their embeddings."""
        from univ_ray.zeroshot.embedding import LabelEmbedding

        options = self.settings.model_dump(exclude=set() if few_shot else {"mu"})
        options |= {"random_state": self.seed % 2**32, "device": self.device}
        parts = self.vectors
        if self.early:  # Each part is coded alone, so that the wider does not outweigh the other.
            coding = options["values"], options["centre"], options["normalize"]
            parts = [np.hstack([Coding.fit(v[np.unique(labels)], *coding)(v) for v in parts])]
            options["values"] = "continuous"
        weights, biases = [], []
        for vectors in parts:
            model = LabelEmbedding(**options).fit(features, labels, vectors)
            embedded = model.embed_classes(vectors)
            weights.append(embedded @ model.coef_)
            biases.append(embedded @ model.intercept_)
        embedding = {}
        if len(self.information) == 1 and self.information[0].recipe:
            embedding = {"weights": model.coef_, "biases": model.intercept_}
            embedding |= asdict(model.coding_) | dict(self.information[0].recipe)
        mean = np.mean(weights, axis=0), np.mean(biases, axis=0)
        return Classifier(*mean, self.classes, False, "hinge", embedding)
