"""The settings of `zeroshot`."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from univ_ray.data.taxonomy import TaxonomySettings
from univ_ray.jobs.settings import JobSettings
from univ_ray.settings import SENTENCE_ENCODER, Listed, Names, OneModel, PathList, PathText, Section


class EmbeddingSettings(Section):
    objective: Literal["war", "mul", "rnk", "ridge", "dap"] = "war"
    lam: PositiveFloat | None = None
    step: PositiveFloat = 0.02
    epochs: PositiveInt | None = None
    mu: NonNegativeFloat | None = 0.01
    values: Literal["continuous", "binary", "signed"] = "continuous"
    centre: bool = True
    normalize: bool = True
    dimensions: PositiveInt | None = None
    shorten: Literal["svd", "sample"] = "svd"
    always_keyed = "objective lam step epochs mu values centre normalize dimensions shorten"

    def in_effect(self, few_shot: bool) -> dict[str, Any]:
        if self.objective == "dap":
            return self.model_dump(include={"objective", "lam"})
        unused = {"step", "epochs", "mu"} if self.objective == "ridge" else set()
        return self.model_dump(exclude=unused if few_shot else unused | {"mu"})


class ZeroshotSettings(JobSettings):
    targets: Annotated[PathList, Field(max_length=1)]
    models: OneModel = []
    out: PathText = "runs/zeroshot"
    methods: Names | None = None
    attributes: PathText | None = None
    descriptions: PathText | None = None
    unseen: PathText | None = None
    encoder: PathText = SENTENCE_ENCODER
    hierarchy: TaxonomySettings = TaxonomySettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    generalised: bool = True
    shots: Listed[PositiveInt] = []
    draws: PositiveInt = 3
