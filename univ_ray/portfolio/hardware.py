"""How fast the hardware is that a fit was really given."""

import contextlib
import time
from dataclasses import dataclass

from univ_ray.jobs.execution import Executor
from univ_ray.jobs.settings import TargetSettings
from univ_ray.runtime.cluster import may_grow
from univ_ray.runtime.plan import Demand
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.session import plan_in_process, preview_plan
from univ_ray.storage import Location, digest, user_cache

_ANY_WORKERS = 1024
# The share of a plain matrix product's rate that a whole network reaches.
_EFFICIENCY = {"cpu": 0.6, "cuda": 0.35}
_LARGE_GPU_RATE = 8e12  # about a quarter of the published bf16 peak of an L4 or an A10G
_ASSUMED_GPU_RATE = 5e12  # only for a dry run on a cluster, which starts no node
_CORES_PER_SLOT = 4
_MEASURE_SECONDS = 0.04
_REMEASURED = 1.5  # A new rate replaces the remembered one only if it is this many times higher.


@dataclass(frozen=True)
class Hardware:
    units: int  # GPUs, or cores
    gpu: bool
    rate: float  # a network's multiply-adds a second, on one unit
    has_bf16: bool = True
    may_grow: bool = False  # whether an autoscaler may add nodes

    @classmethod
    def measure(cls, settings: TargetSettings, executor: Executor, is_large: bool) -> "Hardware":
        """Measure in this process or, with Ray, on a worker that was granted and has started.

        For data that `is_large`, an autoscaler is asked for all the workers that it may give.
        """
        if plan_in_process(settings.resources, gpu=False):
            return cls.preview(settings, is_large)
        plan = executor.plan(Demand(len(settings.targets), _ANY_WORKERS, is_large=is_large))
        measured = run_remotely(plan, _measure_device, plan.device, settings.precision)
        return cls(plan.capacity, plan.gpu, *measured, may_grow())

    @classmethod
    def preview(cls, settings: TargetSettings, is_large: bool) -> "Hardware":
        """Measure without starting Ray. For a cluster, that is only a guess."""
        is_local = plan_in_process(settings.resources, gpu=False)
        slots = 1 if is_local else len(settings.targets)
        plan, _ = preview_plan(settings.resources, Demand(slots, _ANY_WORKERS, is_large=is_large))
        if plan.gpu and not is_local:
            return cls(plan.capacity, plan.gpu, _ASSUMED_GPU_RATE)
        return cls(plan.capacity, plan.gpu, *_measure_device(plan.device, settings.precision))

    @property
    def has_large_gpu(self) -> bool:
        return self.gpu and self.rate >= _LARGE_GPU_RATE

    @property
    def gains_from_int8(self) -> bool:
        return not (self.gpu or self.has_bf16)

    @property
    def extraction_slots(self) -> int:
        """How many extractions run at a time. On few cores one, so that none idles at the end."""
        return self.units if self.gpu else max(1, self.units // _CORES_PER_SLOT)

    def __str__(self) -> str:
        unit = "GPU" if self.gpu else "core"
        return f"{self.units} {unit}s" if self.units > 1 else f"1 {unit}"


def _measure_device(device: str, precision: str) -> tuple[float, bool]:
    import torch

    from univ_ray.models.devices import has_bf16

    return measure_rate(device, precision), has_bf16(torch.device(device))


def measure_rate(device: str, precision: str) -> float:
    """Return a network's multiply-adds a second on this GPU, or on one core of this machine.

    A core's rate is remembered, so that a machine chooses the same models every time.
    """
    import torch

    from univ_ray.models.devices import cpu_flags

    rate = _EFFICIENCY[device] * _time_matrix_product(device, precision)
    if device != "cpu":
        return rate
    key = digest([sorted(cpu_flags()), torch.__version__, precision])
    file = Location.of(user_cache()) / "rates" / f"{key}.json"
    with contextlib.suppress(OSError):  # a read-only home
        if (remembered := file.read_json()) and rate < _REMEASURED * remembered["rate"]:
            return remembered["rate"]
        file.parent.mkdir()
        file.write_json({"rate": rate})
    return rate


def _time_matrix_product(device: str, precision: str) -> float:
    """Return the best multiply-adds a second. A core goes by CPU time, which ignores the load."""
    import torch

    from univ_ray.models.devices import autocast

    now = time.thread_time if device == "cpu" else time.perf_counter
    tokens, weights = torch.ones(512, 768, device=device), torch.ones(768, 1536, device=device)
    threads = torch.get_num_threads()
    rates: list[float] = []
    torch.set_num_threads(1)
    with autocast(torch.device(device), precision):
        weights = weights.to((tokens @ weights).dtype)
        while len(rates) < 3:
            started, count = now(), 0
            while now() < started + _MEASURE_SECONDS:
                (tokens.to(weights.dtype) @ weights)[0, 0].item()  # That waits for a GPU.
                count += 1
            if device != "cpu" and count > 8 and len(tokens) < 2**17:  # Too little to fill it.
                tokens = tokens.to(weights.dtype).repeat(4, 1)
            else:
                rates.append(count * len(tokens) * weights.numel() / (now() - started))
    torch.set_num_threads(threads)
    return max(rates)
