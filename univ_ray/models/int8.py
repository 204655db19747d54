"""A representation in 8-bit integers, for ONNX Runtime on a CPU, and the check that admits it."""

import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

IMAGES = 192  # A third calibrate, and the others are the check's.
# At 0.96 a ResNet-18 lost half a point of a probe's accuracy, and at 0.86 a ResNet-50 lost 5.6.
LEAST_AGREEMENT = 0.95
_BATCH_PIXELS = 2**18
_STATIC = ["Conv", "Relu", "Clip", "MaxPool"]


class Quantized(NamedTuple):
    graph: bytes
    agreement: float  # the mean cosine to the fp32 features, both centred

    @property
    def accepted(self) -> bool:
        return self.agreement >= LEAST_AGREEMENT

    @property
    def verdict(self) -> str:
        outcome = "accepted" if self.accepted else "refused"
        return (
            f"int8 is {outcome}: on these images its features agree with fp32's at "
            f"{self.agreement:.3f}, and {LEAST_AGREEMENT} is needed"
        )


def open_session(graph: bytes | Path, threads: int = 0) -> Any:
    """Load a graph into ONNX Runtime, on the CPU. By default it takes every core."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors are raised too.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class Session:
    """Runs a graph that takes each view as the networks do, such as that of `as_graph`."""

    def __init__(self, graph: bytes | Path, threads: int = 0) -> None:
        self._session = open_session(graph, threads)

    def feeds(self, views: Sequence[np.ndarray], step: int) -> list[dict[str, np.ndarray]]:
        """Cut uint8 images, given once for each view, into batches."""
        pairs = list(zip(self._session.get_inputs(), views, strict=True))
        return [
            {given.name: images[start : start + step] for given, images in pairs}
            for start in range(0, len(views[0]), step)
        ]

    def embed(self, views: Sequence[np.ndarray]) -> np.ndarray:
        step = max(1, _BATCH_PIXELS // max(images.shape[1] for images in views) ** 2)
        feeds = map(as_feed, self.feeds(views, step))
        return np.concatenate([self._session.run(["features"], feed)[0] for feed in feeds])


def quantize_graph(graph: bytes, views: Sequence[np.ndarray], threads: int = 0) -> Quantized:
    """Quantise a graph, and compare the two on uint8 images, given once for each view.

    A transformer's matrix products find their ranges as they run. Convolutions are fast only with
    fixed ranges, which the first images set.
    """
    import onnx
    from onnxruntime import quantization

    exact = Session(graph, threads)
    first = len(views[0]) // 3
    feeds = map(as_feed, exact.feeds([images[: first or 1] for images in views], 8))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    model = onnx.load_from_string(graph)
    del model.graph.value_info[:]  # torch's shapes contradict those that the quantiser infers.
    # Seven bits: without VNNI, a CPU's sums of eight-bit products saturate.
    options = {"per_channel": True, "reduce_range": True}
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            given, made = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
            onnx.save(model, given)
            if _weights_in(model, "Conv") > _weights_in(model, "MatMul"):
                unsigned = quantization.QuantType.QUInt8
                quantization.quantize_static(
                    given,
                    made,
                    Reader(),
                    op_types_to_quantize=_STATIC,
                    activation_type=unsigned,
                    **options,
                )
            else:
                quantization.quantize_dynamic(given, made, ["MatMul"], **options)
            small = made.read_bytes()
    finally:
        logging.disable(logging.NOTSET)
    checked = [images[first:] for images in views]
    return Quantized(
        small, _agreement(exact.embed(checked), Session(small, threads).embed(checked))
    )


def as_feed(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Turn each input's uint8 n x size x size x 3 into floats, as the networks take them."""
    return {name: images.transpose(0, 3, 1, 2) / np.float32(255) for name, images in feed.items()}


def _weights_in(model: Any, kind: str) -> int:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    return sum(sizes.get(node.input[1], 0) for node in model.graph.node if node.op_type == kind)


def _agreement(exact: np.ndarray, found: np.ndarray) -> float:
    """Centre first: what all images share would make any two vectors agree."""
    one, other = (features - features.mean(0) for features in (exact, found))
    lengths = np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
    return float(np.mean((one * other).sum(1) / lengths.clip(min=1e-30)))
