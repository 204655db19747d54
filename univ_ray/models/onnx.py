"""A representation as an ONNX graph, checked against torch."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from univ_ray.data.images import View
from univ_ray.errors import InputError, StageError
from univ_ray.models.representation import Representation
from univ_ray.models.spec import MODEL_FORMAT

_TOLERANCE = 1e-3


def export_onnx(model: Representation, file: Path) -> tuple[dict[str, View], float]:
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
    metadata["univ_ray.format"] = str(MODEL_FORMAT)
    metadata["univ_ray.inputs"] = json.dumps({name: asdict(view) for name, view in inputs.items()})
    program.save(file)

    images = noise(3)  # Another batch size than the one that was traced.
    with torch.no_grad():
        expected = model(images).numpy()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    arrays = {name: batch.numpy() for name, batch in zip(inputs, images, strict=True)}
    (found,) = session.run(None, arrays)
    difference = float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-12))
    if not difference <= _TOLERANCE:
        raise StageError(
            f"The ONNX graph differs from torch by {difference:.1e}; nothing was written."
        )
    return inputs, difference
