"""A representation, alone or under a classifier, as an ONNX graph that is checked against torch."""

import json
import logging
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from univ_ray.data.images import View
from univ_ray.data.reading import read_views
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError, StageError
from univ_ray.models.int8 import IMAGES, Quantized, quantize_graph
from univ_ray.models.representation import Representation

ONNX_FORMAT = 1
_TOLERANCE = 1e-3


class Head(NamedTuple):
    """A linear layer whose greatest output is the label.

    With `offsets` added, its softmax gives the probabilities; with `thresholds`, its sigmoid does.
    """

    weights: np.ndarray
    biases: np.ndarray
    classes: list[str]
    thresholds: list[float] | None
    offsets: float | list[float] = 0.0


def inputs_of(model: Representation) -> dict[str, View]:
    several = len(model.views) > 1
    return {f"images_{i}" if several else "images": view for i, view in enumerate(model.views)}


def export_onnx(model: Representation, file: Path, head: Head | None = None) -> float:
    """Write the graph, and return its largest relative difference from torch."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError(
            "Export and int8 need the `onnx` extra. Run `make install`, or "
            "`pip install onnx onnxruntime onnxscript`."
        ) from None

    inputs = inputs_of(model)
    generator = torch.Generator().manual_seed(0)

    def noise(count: int) -> list[torch.Tensor]:
        return [torch.rand(count, 3, v.size, v.size, generator=generator) for v in model.views]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (noise(2),),
            input_names=list(inputs),
            output_names=["features"],
            dynamic_shapes=([{0: "batch"}] * len(inputs),),
            verbose=False,
        )
    assert program is not None
    metadata = program.model.metadata_props
    metadata["univ_ray.format"] = str(ONNX_FORMAT)
    metadata["univ_ray.inputs"] = json.dumps({name: asdict(view) for name, view in inputs.items()})
    if head:
        metadata["univ_ray.classes"] = json.dumps(head.classes)
        _add_head(program.model.graph, head)
    program.save(file)

    images = noise(3)  # Another batch size than the one that was traced.
    with torch.no_grad():
        expected = model(images).numpy()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    arrays = {name: batch.numpy() for name, batch in zip(inputs, images, strict=True)}
    (computed,) = session.run(["features"], arrays)
    difference = float(np.abs(computed - expected).max() / max(np.abs(expected).max(), 1e-12))
    if not difference <= _TOLERANCE:
        raise StageError(
            f"The ONNX graph differs from torch by {difference:.1e}; nothing was written."
        )
    return difference


def as_graph(model: Representation, head: Head | None = None) -> bytes:
    """Export a model that is to be quantised."""
    with tempfile.TemporaryDirectory() as scratch:
        export_onnx(model, file := Path(scratch, "model.onnx"), head)
        if len(list(Path(scratch).iterdir())) > 1:
            raise InputError("int8 is for models under 1.5 GB. Choose another precision.")
        return file.read_bytes()


def _add_head(graph: Any, head: Head) -> None:
    """Put the outputs `probabilities` and `labels` before the features. torch has no strings."""
    from onnxscript import ir

    def node(kind: str, *inputs: Any, **attributes: Any) -> Any:
        graph.append(made := ir.node(kind, inputs, attributes))
        made.outputs[0].name = f"head.{len(graph)}"
        return made.outputs[0]

    def numbers(values: Any) -> Any:
        return node("Constant", value=ir.tensor(np.asarray(values, np.float32)))

    def texts(values: list[str]) -> Any:
        return node("Constant", value=ir.StringTensor(np.array([v.encode() for v in values])))

    logits = node("Gemm", graph.outputs[0], numbers(head.weights), numbers(head.biases), transB=1)
    calibrated = node("Add", logits, numbers(head.offsets))
    if head.thresholds:
        chances = node("Sigmoid", calibrated)
        present = node("GreaterOrEqual", chances, numbers(head.thresholds))
        labels = node("Where", present, texts(head.classes), texts([""]))
    else:
        chances = node("Softmax", calibrated, axis=1)
        labels = node("Gather", texts(head.classes), node("ArgMax", logits, axis=1, keepdims=0))
    shape: list[str | int] = ["batch", len(head.classes)]
    outputs = {
        "probabilities": (chances, ir.DataType.FLOAT, shape),
        "labels": (labels, ir.DataType.STRING, shape if head.thresholds else shape[:1]),
    }
    for place, (name, (value, kind, sizes)) in enumerate(outputs.items()):
        value.name = name
        value.type = ir.TensorType(kind)
        value.shape = ir.Shape(sizes)
        graph.outputs.insert(place, value)


def in_int8(model: Representation, samples: Samples, head: Head | None = None) -> Quantized:
    """Quantise the model, and check it on images from all over the data set."""
    rows = np.random.default_rng(0).permutation(len(samples))[:IMAGES]
    _, views, _ = read_views(samples.root, samples.table.take(rows), model.views)
    if not views or len(views[0]) < 3:
        raise InputError(f"{samples.root}: checking int8 takes at least 3 readable images.")
    return quantize_graph(as_graph(model, head), views)
