"""What a network costs where it is deployed: its exported graph, on one thread of a CPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.data.pixel_scale import PixelScale
from univ_ray.errors import InputError, StageError
from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.int8 import open_session
from univ_ray.models.quantization import Quantization
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.models.representation import Representation

_MIN_RUNS, _MAX_RUNS, _SECONDS = 2, 30, 0.3
_EXPORT_SECONDS = 5


@dataclass(frozen=True)
class Cost:
    ms: float  # for one image
    mb: float
    cpu: str

    def __str__(self) -> str:
        return f"{self.ms:.1f} ms and {self.mb:.1f} MB"


@dataclass(frozen=True)
class Workload:
    """The decoded image that a graph is timed on, whose resizing counts, and the head's size."""

    width: int
    height: int
    classes: int
    pixel_scale: PixelScale | None = None


class Timing(Stage[Cost]):
    """Exports a network under a linear head, as `univ-ray export` does, and times the graph.

    A network that cannot be traced is timed in torch.
    """

    kind = "timing"

    def __init__(
        self, network: NetworkStage, workload: Workload, int8: Quantization | None = None
    ) -> None:
        from univ_ray.models.devices import name_cpu

        inputs = {"workload": workload, "cpu": name_cpu()}
        super().__init__(network.store, network.label, inputs, [network, *filter(None, [int8])])
        self.network = network
        self.workload = workload
        self.int8 = int8

    def estimate_seconds(self, units: int, rate: float) -> float:
        return _EXPORT_SECONDS

    def run(self, plan: Plan) -> Cost:
        graph = self.int8.file if self.int8 else None
        return run_remotely(plan, measure_cost, self.network.folder, self.workload, graph)


def measure_cost(folder: Location, workload: Workload, int8_graph: Location | None) -> Cost:
    from univ_ray.evaluation.onnx_export import build_graph
    from univ_ray.models.devices import name_cpu
    from univ_ray.models.extractor import load_quickly
    from univ_ray.models.onnx import serialize, trace_unchecked
    from univ_ray.models.onnx_input import choose_input_type
    from univ_ray.models.representation import Representation

    scale = workload.pixel_scale
    model = Representation([load_quickly(folder)], False, scale)
    weights = np.ones((workload.classes, model.width), np.float32)
    head = Classifier(
        weights, weights[:, 0], list(map(str, range(len(weights)))), False, "logistic"
    )
    bands = max(last for _, last in scale.bands) if scale and scale.bands else 3
    image = np.random.default_rng(0).integers(0, 200, (workload.height, workload.width, bands))
    try:
        networks = int8_graph.read_bytes() if int8_graph else trace_unchecked(model)
        graph = serialize(build_graph(model, head, networks))
        del networks
    except (InputError, StageError):
        size = weights.nbytes + sum(weight.nbytes for weight in model.state_dict().values())
        return Cost(_time_in_torch(model), round(size / 1e6, 3), name_cpu())
    session, feed = (
        open_session(graph, threads=1),
        {"image": image.astype(choose_input_type(scale))},
    )
    return Cost(_time(partial(session.run, None, feed)), round(len(graph) / 1e6, 3), name_cpu())


def _time_in_torch(model: Representation) -> float:
    import torch

    views = [np.zeros((1, view.size, view.size, 3), np.uint8) for view in model.views]
    torch.set_num_threads(1)  # Each stage sets its own number.
    return _time(partial(model.embed, views))


def _time(call: Callable[[], object]) -> float:
    """Return the median milliseconds, in CPU time, so that other programs do not count."""
    call()  # The first one allocates.
    seconds: list[float] = []
    while len(seconds) < _MIN_RUNS or (len(seconds) < _MAX_RUNS and sum(seconds) < _SECONDS):
        started = time.thread_time()
        call()
        seconds.append(time.thread_time() - started)
    return round(1000 * statistics.median(seconds), 2)
