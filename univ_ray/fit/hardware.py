"""How fast this machine or cluster is, and the pretrained model that suits it."""

import math
import time
from dataclasses import dataclass

from univ_ray.runtime.plan import Demand, ResourceSettings
from univ_ray.runtime.session import intended

# Each with its multiply-adds for an image. DINOv2 leads our frozen benchmarks at every cost.
DEFAULT_MODELS = {
    "facebook/dinov2-small@98": 1.1e9,
    "facebook/dinov2-small@140": 2.2e9,
    "facebook/dinov2-small": 6.1e9,
    "facebook/dinov2-base": 23e9,
}
_PASS_SHARE = 1 / 8  # of the budget, for the default model's pass over the images
_ALL_LANES = Demand(lanes=1024)
_NETWORK_EFFICIENCY = 0.55  # of a plain matrix product's rate
_GPU_RATE = 5e12  # A T4 reaches it. The first pass corrects it.
_CORES_PER_LANE = 4
_MEASURE_SECONDS = 0.1


@dataclass(frozen=True)
class Hardware:
    units: int  # GPUs, or cores
    gpu: bool
    rate: float  # multiply-adds a second, on one unit

    @classmethod
    def measure(cls, resources: ResourceSettings, precision: str) -> "Hardware":
        plan, _ = intended(resources, _ALL_LANES)
        rate = _GPU_RATE if plan.gpu else _NETWORK_EFFICIENCY * _core_rate(precision)
        return cls(plan.capacity, plan.gpu, rate)

    @property
    def wide_lanes(self) -> int:
        """Lanes for stages of unequal length: on few cores, one, so that none idles at the end."""
        return self.units if self.gpu else max(1, self.units // _CORES_PER_LANE)

    def default_model(self, images: int, seconds: float) -> str:
        """Name the best model that leaves most of the time for improving on it."""
        affordable = _PASS_SHARE * seconds * self.units * self.rate / images
        names = list(DEFAULT_MODELS)
        return [names[0], *(name for name in names if DEFAULT_MODELS[name] <= affordable)][-1]

    def __str__(self) -> str:
        return f"{self.units} {'GPU' if self.gpu else 'core'}{'s' * (self.units > 1)}"


def _core_rate(precision: str) -> float:
    import torch

    from univ_ray.models.devices import autocast

    tokens, weights = torch.ones(1024, 384), torch.ones(384, 1536)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    fastest = math.inf
    end = time.perf_counter() + _MEASURE_SECONDS
    with autocast(torch.device("cpu"), precision):
        while (started := time.perf_counter()) < end or math.isinf(fastest):
            tokens @ weights
            fastest = min(fastest, time.perf_counter() - started)
    torch.set_num_threads(threads)
    return len(tokens) * weights.numel() / fastest
