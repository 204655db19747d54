"""The resource plan: the cluster cut into equal slots, each running one stage at a time."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from univ_ray.errors import InputError, OutOfTime
from univ_ray.runtime import clock
from univ_ray.runtime.cancellation import check_cancelled
from univ_ray.settings import Section

# Ray Data's tasks reserve no more than this beside trainers, so they fit in any gap.
TASK_CPUS = 0.5
# In the unit of `Stage.cost`:
SMALL_COST = 250_000  # Up to this, a job runs without Ray: about 5,000 images at 224 pixels.
POOL_COST = 4 * SMALL_COST  # Above this, a stage is worth starting new processes for.
LARGE_COST = 10 * POOL_COST  # Above this, it is worth starting new nodes for.
_USUAL_THREADS = 4
_USUAL_SLOTS = 8  # so that hundreds of small stages do not start as many machines


class ResourceSettings(Section):
    """What a job may use. None of it is part of a stage's key."""

    gpu: bool | None = None
    """Whether to use GPUs. By default, if Ray has one or can add one."""
    workers: PositiveInt | None = None
    """Workers for each network; several train with DDP. By default 1, and on a fixed set of GPUs
    as many as the batch can use."""
    threads: PositiveInt | None = None
    """The most threads for each worker. By default, an equal share of the cores."""
    concurrent: PositiveInt | None = None
    """The most stages at a time, and the most workers that an autoscaler is asked for. By default
    as many as fit, and 8 under an autoscaler."""
    cpus: PositiveInt | None = None
    """The CPUs of a local run. By default, all."""
    hold_gb: NonNegativeFloat = 1.0
    """Training data that fits in this many GiB is kept in each worker's memory. More is
    streamed."""
    object_store_gb: Annotated[float, Field(ge=0.08)] | None = None
    """The size of the object store of a locally started Ray. By default, Ray's choice."""
    checkpoint_minutes: NonNegativeFloat = 5
    """How often a network is saved within an epoch. It does not change the result."""
    compile: bool = False
    """Train image networks through `torch.compile`. It has not been run on a GPU."""
    ray: bool = False
    """Start Ray even for a job that is small enough to run in one process."""


@dataclass(frozen=True)
class Plan:
    """How stages run: how many at a time, and with what resources each."""

    slots: int  # stages that run at a time
    workers: int  # in each slot; several train with DDP
    threads: int  # of each worker
    gpu: bool  # one for each worker
    spare: int = 0  # GPUs left over by the equal slots; each is one stage's extra worker
    deadline: float | None = None  # by `clock.now()`: long stages give up, and none starts
    in_process: bool = False  # without Ray

    def check_time(self) -> None:
        """Raise if the deadline has passed, or the stage has been cancelled."""
        check_cancelled()
        if self.deadline and clock.now() > self.deadline:
            raise OutOfTime("the time is up")

    @property
    def reserved_cpus(self) -> float:
        """A worker's `num_cpus`: half its threads, so that Ray Data's tasks always find room."""
        return self.threads // 2 or 0.5

    @property
    def worker_resources(self) -> dict[str, Any]:
        """One worker's resources, as options of a Ray task or actor."""
        return {"num_cpus": self.reserved_cpus, "num_gpus": int(self.gpu)}

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    @property
    def capacity(self) -> int:
        """The GPUs, or the cores, that all slots use together."""
        return (self.slots * self.workers + self.spare) * (1 if self.gpu else self.threads)

    def workers_on(self, node: dict[str, float]) -> int:
        """Count the workers that fit on a node with these resources."""
        by_cpus = node.get("CPU", 0) // self.threads
        return int(min(by_cpus, node.get("GPU", 0)) if self.gpu else by_cpus)

    def __str__(self) -> str:
        each = "a GPU" if self.gpu else _count(self.threads, "thread")
        if self.in_process:
            return f"in this process, with {each}"
        workers = _count(self.workers, "worker")
        more = f", and {self.spare} of them on one more" if self.spare else ""
        return f"{self.slots} at a time, each on {workers} with {each}{more}"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


ON_THE_DRIVER = Plan(slots=1, workers=1, threads=1, gpu=False, in_process=True)


@dataclass(frozen=True)
class Demand:
    """What a job's stages could use."""

    slots: int = 1  # stages that could run side by side
    workers: int = 1  # the most that one of them gains from
    gpu: bool = True  # whether any of them can use one
    is_large: bool = False  # whether they are worth starting nodes for all their workers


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
    most_slots = min(settings.concurrent or units, units // (settings.workers or 1))
    slots = max(1, min(demand.slots, most_slots))
    if gpu:
        cores = min(int(node["CPU"] // node["GPU"]) for node in nodes)
        threads = max(1, min(settings.threads or _USUAL_THREADS, cores))
        if settings.workers:
            return Plan(slots, settings.workers, threads, gpu)
        if units // slots < demand.workers:
            return Plan(slots, units // slots, threads, gpu, spare=units % slots)
        # GPUs that the networks cannot use become slots for their features and probes.
        return Plan(min(most_slots, units // demand.workers), demand.workers, threads, gpu)

    workers = settings.workers or 1
    # The most threads with which all the workers still find room, each within one node.
    threads = max(
        count
        for count in range(1, (settings.threads or units) + 1)
        if sum(node["CPU"] // count for node in nodes) >= slots * workers
    )
    return Plan(slots, workers, threads, gpu)


def share_out(granted: Plan, demand: Demand) -> Plan:
    """Divide an autoscaler's slots of one worker among the stages, if those are fewer."""
    if granted.workers > 1 or granted.slots <= demand.slots:
        return granted
    workers, spare = divmod(granted.slots, demand.slots)
    return replace(granted, slots=demand.slots, workers=workers, spare=spare)


def autoscaler_requests(demand: Demand, settings: ResourceSettings) -> list[Plan]:
    """List the plans to ask an autoscaler for, the best first, as its node types are unknown."""
    wanted = demand.slots * (demand.workers if demand.is_large and not settings.workers else 1)
    slots = max(1, min(wanted, settings.concurrent or _USUAL_SLOTS))
    devices = [True, False] if settings.gpu is None else [settings.gpu]
    return [
        Plan(slots, settings.workers or 1, threads, gpu)
        for gpu in (devices if demand.gpu else [False])
        for threads in dict.fromkeys([settings.threads or _USUAL_THREADS, 1])
    ]
