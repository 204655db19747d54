"""The settings of `univ-ray fit`."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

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
