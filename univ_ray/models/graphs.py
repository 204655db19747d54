"""A network's ONNX graph as a stage, and its int8 form for one data set."""

from univ_ray.data.images import central
from univ_ray.data.shards import Shards
from univ_ray.models.int8 import quantized
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

INT8_FILE = "int8.onnx"


class Graph(Stage[None]):
    """A network as ONNX, exported once for all the data sets."""

    kind = "graph"

    def __init__(self, network: NetworkStage) -> None:
        super().__init__(network.store, network.label, {}, [network])
        self.network = network
        self.file = self.folder / "fp32.onnx"

    def run(self, plan: Plan) -> None:
        run_remotely(plan, _export, self.network.folder, self.file)


def quantize(graph: Location, sample: Shards, size: int, threads: int, out: Location) -> str:
    """Write the graph in int8 if it passes the check on the sample, and give the verdict."""
    found = quantized(graph.read_bytes(), [central(sample.read_all()[1], size)], threads)
    if found.accepted:
        out.write_bytes(found.graph)
    return found.verdict


def _export(network: Location, out: Location) -> None:
    from univ_ray.models.network import Network
    from univ_ray.models.onnx import as_graph
    from univ_ray.models.representation import Representation

    out.write_bytes(as_graph(Representation([Network.load(network)], normalize=False)))
