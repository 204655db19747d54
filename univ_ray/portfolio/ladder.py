"""The default pretrained models, and which of them a budget allows."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from univ_ray.models.spec import split_size

SMALL, BASE, LARGE = range(3)
_FIRST_SHARE = 0.55  # of the time, that the main model's features may take
_BOTH_SHARE = 0.8  # that those of one model of each family may take
_LONG_SECONDS = 75  # If the main model takes longer, the cheapest gives a first classifier.


@dataclass(frozen=True)
class Rung:
    """A default model. Each has an open licence, and needs no account."""

    name: str
    family: str
    tier: int  # Within a tier, it depends on the images which family is better.
    multiply_adds: float  # for one image

    @property
    def repository(self) -> str:
        return split_size(self.name)[0]


# By cost. DINOv2 works at any input size, and SigLIP 2 only at its own.
LADDER = [
    Rung("facebook/dinov2-small@98", "DINOv2", SMALL, 1.1e9),
    Rung("facebook/dinov2-small@140", "DINOv2", SMALL, 2.2e9),
    Rung("facebook/dinov2-small", "DINOv2", SMALL, 6.1e9),
    Rung("facebook/dinov2-base@154", "DINOv2", BASE, 10.7e9),
    Rung("google/siglip2-base-patch16-224", "SigLIP 2", BASE, 17.7e9),
    Rung("facebook/dinov2-base", "DINOv2", BASE, 23.2e9),
    Rung("facebook/dinov2-large", "DINOv2", LARGE, 81e9),
    Rung("google/siglip2-so400m-patch14-224", "SigLIP 2", LARGE, 110e9),
]
RESIZABLE_FAMILY = "DINOv2"  # It is also the one for which the fine-tuning's defaults were chosen.


@dataclass(frozen=True)
class Opening:
    """The models that a fit starts with, in order, and those that then race for the next place."""

    models: list[str]
    contenders: list[str] = field(default_factory=list)


def find_rung(model: str) -> Rung | None:
    """Return the rung of this name, or else one of the same weights at another input size."""
    same_weights = (rung for rung in LADDER if rung.repository == split_size(model)[0])
    return min(same_weights, key=lambda rung: rung.name != model, default=None)


def list_rungs(has_large_gpu: bool, unavailable: Collection[str]) -> list[Rung]:
    """List the rungs that may be used. `unavailable` holds repositories."""
    usable = (rung for rung in LADDER if rung.tier < LARGE or has_large_gpu)
    return [rung for rung in usable if rung.repository not in unavailable]


def choose_opening(rungs: list[Rung], estimate: Callable[[Rung], float], seconds: float) -> Opening:
    """Choose the strongest model that the time allows. `estimate` gives a model's seconds."""
    cheapest = rungs[0]
    affordable = [rung for rung in rungs if estimate(rung) <= _FIRST_SHARE * seconds] or [cheapest]
    top_tier = [rung for rung in affordable if rung.tier == affordable[-1].tier]
    by_family = {rung.family: rung for rung in top_tier}
    # SigLIP 2 is more often the better one, and it also reads the class names.
    main, *_ = best = sorted(by_family.values(), key=lambda rung: rung.family == RESIZABLE_FAMILY)
    other = next((rung for rung in top_tier if rung.family != main.family), None)
    first = [cheapest.name] if cheapest.tier < main.tier else []
    if other and first and estimate(main) + estimate(other) > _BOTH_SHARE * seconds:
        return Opening(first, [rung.name for rung in best])
    is_long = estimate(main) > _LONG_SECONDS and 4 * estimate(cheapest) < estimate(main)
    return Opening([cheapest.name, main.name] if is_long else [main.name])


def choose_for_fine_tuning(
    rungs: list[Rung], estimate: Callable[[Rung], float], seconds: float
) -> Opening:
    """Choose the strongest model whose features leave seven eighths of the time to fine-tune it."""
    tunable = [rung for rung in rungs if rung.family == RESIZABLE_FAMILY] or rungs
    affordable = [rung for rung in tunable if estimate(rung) <= seconds / 8]
    return Opening([(affordable or tunable[:1])[-1].name])
