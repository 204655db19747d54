"""The zero-shot methods: which side information each embeds, and how."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from univ_ray.config import Preset
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.image_classifier import NAMES_WEIGHT
from univ_ray.zeroshot.coding import Coding
from univ_ray.zeroshot.settings import EmbeddingSettings
from univ_ray.zeroshot.side_information import SideInformation


@dataclass(frozen=True, kw_only=True)
class ZeroShotMethod(Preset):
    kinds: tuple[str, ...]  # of side information
    early: bool = False  # Several kinds are concatenated, and not trained apart.
    uses_names: bool = False  # The model's own text tower scores the classes' names too.


_PENALTY = 1e-3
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
    "names": ZeroShotMethod(
        "The model's own text tower on the classes' names, with no training.",
        kinds=(),
        uses_names=True,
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
METHODS |= {
    f"{name}+names": replace(
        method, about=f"{name} and names, weighed on held-out classes.", uses_names=True
    )
    for name, method in METHODS.items()
    if method.kinds and set(method.kinds) <= {"attributes", "hierarchy", "text"}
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
    names: tuple[np.ndarray, float] | None = None  # what `StoredNames.read` returns

    def __post_init__(self) -> None:
        self.vectors = [source.vectors(self.seed) for source in self.information]

    @property
    def is_trained(self) -> bool:
        """Whether it learns from the seen classes, as names alone do not."""
        return bool(self.information)

    def fit(self, features: np.ndarray, labels: np.ndarray, few_shot: bool = False) -> Classifier:
        """Fit a classifier of all the classes. Only few-shot learning moves their embeddings."""
        if self.names is None:
            return self._fit_embedding(features, labels, few_shot)
        vectors, factor = self.names
        if not self.is_trained:
            biases = np.zeros(len(vectors), np.float32)
            return Classifier(
                vectors, biases, self.classes, False, "logistic", {NAMES_WEIGHT: factor}
            )
        of_embedding, of_names = self._weigh_against_names(features, labels, vectors)
        learnt = self._fit_embedding(features, labels, few_shot)
        embedding = dict(learnt.embedding)
        if embedding:
            embedding |= {key: of_embedding * embedding[key] for key in ("weights", "biases")}
            embedding[NAMES_WEIGHT] = of_names * factor
        weights = of_embedding * learnt.weights + of_names * vectors
        biases = of_embedding * learnt.biases
        return Classifier(weights, biases, self.classes, False, "logistic", embedding)

    def _weigh_against_names(
        self, features: np.ndarray, labels: np.ndarray, vectors: np.ndarray
    ) -> list[float]:
        """Find the weights of both scores, with a third of the training classes as unseen ones."""
        classes = np.random.default_rng(self.seed).permutation(np.unique(labels))
        hidden = np.sort(classes[: max(2, len(classes) // 3)])
        is_hidden = np.isin(labels, hidden)
        learnt = self._fit_embedding(features[~is_hidden], labels[~is_hidden], few_shot=False)
        queries = features[is_hidden]
        margins = np.stack([learnt.margins(queries)[:, hidden], queries @ vectors[hidden].T])
        return fit_score_weights(margins, np.searchsorted(hidden, labels[is_hidden]))

    def _fit_embedding(
        self, features: np.ndarray, labels: np.ndarray, few_shot: bool
    ) -> Classifier:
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


def fit_score_weights(margins: np.ndarray, truth: np.ndarray) -> list[float]:
    """Fit positive weights for several classifiers' margins (classifiers x rows x classes).

    They maximise the likelihood of the sum's softmax, in which each class counts alike. A light
    penalty keeps them finite where the rows are separable, and then near each other.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    spreads = (margins - margins.mean(2, keepdims=True)).std((1, 2)).clip(min=1e-12)
    standard = margins.astype(float) / spreads[:, None, None]
    row_weights = 1 / np.bincount(truth)[truth]

    def loss(weights: np.ndarray) -> float:
        logs = log_softmax(np.tensordot(weights, standard, 1), axis=1)
        likelihood = np.average(logs[np.arange(len(truth)), truth], weights=row_weights)
        return float(_PENALTY * weights @ weights - likelihood)

    best = minimize(loss, np.ones(len(margins)), bounds=[(1e-3, None)] * len(margins))
    return (best.x / spreads).tolist()
