"""Adding nodes to an ONNX graph, as nested calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 18  # the first whose Resize can antialias


class GraphBuilder:
    """Collects nodes and constants. A value is known by its name, which starts with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def node(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        outputs = [output or f"{self._prefix}.{kind}_{len(self._nodes)}"]
        if kind == "TopK":  # It cannot leave out its indices.
            outputs.append(f"{outputs[0]}.indices")
        attributes.setdefault("name", f"{self._prefix}.{len(self._nodes)}")
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = f"{self._prefix}.constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def prepend_to(self, graph: onnx.GraphProto) -> None:
        for place, node in enumerate(self._nodes):
            graph.node.insert(place, node)
        graph.initializer.extend(self._constants)

    def append_to(self, graph: onnx.GraphProto) -> None:
        graph.node.extend(self._nodes)
        graph.initializer.extend(self._constants)


def declare(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    """Describe one of a graph's inputs or outputs."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)
