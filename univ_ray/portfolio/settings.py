"""The settings of `univ-ray fit`."""

import math

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from univ_ray.evaluation.latency import Cost
from univ_ray.evaluation.settings import HeadSettings
from univ_ray.jobs.settings import TargetSettings
from univ_ray.settings import Listed, PathText
from univ_ray.training.settings import FineTuneSettings, HierarchySettings, TopSettings


class FitSettings(TargetSettings):
    sources: Listed[PathText] = []
    """Data sets to fine-tune on (`--source`). By default, the targets' training splits."""
    models: Listed[PathText] = []
    """[Models](models.md#naming-a-model) to start from (`--model`). The first is fine-tuned.
    By default, the [strongest](fit.md#the-default-models) that the budget allows."""
    minutes: PositiveFloat = 10
    """The budget (`--minutes`), over all runs."""
    max_ms: PositiveFloat | None = None
    """The [limit](small-models.md) on the milliseconds for one image (`--max-ms`)."""
    max_mb: PositiveFloat | None = None
    """The limit on the exported model's megabytes (`--max-mb`)."""
    unlabelled: PathText | None = None
    """Images without labels, from which a model within the limit learns (`--unlabelled`)."""
    students: Listed[PathText] = []
    """The small models to try under a limit. By default, those that meet it of a built-in list."""
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    """The width and height of the images on which models are timed. By default, the targets'."""
    out: PathText = "runs/fit"
    probe: HeadSettings = HeadSettings()
    finetune: FineTuneSettings = FineTuneSettings()
    top: TopSettings = TopSettings()
    hierarchy: HierarchySettings = HierarchySettings()
    trials: NonNegativeInt = 16
    """The most trials of the [search](fine-tuning.md#the-search) before a long fine-tuning."""
    trunk_gb: NonNegativeFloat = 20
    """The most GiB of activations to cache for a small set's fine-tuning on CPUs."""

    @property
    def cross_validates(self) -> bool:
        """Whether a target that has no test split is cross-validated, and none is drawn."""
        return self.probe.is_stacked

    @property
    def limit(self) -> str:
        """The limit on latency and size, in words. It is empty if there is none."""
        parts = (self.max_ms, "ms"), (self.max_mb, "MB")
        return " and ".join(f"{value:g} {unit}" for value, unit in parts if value)

    def exceeds_limit_by(self, cost: Cost) -> float:
        """Return the larger of a cost's ratios to its limits."""
        return max(cost.ms / (self.max_ms or math.inf), cost.mb / (self.max_mb or math.inf))

    def allows(self, cost: Cost) -> bool:
        return self.exceeds_limit_by(cost) <= 1

    @property
    def model_names(self) -> list[str]:
        return [*super().model_names, *self.students]
