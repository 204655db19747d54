"""The settings of `semantic`."""

from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from univ_ray.data.taxonomy import TaxonomySettings
from univ_ray.jobs.settings import TargetSettings
from univ_ray.settings import Listed, Names, OneModel, PathText, Section

Level = Literal["superordinate", "basic", "subordinate"]


class SignatureSettings(Section):
    top_k: PositiveInt = 50
    alpha: PositiveFloat | None = None
    subordinates: PositiveInt | None = 50
    levels: Annotated[Listed[Level], Field(min_length=1)] = list(get_args(Level))
    pooling: Literal["max", "sum"] = "max"
    boxes: PathText | None = None


class DetectorSettings(Section):
    lam: PositiveFloat | None = None
    positives: PositiveInt = 1000
    negatives: PositiveInt = 100
    always_keyed = "lam positives negatives"


class SemanticSettings(TargetSettings):
    source: PathText | None = None
    models: OneModel = []
    bank: PathText | None = None
    out: PathText = "runs/semantic"
    methods: Names | None = None
    hierarchy: TaxonomySettings = TaxonomySettings()
    detectors: DetectorSettings = DetectorSettings()
    signature: SignatureSettings = SignatureSettings()
