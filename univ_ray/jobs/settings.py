"""The settings that jobs have in common."""

from typing import Literal

from pydantic import NonNegativeInt

from univ_ray.data.settings import DataSettings, PixelSettings
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.models.names import members
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.settings import Listed, PathList, PathText, Precision, Share
from univ_ray.tracking.store import TrackingSettings


class RunSettings(PixelSettings):
    """What every command that reads images on Ray has in common."""

    max_unreadable: Share = 0.1
    """The largest share of a data set's images that may be unreadable."""
    precision: Literal[Precision, "int8"] = "auto"
    """Of feature extraction: fp32, bf16, [int8](models.md#int8), or auto, which is bf16 where the
    hardware computes in it."""
    resources: ResourceSettings = ResourceSettings()


class JobSettings(RunSettings, DataSettings):
    """What every job has in common."""

    out: PathText
    """The folder for results (`--out`): local, s3:// or gs://."""
    cache: PathText | None = None
    """Where [stages](architecture.md#stages) are kept, by default in OUT/stages. Jobs can share it,
    also at the same time."""
    seed: NonNegativeInt = 0
    """Seeds the networks, the clustering, SGD and the k-shot draws."""
    seeds: Listed[NonNegativeInt] = []
    """Repeat the comparison with each of these in place of `seed`, and report means with
    [intervals](methods.md#intervals). The first seed's models are saved."""
    split_seed: NonNegativeInt = 0
    """Seeds the missing splits and the order of the shards. It is apart from `seed`, so that seeds
    are compared on the same test images."""
    score_on: Literal["test", "val"] = "test"
    """With val, scores come from the validation splits and no test label is used. Use it while you
    choose."""
    tracking: TrackingSettings = TrackingSettings()

    @property
    def model_names(self) -> list[str]:
        given = [*getattr(self, "models", []), getattr(self, "bank", None)]
        if (train := getattr(self, "train", None)) and train.pretrained:
            given.append(train.backbone)
        return [part for name in filter(None, given) for part in members(name)]

    @property
    def every_seed(self) -> list[int]:
        return list(dict.fromkeys(self.seeds)) or [self.seed]


class TargetSettings(JobSettings):
    """The settings of the jobs that fit classifiers on targets."""

    targets: PathList
    """Data sets to score on (`--target`). Each is named after its folder or file, with its parent
    where two would collide."""
    probe: ProbeSettings = ProbeSettings()
