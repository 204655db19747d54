"""The ONNX graph that users run: the preprocessing, the networks, and a classifier."""

import json
from dataclasses import asdict

import numpy as np
import onnx

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.out_of_distribution import UNKNOWN, OutOfDistributionDetector
from univ_ray.models.onnx import export_networks, name_inputs, serialize
from univ_ray.models.onnx_builder import GraphBuilder, declare
from univ_ray.models.onnx_input import InputForm, add_preprocessing
from univ_ray.models.representation import Representation

ONNX_FORMAT = 2  # Version 1 had only the input that `resized` has.


def export_graph(
    model: Representation, probe: Classifier | None = None, networks: bytes | None = None
) -> bytes:
    """Return the content of the file that `univ-ray export` writes by default.

    The arguments are those of `build_graph`.
    """
    return serialize(build_graph(model, probe, networks))


def build_graph(
    model: Representation,
    probe: Classifier | None = None,
    networks: bytes | None = None,
    input_form: InputForm = "image",
    unknown: bool = False,
) -> onnx.ModelProto:
    """Build a graph from images to features and, with a `probe`, to labels and probabilities.

    Args:
        model: The networks, on the CPU, with the pixel scale of the probe's target.
        probe: A classifier of the model's features.
        networks: The model's graph from `as_graph` or in int8, which spares exporting it.
        input_form: What the graph takes.
        unknown: Whether it declines images that are unlike all training images.
    """
    graph = onnx.load_from_string(networks) if networks else export_networks(model)
    del graph.graph.value_info[:]
    rows: int | str = 1 if input_form == "image" else "batch"
    metadata: dict[str, object] = {"format": ONNX_FORMAT}
    if input_form == "resized":
        metadata["inputs"] = {name: asdict(view) for name, view in name_inputs(model.views).items()}
    else:
        add_preprocessing(graph.graph, model.views, is_batch=input_form == "batch")
    del graph.graph.output[:]
    if probe:
        metadata["classes"] = probe.classes
        _add_classifier(graph.graph, probe, rows, unknown)
    graph.graph.output.append(declare("features", np.float32, [rows, model.width]))
    texts = {f"univ_ray.{name}": json.dumps(value) for name, value in metadata.items()}
    onnx.helper.set_model_props(graph, texts)
    return graph


def _add_classifier(
    graph: onnx.GraphProto, probe: Classifier, rows: int | str, unknown: bool
) -> None:
    """Add the outputs `probabilities`, `labels` and, if asked for, `unknown`."""
    builder = GraphBuilder("head")
    node, constant = builder.node, builder.constant
    calibration = probe.calibrated
    margins = node("Gemm", "features", constant(probe.weights), constant(probe.biases), transB=1)
    logits = node("Mul", margins, constant(calibration.inverse_temperature))
    logits = node("Add", logits, constant(calibration.offset))
    classes = constant(probe.classes, object)
    if calibration.thresholds:
        node("Sigmoid", logits, output="probabilities")
        is_present = node("GreaterOrEqual", "probabilities", constant(calibration.thresholds))
        labels = node("Where", is_present, classes, constant([""], object))
    else:
        node("Softmax", logits, axis=1, output="probabilities")
        labels = node("Gather", classes, node("ArgMax", margins, axis=1, keepdims=0))
    shape = [rows, len(probe.classes)]
    graph.output.append(declare("probabilities", np.float32, shape))
    graph.output.append(declare("labels", object, shape if calibration.thresholds else [rows]))
    if unknown:
        assert probe.detector
        is_unknown = add_unknown_output(graph, probe.detector, rows)
        if calibration.thresholds:  # The columns are the classes', so none can say "unknown".
            is_unknown = node("Unsqueeze", is_unknown, builder.integers([1]))
        instead = "" if calibration.thresholds else UNKNOWN
        labels = node("Where", is_unknown, constant([instead], object), labels)
    node("Identity", labels, output="labels")
    builder.append_to(graph)


def add_unknown_output(
    graph: onnx.GraphProto, detector: OutOfDistributionDetector, rows: int | str
) -> str:
    """Add `detector.is_unknown` as an output. Its examples stay in eight bits in the file."""
    builder = GraphBuilder("detector")
    node, constant, integers = builder.node, builder.constant, builder.integers
    used = np.flatnonzero(detector.signs)
    width = detector.examples.shape[1]
    signed = node("Gather", "features", integers(used), axis=1)
    signed = node("Mul", signed, constant(detector.signs[used]))
    padded = node("Pad", signed, integers([0, 0, 0, -len(used) % width]))
    folded = node("Reshape", padded, integers([0, -1, width]))
    hashed = node("ReduceSum", folded, integers([1]), keepdims=0)
    examples = builder.cast(constant(detector.examples.T, np.int8), np.float32)
    directions = node("LpNormalization", hashed, axis=1), node("LpNormalization", examples, axis=0)
    nearest = node("ReduceMax", node("MatMul", *directions), integers([1]), keepdims=0)
    is_unknown = node("Less", nearest, constant(detector.threshold), output="unknown")
    builder.append_to(graph)
    graph.output.append(declare(is_unknown, bool, [rows]))
    return is_unknown
