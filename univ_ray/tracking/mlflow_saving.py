"""Writing a saved model as an MLflow model, which `mlflow_model.py` loads."""

from __future__ import annotations

import io
import tempfile
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from univ_ray.errors import StageError
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.models.spec import ModelSpec
from univ_ray.storage import Location
from univ_ray.tracking import mlflow_model
from univ_ray.tracking.mlflow_model import GRAPH_FILE, MODEL_FOLDER

if TYPE_CHECKING:
    from univ_ray.models.representation import Representation

# tifffile is a few hundred kilobytes of Python. It tells a TIFF picture from a stack of bands.
_NEEDED_BY_A_GRAPH = ("onnxruntime", "pillow", "tifffile", "mlflow")
_NEEDED_BY_TORCH = (
    *("torch", "torchvision", "timm", "safetensors", "pillow", "tifffile", "pyarrow", "pydantic"),
    *("pyyaml", "scipy", "rich", "filelock", "mlflow"),
)


class GraphExporter:
    """Makes the graphs that serve a saved model's classifiers. Its networks are exported once.

    A graph points into the model's safetensors files, so no weight is stored twice. If `quick`,
    a model that cannot be traced gets none.
    """

    def __init__(self, folder: Location, quick: bool) -> None:
        self.folder = folder
        self._quick = quick

    def export(self, probe: Classifier, target: str) -> bytes | None:
        """Return the content of `GRAPH_FILE`, or None if only torch can run this model."""
        from univ_ray.evaluation.onnx_export import add_unknown_output, build_graph

        if not self._networks:
            return None
        model, networks = self._networks
        scale = ModelSpec.read(self.folder).reading_of(target).pixel_scale or model.pixel_scale
        graph = build_graph(model.with_scale(scale), probe, networks, "resized")
        if probe.detector:
            add_unknown_output(graph.graph, probe.detector, "batch")
        return graph.SerializeToString()

    @cached_property
    def _networks(self) -> tuple[Representation, bytes] | None:
        from univ_ray.models.initialization import SkipRandomInit
        from univ_ray.models.onnx import export_networks, read_int8_graph
        from univ_ray.models.onnx_weights import point_to_saved_weights
        from univ_ray.models.representation import Representation

        with SkipRandomInit():
            model = Representation.load(self.folder)
        if networks := read_int8_graph(self.folder):
            return model, networks
        try:
            graph = export_networks(model, self._quick, keep_weights=True)
        except StageError:
            return None
        point_to_saved_weights(graph.graph, self.folder, len(model.networks))
        return model, graph.SerializeToString()


def save(
    spec: ModelSpec, outputs: int | Classifier, path: Path, graph: bytes | None = None
) -> list[str]:
    """Write all but the files of weights, which belong in `MODEL_FOLDER`. List what it needs.

    It gives so many features; or, with the classifier of the spec's one target, its labels. With
    a `graph` from `GraphExporter`, it needs no torch.
    """
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
    from mlflow.types.schema import Array

    inputs = Schema([ColSpec("binary", "image")])
    if isinstance(outputs, int):
        signature = ModelSignature(inputs, Schema([TensorSpec(np.dtype("float32"), (-1, outputs))]))
    else:
        columns = [
            ColSpec(Array("string") if outputs.multi_label else "string", "label"),
            ColSpec("float", "probability"),
            ColSpec(Array("float"), "probabilities"),
            ColSpec(Array("string"), "classes"),
        ]
        options = ParamSchema([ParamSpec("unknown", "boolean", False)])
        signature = ModelSignature(inputs, Schema(columns), options)
    needed = _list_requirements(spec, has_graph=bool(graph))
    example = io.BytesIO()
    Image.new("RGB", (8, 8), "grey").save(example, "PNG")
    (described := path.with_name(Path(MODEL_FOLDER).name)).mkdir()
    spec.write(Location.of(described))
    if graph:
        (described / GRAPH_FILE).write_bytes(graph)
    mlflow.pyfunc.save_model(
        str(path),
        input_example=pd.DataFrame({"image": [example.getvalue()]}),
        loader_module=mlflow_model.__name__,
        data_path=str(described),
        code_paths=[str(Path(__file__).parents[1])],
        # Listed, because inferring them loads the model in a new process.
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in needed],
        signature=signature,
        metadata=None if isinstance(outputs, int) else {"classes": outputs.classes},
        model_config={"classify": not isinstance(outputs, int)},
    )
    return needed


def _list_requirements(spec: ModelSpec, has_graph: bool) -> list[str]:
    needed = list(_NEEDED_BY_A_GRAPH if has_graph else _NEEDED_BY_TORCH)
    if not has_graph and '"transformers/' in spec.model_dump_json():
        needed.append("transformers")
    if any(spec.reading_of(target).pixel_scale for target in spec.probes):
        needed.append("imagecodecs")  # for 16-bit PNG and compressed TIFF files
    return needed


def save_whole(classifier: ImageClassifier, path: Path) -> list[str]:
    """Write a classifier with its weights into an empty folder. List the packages that it needs."""
    with tempfile.TemporaryDirectory() as scratch:
        wrapped = Path(scratch, "model")
        saved = Location.of(scratch) / "classifier"
        classifier.save(saved.path)
        graph = GraphExporter(saved, quick=False).export(classifier.probe, classifier.target)
        needed = save(ModelSpec.read(saved), classifier.probe, wrapped, graph)
        Location.of(wrapped).copy_to(Location.of(path))
        for file in saved.children():
            file.share_with(Location.of(path) / MODEL_FOLDER / file.name)
    return needed
