"""The settings of `zeroshot`."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from univ_ray.data.taxonomy import TaxonomySettings
from univ_ray.jobs.settings import JobSettings
from univ_ray.settings import SENTENCE_ENCODER, Listed, Names, OneModel, PathList, PathText, Section


class EmbeddingSettings(Section):
    objective: Literal["war", "mul", "rnk", "ridge", "dap"] = "war"
    """war, mul, rnk, ridge or dap."""
    lam: PositiveFloat | None = None
    """The L2 penalty on the mapping. By default SGD has none, ridge has 0.03 / width, and dap
    chooses it."""
    step: PositiveFloat = 0.02
    """SGD's step."""
    epochs: PositiveInt | None = None
    """SGD's epochs. By default enough for 80,000 rows, and at least 3."""
    mu: NonNegativeFloat | None = 0.01
    """With `shots`, how strongly the class embeddings are held to the given ones. null fixes
    them."""
    values: Literal["continuous", "binary", "signed"] = "continuous"
    """continuous; or binary (0, 1) or signed (-1, +1), cut at the seen classes' overall mean."""
    centre: bool = True
    """Subtract the mean of the seen classes' embeddings."""
    normalize: bool = True
    """Scale each class embedding to unit length."""
    dimensions: PositiveInt | None = None
    """Shorten the class embeddings to this many dimensions."""
    shorten: Literal["svd", "sample"] = "svd"
    """How they are shortened: by svd, or by a random sample of the attributes."""
    always_keyed = "objective lam step epochs mu values centre normalize dimensions shorten"

    def in_effect(self, few_shot: bool) -> dict[str, Any]:
        if self.objective == "dap":
            return self.model_dump(include={"objective", "lam"})
        unused = {"step", "epochs", "mu"} if self.objective == "ridge" else set()
        return self.model_dump(exclude=unused if few_shot else unused | {"mu"})


class ZeroshotSettings(JobSettings):
    targets: Annotated[PathList, Field(max_length=1)]
    """The data set whose classes are split into seen and unseen ones (`--target`)."""
    models: OneModel = []
    """The [model](models.md#naming-a-model) that gives the features (`--model`). Without one, the
    target is a file of features."""
    out: PathText = "runs/zeroshot"
    methods: Names | None = None
    """The [methods](zeroshot.md) to compare. By default, those that the inputs allow."""
    attributes: PathText | None = None
    """A table of each class's attributes, or AwA's or CUB's folder."""
    descriptions: PathText | None = None
    """Rows of `class,description`, for the methods text and names. By default the class names
    are used."""
    unseen: PathText | None = None
    """A file with an unseen class on each line. By default they are [found or
    drawn](zeroshot.md#inputs)."""
    encoder: PathText = SENTENCE_ENCODER
    """The Hugging Face model that embeds text."""
    hierarchy: TaxonomySettings = TaxonomySettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    generalised: bool = True
    """Also score the seen and the unseen classes together."""
    shots: Listed[PositiveInt] = []
    """Also score with each of these numbers of training images for an unseen class."""
    draws: PositiveInt = 3
    """How often those images are drawn."""
