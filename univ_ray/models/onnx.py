"""A representation's networks as an ONNX graph that is checked against torch.

The graph takes each view as the networks do, and gives `features`. `evaluation/onnx_export.py`
puts the preprocessing before it and a classifier after it.
"""

import contextlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from univ_ray.data.images import View
from univ_ray.data.reading import read_views
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError, StageError, cause_of
from univ_ray.models.int8 import IMAGES, Quantized, open_session, quantize_graph
from univ_ray.models.onnx_builder import OPSET
from univ_ray.models.representation import Representation
from univ_ray.models.spec import INT8_FILE
from univ_ray.storage import Location

TOLERANCE = 1e-3  # of the largest feature
_MOST_BYTES = 1.9e9  # of weights in one file. Protocol Buffers end at 2 GB.

Exporter = Callable[[Representation, list[torch.Tensor], list[str], Path], None]


def name_inputs(views: Sequence[View]) -> dict[str, View]:
    return {f"images_{i}" if len(views) > 1 else "images": view for i, view in enumerate(views)}


def export_networks(
    model: Representation, quick: bool = False, keep_weights: bool = False
) -> onnx.ModelProto:
    """Export a model that is on the CPU. A graph that disagrees with torch is a `StageError`.

    Tracing is several times faster than torch.export, but lacks some operators. If `quick`, only
    tracing is tried. With `keep_weights`, it leaves the folding of constants to the runtime.
    """
    try:
        return _export_and_check(model, partial(_export_by_tracing, fold=not keep_weights))
    except StageError:
        if quick:
            raise
    return _export_and_check(model, _export_by_torch_export)


def trace_unchecked(model: Representation) -> bytes:
    """Export a model in half the time of `as_graph`, for a graph that is only timed."""
    images = [torch.zeros(1, 3, view.size, view.size) for view in model.views]
    content = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            _export_by_tracing(model, images, list(name_inputs(model.views)), content, fold=True)
    except Exception as error:  # The exporter raises many types.
        raise StageError(f"This model cannot be traced ({cause_of(error)}).") from error
    return content.getvalue()


def as_graph(model: Representation) -> bytes:
    """Do what `export_networks` does, and return the content of the file."""
    return serialize(export_networks(model))


def serialize(graph: onnx.ModelProto) -> bytes:
    if _is_large(graph):
        raise InputError("This model's ONNX graph exceeds 1.9 GB. Choose a smaller model.")
    return graph.SerializeToString()


def save_graph(graph: onnx.ModelProto, file: Path) -> None:
    """Write the graph. If its weights do not fit into the file, they go into `FILE.data`."""
    onnx.save(
        graph,
        file,
        format="protobuf",  # whatever the file's suffix
        save_as_external_data=_is_large(graph),
        location=f"{file.name}.data",
    )


def in_int8(model: Representation, samples: Samples) -> Quantized:
    """Quantise the model, and check it on images from all over the data set."""
    rows = np.random.default_rng(0).permutation(len(samples))[:IMAGES]
    _, views, _ = read_views(samples.root, samples.table.take(rows), model.views)
    if not views or len(views[0]) < 3:
        raise InputError(f"{samples.root}: checking int8 takes at least 3 readable images.")
    return quantize_graph(as_graph(model), views)


def read_int8_graph(folder: Location) -> bytes | None:
    """Return a saved model's networks in int8, which it has if `fit` chose it in that form."""
    file = folder / INT8_FILE
    return file.read_bytes() if file.exists() else None


def _is_large(graph: onnx.ModelProto) -> bool:
    return sum(4 * np.prod(tensor.dims) for tensor in graph.graph.initializer) > _MOST_BYTES


def _export_and_check(model: Representation, export: Exporter) -> onnx.ModelProto:
    names = list(name_inputs(model.views))
    generator = torch.Generator().manual_seed(0)

    def draw_noise(count: int) -> list[torch.Tensor]:
        return [torch.rand(count, 3, v.size, v.size, generator=generator) for v in model.views]

    images = draw_noise(3)  # Another batch size than the one that is exported.
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        expected = model(images).numpy()
        file = Path(scratch, "networks.onnx")
        try:
            with warnings.catch_warnings(action="ignore"):
                export(model, draw_noise(2), names, file)
            feed = {name: batch.numpy() for name, batch in zip(names, images, strict=True)}
            (computed,) = open_session(file, torch.get_num_threads()).run(["features"], feed)
            difference = np.abs(computed - expected).max() / max(np.abs(expected).max(), 1e-12)
        except Exception as error:  # The exporters and onnxruntime raise many types.
            cause = cause_of(error).splitlines()[0]
            raise StageError(f"This model cannot be exported to ONNX ({cause}).") from error
        if not difference <= TOLERANCE:
            raise StageError(f"The ONNX graph differs from torch by {difference:.1e}.")
        graph = onnx.load(file)
    # torch's shapes contradict those that the quantiser infers, and would hide a batch of one.
    del graph.graph.value_info[:]
    return graph


def _export_by_tracing(
    model: Representation,
    images: list[torch.Tensor],
    names: list[str],
    file: Path | io.BytesIO,
    fold: bool,
) -> None:
    with _without_stdout():  # If it fails, its C++ code prints the whole graph.
        torch.onnx.export(
            model,
            (images,),
            str(file) if isinstance(file, Path) else file,  # type: ignore[arg-type]
            input_names=names,
            output_names=["features"],
            opset_version=OPSET,
            dynamic_axes={name: {0: "batch"} for name in [*names, "features"]},
            do_constant_folding=fold,
            dynamo=False,
        )


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    stdout = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _export_by_torch_export(
    model: Representation, images: list[torch.Tensor], names: list[str], file: Path
) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.onnx.export(
        model,
        (images,),
        file,
        input_names=names,
        output_names=["features"],
        opset_version=OPSET,
        dynamic_shapes=([{0: "batch"}] * len(names),),
        verbose=False,
    )
