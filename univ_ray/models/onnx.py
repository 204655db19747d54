"""A representation, alone or under a classifier, as an ONNX graph that is checked against torch."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from univ_ray.data.images import View
from univ_ray.errors import InputError, StageError
from univ_ray.models.representation import Representation

ONNX_FORMAT = 1
_TOLERANCE = 1e-3


class Head(NamedTuple):
    """A linear layer whose softmax gives probabilities; with `thresholds`, its sigmoid does."""

    weights: np.ndarray
    biases: np.ndarray
    classes: list[str]
    thresholds: list[float] | None


def export_onnx(
    model: Representation, file: Path, head: Head | None = None
) -> tuple[dict[str, View], float]:
    """Write the graph. Return its inputs, and its largest relative difference from torch."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError(
            "Export needs the `onnx` extra. Run `make install`, or "
            "`pip install onnx onnxruntime onnxscript`."
        ) from None

    several = len(model.views) > 1
    inputs = {f"images_{i}" if several else "images": view for i, view in enumerate(model.views)}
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
    (found,) = session.run(["features"], arrays)
    difference = float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-12))
    if not difference <= _TOLERANCE:
        raise StageError(
            f"The ONNX graph differs from torch by {difference:.1e}; nothing was written."
        )
    return inputs, difference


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
    if head.thresholds:
        chances = node("Sigmoid", logits)
        present = node("GreaterOrEqual", chances, numbers(head.thresholds))
        labels = node("Where", present, texts(head.classes), texts([""]))
    else:
        chances = node("Softmax", logits, axis=1)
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
