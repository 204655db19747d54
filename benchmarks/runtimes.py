"""Feature extraction by other runtimes, with their start-up. OpenVINO counts if it is installed."""

import importlib.util
import sys
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.measure import shared_data, timed
from univ_ray.models.devices import as_input, autocast
from univ_ray.models.int8 import Session, quantize_graph
from univ_ray.models.onnx import as_graph
from univ_ray.models.representation import open_model

MODELS = ("facebook/dinov2-small@98", "timm/resnet18.a1_in1k@98")
BATCH, ROUNDS = 27, 8
Embed = Callable[[np.ndarray], object]


def compare(name: str) -> None:
    model, cpu = open_model(name), torch.device("cpu")
    files = sorted(shared_data("cub200/images").glob("*/*.jpg"))[::31]
    images = np.stack([model.views[0].read(file.read_bytes()) for file in files])
    exported, graph = timed(as_graph, model)

    def in_torch() -> Embed:
        ready = model.for_inference(cpu)
        return lambda batch: ready.embed([batch], "auto")

    def compiled() -> Embed:
        ready = torch.no_grad()(autocast(cpu)(torch.compile(model, options={"freezing": True})))
        return lambda batch: ready(as_input(torch.from_numpy(batch)))

    def in_onnx_runtime(content: bytes) -> Embed:
        session = Session(content, torch.get_num_threads())
        return lambda batch: session.embed([batch])

    def in_openvino() -> Embed:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        ready = (core := openvino.Core()).compile_model(core.read_model(graph), "CPU")
        return lambda batch: ready(batch.transpose(0, 3, 1, 2) / np.float32(255))

    makers: dict[str, tuple[float, Callable[[], Embed]]] = {
        "torch": (0, in_torch),
        "torch.compile": (0, compiled),
        "ONNX Runtime": (exported, lambda: in_onnx_runtime(graph)),
        "ONNX Runtime, int8": (
            exported,
            lambda: in_onnx_runtime(quantize_graph(graph, [images]).graph),
        ),
    }
    if importlib.util.find_spec("openvino"):
        makers["OpenVINO"] = exported, in_openvino
    starts, embeds = {}, {}
    for title, (before, make) in makers.items():
        seconds, embeds[title] = timed(make)
        starts[title] = before + seconds + timed(embeds[title], images[:BATCH])[0]
    spent = dict.fromkeys(embeds, 0.0)
    for _ in range(ROUNDS):  # In turns, so that a drift in speed meets them all.
        for title, embed in embeds.items():
            spent[title] += timed(embed, images[:BATCH])[0]
    for title, seconds in spent.items():
        print(
            f"{name}, {title}: start {starts[title]:.0f} s, {ROUNDS * BATCH / seconds:.0f} images/s"
        )


if __name__ == "__main__":
    for given in sys.argv[1:] or MODELS:
        compare(given)
