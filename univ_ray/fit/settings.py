"""The settings of `univ-ray fit`."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from univ_ray.jobs.settings import TargetSettings
from univ_ray.settings import Listed, PathText
from univ_ray.training.settings import TopSettings


class FitSettings(TargetSettings):
    sources: Listed[PathText] = []
    models: Listed[PathText] = []
    minutes: PositiveFloat = 10
    out: PathText = "runs/fit"
    top: TopSettings = TopSettings()
    trials: NonNegativeInt = 32
    trunk_gb: NonNegativeFloat = 20
