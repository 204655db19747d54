"""The settings of `namrank`."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from univ_ray.jobs.settings import JobSettings
from univ_ray.settings import (
    SENTENCE_ENCODER,
    Names,
    OneModel,
    PathList,
    PathText,
    Section,
    Several,
)

Loss = Literal["ranking", "infonce", "image-to-text", "text-to-image", "two-way", "cca"]
Schedule = Literal["parallel", "sequential", "sequential-parallel", "alternating"]


class TextSettings(Section):
    features: Literal["tfidf", "words", "sentence"] = "tfidf"
    vectors: PathText | None = None
    vocabulary: PositiveInt = 5000


class AlignmentSettings(Section):
    loss: Loss = "ranking"
    lam_pairs: NonNegativeFloat = 1
    lam_reverse: NonNegativeFloat = 1
    lam_visual: NonNegativeFloat = 0.001
    lam_textual: NonNegativeFloat = 0.001
    schedule: Schedule = "sequential-parallel"
    shared: bool = True
    visual_clusters: Several | None = None
    textual_clusters: Several | None = None
    nearest: PositiveInt = 1
    margin: PositiveFloat = 0.15
    temperature: PositiveFloat = 0.05
    ridge: PositiveFloat = 0.3
    directions: PositiveInt = 128
    hidden: PositiveInt = 2048
    width: PositiveInt = 512
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    input_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    epochs: PositiveInt = 12
    batch_size: Several = 128
    learning_rate: PositiveFloat = 0.003
    always_keyed = (
        "loss lam_pairs lam_reverse lam_visual lam_textual schedule shared visual_clusters "
        "textual_clusters nearest margin temperature ridge directions hidden width dropout "
        "input_dropout epochs batch_size learning_rate"
    )

    @property
    def uses_namecons(self) -> bool:
        return self.loss in ("ranking", "infonce") and bool(self.lam_visual or self.lam_textual)

    def in_effect(self) -> dict[str, Any]:
        if self.loss == "cca":
            return self.model_dump(include={"loss", "ridge", "directions"})
        used = {"loss", "hidden", "dropout", "input_dropout", "epochs", "batch_size"}
        used |= {"learning_rate"} | {
            "ranking": {"width", "lam_pairs", "lam_reverse", "margin"},
            "infonce": {"width", "lam_pairs", "lam_reverse", "temperature"},
            "two-way": {"width"},
        }.get(self.loss, set())
        if self.uses_namecons:
            used |= {"lam_visual", "lam_textual", "schedule", "shared", "nearest"}
            used |= {"visual_clusters", "textual_clusters"}
        return self.model_dump(include=used)


class NamrankSettings(JobSettings):
    targets: Annotated[PathList, Field(max_length=1)]
    captions: PathText = Field(description="captions=FILE")
    models: OneModel = []
    made_by: PathText | None = None
    out: PathText = "runs/namrank"
    methods: Names = ["ranking", "namrank", "infonce"]
    encoder: PathText = SENTENCE_ENCODER
    text: TextSettings = TextSettings()
    alignment: AlignmentSettings = AlignmentSettings()
