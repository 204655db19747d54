"""The protocols that score frozen features, and their settings. `protocols` holds their code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from univ_ray.data.samples import Samples, single_labels
from univ_ray.errors import suggest
from univ_ray.evaluation.metrics import PER_CLASS
from univ_ray.settings import Listed, Section

STACKED = "stacked"  # It has stages of its own, in `head_stages`, since it weighs layers and names.
_UNEQUAL = 3  # the largest class's size over the smallest's, from which scores are per class


@dataclass(frozen=True)
class Protocol:
    """What a job must know of a protocol to plan it and to report it."""

    about: str  # completes "Scored by"
    reads: str = ""  # the settings that it uses, beside `metric`
    draws: bool = False  # whether the seed matters
    uses_gpu: bool = True
    is_sgd: bool = False


def _sgd(about: str, reads: str = "") -> Protocol:
    reads = f"lam step decay average epochs patience {reads}"
    return Protocol(about, reads, draws=True, is_sgd=True)


PROTOCOLS = {
    STACKED: Protocol("linear classifiers on layers and class names, stacked by cross-validation"),
    "svm": Protocol("one-vs-rest linear SVMs on frozen features", "lam"),
    "logistic": Protocol("logistic regression on frozen features", "lam"),
    "knn": Protocol("weighted nearest neighbours among frozen features", uses_gpu=False),
    "kshot": Protocol(
        "linear SVMs on a few examples of each class, averaged over repeated draws",
        "lam shots draws",
        draws=True,
    ),
    "retrieval": Protocol(
        "cosine retrieval, with each image as a query", "retrieved", uses_gpu=False
    ),
    "u-ovr": _sgd("one-vs-rest SGD"),
    "w-ovr": _sgd("one-vs-rest SGD with weighted positives", "rho"),
    "mul": _sgd("multiclass SGD"),
    "rnk": _sgd("ranking SGD"),
    "war": _sgd("weighted approximate ranking SGD"),
}


class ProbeSettings(Section):
    protocol: str = "svm"
    """How features are scored: `stacked`, `svm`, `logistic`, `knn`, `kshot`, `retrieval`, or one of
    the SGD objectives `u-ovr`, `w-ovr`, `mul`, `rnk` and `war`."""
    metric: Literal["auto", "accuracy", "mean_per_class_accuracy"] = "auto"
    """What is scored, and what decisions aim at. `auto` is per class if the largest class has at
    least three times the images of the smallest. Multi-label targets are scored by mAP."""
    parts: Literal["all", "chosen"] = "all"
    """`chosen` weighs a model's networks and inner layers for each target, by cross-validation."""
    lam: PositiveFloat | None = None
    """The L2 penalty. By default `svm` and `logistic` choose it, and SGD has none."""
    rho: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """For `w-ovr`, the weight of a class's positives together."""
    step: Annotated[Listed[PositiveFloat], Field(min_length=1)] | None = None
    """SGD's step, or several to choose among. By default one that suits the objective."""
    decay: bool = False
    """Shrink SGD's step as 1 / (lam * t)."""
    average: bool = True
    """Return the running average of SGD's weights."""
    epochs: PositiveInt = 50
    """The most passes of SGD over the rows."""
    patience: NonNegativeInt = 3
    """SGD stops after this many epochs without a gain on the validation split; 0 never stops."""
    shots: PositiveInt = 5
    """For `kshot`, the examples of each class."""
    draws: Annotated[int, Field(ge=2)] = 10
    """For `kshot`, how often they are drawn."""
    retrieved: PositiveInt = 10
    """For `retrieval`, the K of mAP@K."""

    always_keyed = (
        "protocol metric lam rho step decay average epochs patience shots draws retrieved"
    )

    @model_validator(mode="after")
    def _consistent(self) -> ProbeSettings:
        if self.protocol not in PROTOCOLS:
            remedy = suggest(self.protocol, PROTOCOLS).removesuffix(".")
            raise ValueError(f"there is no protocol {self.protocol!r}. {remedy}")
        if self.decay and not self.lam:
            raise ValueError("a decaying step is 1 / (lam * t), so decay needs lam. Set it")
        if not self.patience and len(self.step or ()) > 1:
            raise ValueError("choosing among steps needs validation, so patience must be above 0")
        return self

    def for_target(self, samples: Samples) -> ProbeSettings:
        """Return these settings with `metric=auto` decided, by the target's training labels."""
        if self.metric != "auto":
            return self
        sizes = np.bincount(single_labels(samples.table.filter(samples.splits() != "test")))
        is_unequal = sizes.max() >= _UNEQUAL * sizes[sizes > 0].min()
        is_per_class = is_unequal and samples.task == "single-label"
        return self.model_copy(update={"metric": PER_CLASS if is_per_class else "accuracy"})

    @property
    def measures(self) -> str:
        return f"map@{self.retrieved}" if self.protocol == "retrieval" else self.metric

    @property
    def is_stacked(self) -> bool:
        return self.protocol == STACKED

    @property
    def about(self) -> str:
        return PROTOCOLS[self.protocol].about

    def in_effect(self) -> dict[str, Any]:
        """Return only what the protocol reads, so that changing the rest computes nothing anew."""
        reads = PROTOCOLS[self.protocol].reads.split()
        return self.model_dump(include={"protocol", "metric", *reads})


class HeadSettings(ProbeSettings):
    """The same settings, for a job whose default is the stacked head."""

    protocol: str = STACKED
    """How features are scored. `stacked` weighs layers and class names, and needs no test split.
    The others are those of `transfer`, and are scored on a test split, drawn if need be."""
