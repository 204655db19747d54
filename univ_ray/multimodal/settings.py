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
    """How a caption becomes a vector: tfidf, words (word vectors) or sentence (`encoder`)."""
    vectors: PathText | None = None
    """For words, a text file of word vectors."""
    vocabulary: PositiveInt = 5000
    """For tfidf, the most words."""


class AlignmentSettings(Section):
    loss: Loss = "ranking"
    """For the methods namrank and namecons: ranking or infonce. Each other method sets its own."""
    lam_pairs: NonNegativeFloat = 1
    """The weight of that loss."""
    lam_reverse: NonNegativeFloat = 1
    """The weight of its direction from a caption to the images."""
    lam_visual: NonNegativeFloat = 0.001
    """The weight of the image branch's NAMECON loss, which predicts a pair's clusters."""
    lam_textual: NonNegativeFloat = 0.001
    """The weight of the text branch's NAMECON loss."""
    schedule: Schedule = "sequential-parallel"
    """When each loss is trained: parallel, sequential, sequential-parallel or alternating."""
    shared: bool = True
    """Use one NAMECON classifier for both branches."""
    visual_clusters: Several | None = None
    """The number of clusters of images. By default a sixth of the training images."""
    textual_clusters: Several | None = None
    """The number of clusters of captions. By default a sixth of the training images."""
    nearest: PositiveInt = 1
    """How many clusters of each side a pair's NAMECON target has."""
    margin: PositiveFloat = 0.15
    """The margin of the ranking loss."""
    temperature: PositiveFloat = 0.05
    """The temperature of the infonce loss."""
    ridge: PositiveFloat = 0.3
    """For cca, the penalty, in units of the features' mean variance."""
    directions: PositiveInt = 128
    """For cca, the width of the shared space."""
    hidden: PositiveInt = 2048
    """The width of each branch's first layer."""
    width: PositiveInt = 512
    """The width of the shared space."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """Dropout after the first layer."""
    input_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """Dropout of image features and of words."""
    epochs: PositiveInt = 12
    """Passes over the training images."""
    batch_size: Several = 128
    """In images, for all workers together."""
    learning_rate: PositiveFloat = 0.003
    """The peak rate."""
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
    """The images that the captions describe, or a file of their features (`--target`)."""
    captions: PathText
    """The file of captions."""
    models: OneModel = []
    """The [model](models.md#naming-a-model) that gives the images' features (`--model`)."""
    made_by: PathText | None = None
    """For a file of ready features, the model that made them."""
    out: PathText = "runs/namrank"
    methods: Names = ["ranking", "namrank", "infonce"]
    """The [methods](retrieval.md) to compare."""
    encoder: PathText = SENTENCE_ENCODER
    """The Hugging Face model that embeds text."""
    text: TextSettings = TextSettings()
    alignment: AlignmentSettings = AlignmentSettings()
