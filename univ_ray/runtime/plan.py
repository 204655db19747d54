"""The resource plan: the cluster cut into equal lanes, each running one stage at a time."""

from __future__ import annotations

from dataclasses import dataclass

from univ_ray.errors import InputError
from univ_ray.settings import ResourceSettings

# Ray Data's tasks book no more than this while feeding a trainer, so they fit in any gap.
FEED_CPUS = 0.5
_USUAL_THREADS = 4
_USUAL_LANES = 8  # so that hundreds of small stages do not start as many machines


@dataclass(frozen=True)
class Plan:
    lanes: int
    workers: int  # in each lane; several train with DDP
    threads: int  # of each worker
    gpu: bool  # one for each worker

    @property
    def booked_cpus(self) -> float:
        """Half of what a worker uses: trainers that book every CPU starve Ray Data, and hang."""
        return self.threads // 2 or 0.5

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    def __str__(self) -> str:
        each = "a GPU" if self.gpu else f"{self.threads} thread{'s' * (self.threads > 1)}"
        workers = f"{self.workers} worker{'s' * (self.workers > 1)}"
        return f"{self.lanes} at a time, each on {workers} with {each}"


ON_THE_DRIVER = Plan(lanes=1, workers=1, threads=1, gpu=False)


def make_plan(nodes: list[dict[str, float]], wanted: int, settings: ResourceSettings) -> Plan:
    """`nodes` lists each node's resources; `wanted` is how many stages could run side by side."""
    gpu = any(node.get("GPU") for node in nodes) if settings.gpu is None else settings.gpu
    unit = "GPU" if gpu else "CPU"
    nodes = [node for node in nodes if node.get(unit, 0) >= 1 and node.get("CPU", 0) >= 1]
    units = sum(int(min(node[unit], node["CPU"])) for node in nodes)
    if units < (settings.workers or 1):
        raise InputError(
            f"A network needs {settings.workers or 1} {unit}(s), and Ray has {units}. "
            "Change resources.workers or resources.gpu, or add nodes."
        )
    lanes = max(1, min(wanted, settings.concurrent or wanted, units // (settings.workers or 1)))
    if gpu:
        spare = min(int(node["CPU"] // node["GPU"]) for node in nodes)
        threads = max(1, min(settings.threads or _USUAL_THREADS, spare))
        return Plan(lanes, settings.workers or units // lanes, threads, gpu)

    workers = settings.workers or 1
    # The most threads with which all the workers still find room, each within one node.
    threads = max(
        count
        for count in range(1, (settings.threads or units) + 1)
        if sum(node["CPU"] // count for node in nodes) >= lanes * workers
    )
    return Plan(lanes, workers, threads, gpu)


def wishes(wanted: int, settings: ResourceSettings) -> list[Plan]:
    """What to ask of an autoscaler, the best first. Its kinds of node cannot be looked up."""
    lanes = max(1, min(wanted, settings.concurrent or _USUAL_LANES))
    return [
        Plan(lanes, settings.workers or 1, threads, gpu)
        for gpu in ([True, False] if settings.gpu is None else [settings.gpu])
        for threads in dict.fromkeys([settings.threads or _USUAL_THREADS, 1])
    ]
