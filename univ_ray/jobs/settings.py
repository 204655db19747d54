"""The settings that jobs have in common."""

from typing import Literal

from pydantic import NonNegativeInt

from univ_ray.data.settings import DataSettings, PixelSettings
from univ_ray.evaluation.protocols import ProbeSettings
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.settings import Listed, PathList, PathText, Precision, Share
from univ_ray.tracking.store import TrackingSettings


class RunSettings(PixelSettings):
    """What every command that reads images on Ray has in common."""

    max_unreadable: Share = 0.1
    precision: Literal[Precision, "int8"] = "auto"
    resources: ResourceSettings = ResourceSettings()


class JobSettings(RunSettings, DataSettings):
    """What every job has in common."""

    out: PathText
    cache: PathText | None = None
    seed: NonNegativeInt = 0
    seeds: Listed[NonNegativeInt] = []
    split_seed: NonNegativeInt = 0
    score_on: Literal["test", "val"] = "test"
    tracking: TrackingSettings = TrackingSettings()

    @property
    def every_seed(self) -> list[int]:
        return list(dict.fromkeys(self.seeds)) or [self.seed]


class TargetSettings(JobSettings):
    """The settings of the jobs that fit classifiers on targets."""

    targets: PathList
    probe: ProbeSettings = ProbeSettings()
