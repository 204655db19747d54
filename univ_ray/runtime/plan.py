"""The resource plan: the cluster cut into equal lanes, each running one stage at a time."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from univ_ray.errors import InputError, OutOfTime
from univ_ray.settings import Section

# Ray Data's tasks book no more than this beside trainers, so they fit in any gap.
TASK_CPUS = 0.5
SMALL_COST = 250_000  # of a job that needs no Ray: about 5,000 images at 224 pixels
_USUAL_THREADS = 4
_USUAL_LANES = 8  # so that hundreds of small stages do not start as many machines


class ResourceSettings(Section):
    gpu: bool | None = None
    workers: PositiveInt | None = None
    threads: PositiveInt | None = None
    concurrent: PositiveInt | None = None
    cpus: PositiveInt | None = None
    hold_gb: NonNegativeFloat = 1.0
    object_store_gb: Annotated[float, Field(ge=0.08)] | None = None
    checkpoint_minutes: NonNegativeFloat = 5
    compile: bool = False
    ray: bool = False  # for a small job too


@dataclass(frozen=True)
class Plan:
    lanes: int
    workers: int  # in each lane; several train with DDP
    threads: int  # of each worker
    gpu: bool  # one for each worker
    spare: int = 0  # GPUs that equal lanes leave over; so many stages get one more worker
    deadline: float | None = None  # by `time.time()`: long stages give up, and none starts
    in_process: bool = False  # without Ray

    def check_time(self) -> None:
        if self.deadline and time.time() > self.deadline:
            raise OutOfTime("the time is up")

    @property
    def booked_cpus(self) -> float:
        """Half of what a worker uses: trainers that book every CPU starve Ray Data, and hang."""
        return self.threads // 2 or 0.5

    @property
    def booking(self) -> dict[str, Any]:
        """One worker's resources, as options of a Ray task or actor."""
        return {"num_cpus": self.booked_cpus, "num_gpus": int(self.gpu)}

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    @property
    def capacity(self) -> int:
        """The GPUs, or the cores, that all lanes use together."""
        return (self.lanes * self.workers + self.spare) * (1 if self.gpu else self.threads)

    def workers_on(self, node: dict[str, float]) -> int:
        """Count the workers that fit on a node with these resources."""
        by_cpus = node.get("CPU", 0) // self.threads
        return int(min(by_cpus, node.get("GPU", 0)) if self.gpu else by_cpus)

    def __str__(self) -> str:
        each = "a GPU" if self.gpu else f"{self.threads} thread{'s' * (self.threads > 1)}"
        if self.in_process:
            return f"in this process, with {each}"
        workers = f"{self.workers} worker{'s' * (self.workers > 1)}"
        more = f", and {self.spare} of them on one more" * bool(self.spare)
        return f"{self.lanes} at a time, each on {workers} with {each}{more}"


ON_THE_DRIVER = Plan(lanes=1, workers=1, threads=1, gpu=False, in_process=True)


@dataclass(frozen=True)
class Demand:
    """What a job's stages could use."""

    lanes: int = 1  # stages that could run side by side
    workers: int = 1  # the most that one of them gains from
    gpu: bool = True  # whether any of them can use one


def make_plan(nodes: list[dict[str, float]], demand: Demand, settings: ResourceSettings) -> Plan:
    """Divide the nodes, each given by its resources, among the stages."""
    has_gpus = any(node.get("GPU") for node in nodes)
    gpu = demand.gpu and (has_gpus if settings.gpu is None else settings.gpu)
    unit = "GPU" if gpu else "CPU"
    nodes = [node for node in nodes if node.get(unit, 0) >= 1 and node.get("CPU", 0) >= 1]
    units = sum(int(min(node[unit], node["CPU"])) for node in nodes)
    if units < (settings.workers or 1):
        raise InputError(
            f"A network needs {settings.workers or 1} {unit}(s), and Ray has {units}. "
            "Change resources.workers or resources.gpu, or add nodes."
        )
    most_lanes = min(settings.concurrent or units, units // (settings.workers or 1))
    lanes = max(1, min(demand.lanes, most_lanes))
    if gpu:
        cores = min(int(node["CPU"] // node["GPU"]) for node in nodes)
        threads = max(1, min(settings.threads or _USUAL_THREADS, cores))
        if settings.workers:
            return Plan(lanes, settings.workers, threads, gpu)
        if units // lanes < demand.workers:
            return Plan(lanes, units // lanes, threads, gpu, spare=units % lanes)
        # GPUs that the networks cannot use become lanes for their features and probes.
        return Plan(min(most_lanes, units // demand.workers), demand.workers, threads, gpu)

    workers = settings.workers or 1
    # The most threads with which all the workers still find room, each within one node.
    threads = max(
        count
        for count in range(1, (settings.threads or units) + 1)
        if sum(node["CPU"] // count for node in nodes) >= lanes * workers
    )
    return Plan(lanes, workers, threads, gpu)


def wishes(demand: Demand, settings: ResourceSettings) -> list[Plan]:
    """List what to ask of an autoscaler, the best first. Its kinds of node cannot be looked up."""
    lanes = max(1, min(demand.lanes, settings.concurrent or _USUAL_LANES))
    devices = [True, False] if settings.gpu is None else [settings.gpu]
    return [
        Plan(lanes, settings.workers or 1, threads, gpu)
        for gpu in (devices if demand.gpu else [False])
        for threads in dict.fromkeys([settings.threads or _USUAL_THREADS, 1])
    ]
