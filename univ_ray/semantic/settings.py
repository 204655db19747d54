"""The settings of `semantic`."""

from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from univ_ray.data.taxonomy import TaxonomySettings
from univ_ray.jobs.settings import TargetSettings
from univ_ray.settings import Listed, Names, OneModel, PathText, Section

Level = Literal["superordinate", "basic", "subordinate"]


class SignatureSettings(Section):
    top_k: PositiveInt = 50
    """The number of concepts that topk and lsf keep."""
    alpha: PositiveFloat | None = None
    """CBS's threshold. By default a hundredth of its limit, log2(C) / C for C concepts."""
    subordinates: PositiveInt | None = 50
    """The number of subordinate concepts that D-CL keeps. null keeps them all."""
    levels: Annotated[Listed[Level], Field(min_length=1)] = list(get_args(Level))
    """The categorical levels that D-CL keeps."""
    power: PositiveFloat | None = None
    """The kept scores are raised to this power. By default 0.25 for a bank from names, whose
    softmax is steep, and else 1."""
    pooling: Literal["max", "sum"] = "max"
    """How the scores of an image's regions are combined: max or sum."""
    boxes: PathText | None = None
    """A table of boxes, to use as the regions in place of a grid."""


class DetectorSettings(Section):
    lam: PositiveFloat | None = None
    """The detectors' L2 penalty. By default it is chosen."""
    positives: PositiveInt = 1000
    """The most images of one concept."""
    negatives: PositiveInt = 100
    """The number of negative images for each positive one."""
    always_keyed = "lam positives negatives"


class SemanticSettings(TargetSettings):
    source: PathText | None = None
    """The data set whose classes become the concepts (`--source`)."""
    models: OneModel = []
    """The [model](models.md#naming-a-model) whose features the detectors read (`--model`). For a
    bank from names, a CLIP- or SigLIP-style one, by default SigLIP 2 base."""
    concepts: PathText | None = None
    """Concepts that the model's text tower detects by name, with no training: `wordnet` for 10,450
    nouns, names between commas, or a file. `wordnet` is the default for a model with no source."""
    bank: PathText | None = None
    """In place of a model: a pretrained classifier, or a saved model whose detectors are kept."""
    out: PathText = "runs/semantic"
    methods: Names | None = None
    """The [signatures](semantic.md) to compare. By default, those that the inputs allow."""
    hierarchy: TaxonomySettings = TaxonomySettings()
    detectors: DetectorSettings = DetectorSettings()
    signature: SignatureSettings = SignatureSettings()
