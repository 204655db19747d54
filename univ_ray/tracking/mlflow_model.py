"""Loading our MLflow models. Stored models name this module, so its path must stay.

Nothing is pickled. A classifier with a graph imports only onnxruntime, Pillow and NumPy.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from univ_ray.data.images import UnreadableImage, View
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.models.int8 import as_feed, open_session
from univ_ray.tracking.shared_files import gather_files

if TYPE_CHECKING:
    import pandas as pd

MODEL_FOLDER = "data/saved"
GRAPH_FILE = "classifier.onnx"
_IMAGES_AT_ONCE = 16
_UNKNOWN = "unknown"  # as in `evaluation`, which needs more than a server has

# Labels as text, their probabilities, and all probabilities
Answers = tuple[list[Any], np.ndarray, np.ndarray]


def _read_views(model_input: pd.DataFrame, views: Sequence[View]) -> list[np.ndarray]:
    """Read an `image` column of encoded files, which are in base64 over HTTP."""
    if not len(model_input):
        raise _refusal("The request holds no image.")
    pixels = []
    for number, cell in enumerate(model_input["image"]):
        try:
            content = base64.b64decode(cell) if isinstance(cell, str) else cell
            if not isinstance(content, bytes | bytearray):
                raise UnreadableImage("it is missing")
            pixels.append([view.read(bytes(content)) for view in views])
        except ValueError as error:
            raise _refusal(
                f"image {number}: cannot be read ({error}). Send the content of an image file, "
                "in base64 over HTTP."
            ) from None
    return [np.stack(view) for view in zip(*pixels, strict=True)]


def _refusal(message: str) -> Exception:
    """Build the error that MLflow's server answers with status 400, and without a traceback."""
    from mlflow.exceptions import MlflowException

    return MlflowException.invalid_parameter_value(message)


class _ImageModel:
    def __init__(self, folder: str) -> None:
        from univ_ray.models.representation import open_model

        self.model = open_model(folder)

    def predict(
        self, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> np.ndarray:
        return self.model.embed(_read_views(model_input, self.model.views))


class _ClassifierModel:
    """Answers requests by `classify`, which takes each view's pixels and whether to decline."""

    def __init__(
        self,
        views: Sequence[View],
        classes: list[str],
        classify: Callable[[list[np.ndarray], bool], Answers],
    ) -> None:
        self.views, self.classes, self.classify = views, classes, classify

    def predict(
        self, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        import pandas as pd

        unknown = bool((params or {}).get("unknown"))
        pixels = _read_views(model_input, self.views)
        labels, of_labels, probabilities = self.classify(pixels, unknown)
        columns = {
            "label": labels,
            "probability": of_labels,
            "probabilities": probabilities.tolist(),
            "classes": [self.classes] * len(labels),
        }
        return pd.DataFrame(columns)


class _Graph:
    """A classifier in ONNX Runtime, as `mlflow_saving.GraphExporter` writes it."""

    def __init__(self, file: Path) -> None:
        self._session = open_session(file)
        self._outputs = [output.name for output in self._session.get_outputs()]
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.classes = json.loads(metadata["univ_ray.classes"])
        self.views = {}
        for name, fields in json.loads(metadata["univ_ray.inputs"]).items():
            scale = fields.pop("scale", None)
            self.views[name] = View(**fields).with_scale(scale and PixelScale(**scale))

    def classify(self, pixels: list[np.ndarray], unknown: bool) -> Answers:
        if unknown and "unknown" not in self._outputs:
            raise _refusal("This model keeps no training images, so it cannot decline any.")
        batches = []
        for start in range(0, len(pixels[0]), _IMAGES_AT_ONCE):
            views = (view[start : start + _IMAGES_AT_ONCE] for view in pixels)
            feed = as_feed(dict(zip(self.views, views, strict=True)))
            batches.append(self._session.run(None, feed))
        joined = map(np.concatenate, zip(*batches, strict=True))
        outputs = dict(zip(self._outputs, joined, strict=True))
        labels, probabilities = outputs["labels"].tolist(), outputs["probabilities"]
        if is_multi_label := outputs["labels"].ndim == 2:
            labels, of_labels = [list(filter(None, row)) for row in labels], probabilities.max(1)
        else:
            of_labels = probabilities[range(len(labels)), list(map(self.classes.index, labels))]
        for row in np.flatnonzero(outputs["unknown"]) if unknown else ():
            labels[row] = [_UNKNOWN] if is_multi_label else _UNKNOWN
        return labels, of_labels, probabilities


def _load_pyfunc(
    path: str, model_config: dict[str, Any] | None = None
) -> _ImageModel | _ClassifierModel:
    path = gather_files(path)
    if not (model_config or {}).get("classify"):
        return _ImageModel(path)
    if (file := Path(path, GRAPH_FILE)).exists():
        graph = _Graph(file)
        return _ClassifierModel(list(graph.views.values()), graph.classes, graph.classify)
    from univ_ray.evaluation.image_classifier import ImageClassifier

    classifier = ImageClassifier(path)
    extractor = classifier.extractor
    return _ClassifierModel(
        extractor.model.views,
        classifier.probe.classes,
        lambda pixels, unknown: classifier.answer(extractor.embed(pixels), unknown),
    )
