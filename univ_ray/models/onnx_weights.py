"""Letting an ONNX graph read its weights from a saved model's safetensors files."""

import json

import onnx
from onnx.external_data_helper import set_external_data

from univ_ray.models.spec import weights_file
from univ_ray.storage import Location

_LEAST_BYTES = 1024  # Shape inference needs some small constants within the graph.


def point_to_saved_weights(graph: onnx.GraphProto, folder: Location, networks: int) -> None:
    """Replace each weight that a network's file holds, byte for byte, by its place in that file.

    The graph then runs only beside those files.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for index in range(networks):
        file = weights_file(folder, index)
        content = file.read_bytes()
        # The format is the header's length, the header as JSON, and the tensors' bytes.
        start = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:start]).items():
            if not (tensor := tensors.get(f"networks.{index}.{name}")):
                continue
            begin, end = (start + offset for offset in entry["data_offsets"])
            if end - begin >= _LEAST_BYTES and tensor.raw_data == content[begin:end]:
                set_external_data(tensor, file.name, begin, end - begin)
                tensor.ClearField("raw_data")
