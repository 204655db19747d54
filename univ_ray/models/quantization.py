"""The stage that converts a network to int8, on images of a data set."""

from dataclasses import dataclass, replace

from univ_ray.data.images import central
from univ_ray.data.ingest import Ingest
from univ_ray.data.shards import Shards
from univ_ray.models import int8
from univ_ray.models.derived import Graph
from univ_ray.models.spec import INT8_FILE
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

_SECONDS = 8


@dataclass(frozen=True)
class Check:
    """Whether the features in int8 are close enough to those in fp32."""

    accepted: bool
    verdict: str


class Quantization(Stage[Check]):
    """Writes a network's graph in int8, and checks it against fp32."""

    kind = "int8"

    def __init__(self, network: NetworkStage, data: Ingest) -> None:
        self.graph = Graph(network)
        self.data = data
        super().__init__(network.store, network.label, {}, [self.graph, data])
        self.file = self.folder / INT8_FILE

    def estimate_seconds(self, units: int, rate: float) -> float:
        return _SECONDS

    def run(self, plan: Plan) -> Check:
        return quantize(plan, self.graph, self.data, self.file)


def quantize(plan: Plan, graph: Graph, data: Ingest, out: Location) -> Check:
    """Write the graph in int8. It is calibrated and checked on images that are not for testing."""
    validation = data.shards.of("val").span(0, int8.IMAGES)
    training = data.shards.of("train").span(0, int8.IMAGES - validation.rows)
    sample = replace(validation, pieces=(*training.pieces, *validation.pieces))
    size = graph.network.view.size
    return run_remotely(plan, _quantize, graph.file, sample, size, plan.threads, out)


def _quantize(graph: Location, sample: Shards, size: int, threads: int, out: Location) -> Check:
    images = central(sample.read_all()[1], size)
    quantized = int8.quantize_graph(graph.read_bytes(), [images], threads)
    out.write_bytes(quantized.graph)
    return Check(quantized.accepted, quantized.verdict)
