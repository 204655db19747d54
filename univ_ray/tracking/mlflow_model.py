"""A saved model as an MLflow model. MLflow loads it through this module, so nothing is pickled."""

from __future__ import annotations

import base64
import io
import tempfile
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.models.spec import ModelSpec
from univ_ray.storage import Location
from univ_ray.tracking.shared_files import gather_files

if TYPE_CHECKING:
    import pandas as pd

_NEEDED = (
    *("torch", "torchvision", "timm", "safetensors", "pillow", "pyarrow", "pydantic", "pyyaml"),
    *("scipy", "rich", "filelock", "mlflow"),
)
MODEL_FOLDER = "data/saved"


def save(spec: ModelSpec, outputs: int | Classifier, path: Path) -> None:
    """Write all but the files of weights, which belong in `MODEL_FOLDER`.

    It gives so many features; or, with the classifier of the spec's one target, its labels.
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
        label = ColSpec(Array("string") if outputs.multi_label else "string", "label")
        chances = [ColSpec("float", "probability"), ColSpec(Array("float"), "probabilities")]
        options = ParamSchema([ParamSpec("unknown", "boolean", False)])
        signature = ModelSignature(inputs, Schema([label, *chances]), options)
    needed = (*_NEEDED, *["transformers"] * ('"transformers/' in spec.model_dump_json()))
    example = io.BytesIO()
    Image.new("RGB", (8, 8), "grey").save(example, "PNG")
    (described := path.with_name(Path(MODEL_FOLDER).name)).mkdir()
    spec.write(Location.of(described))
    mlflow.pyfunc.save_model(
        str(path),
        input_example=pd.DataFrame({"image": [example.getvalue()]}),
        loader_module=__name__,
        data_path=str(described),
        code_paths=[str(Path(__file__).parents[1])],
        # Listed, because inferring them loads the model in a new process.
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in needed],
        signature=signature,
        metadata=None if isinstance(outputs, int) else {"classes": outputs.classes},
        model_config={"classify": not isinstance(outputs, int)},
    )


def save_whole(classifier: ImageClassifier, path: Path) -> None:
    """Write a classifier with its weights into an empty folder, for use outside any run."""
    with tempfile.TemporaryDirectory() as scratch:
        wrapped = Path(scratch, "model")
        saved = Location.of(scratch) / "classifier"
        classifier.save(saved.path)
        save(ModelSpec.read(saved), classifier.probe, wrapped)
        Location.of(wrapped).copy_to(Location.of(path))
        for file in saved.children():
            file.share_with(Location.of(path) / MODEL_FOLDER / file.name)


def _files(model_input: pd.DataFrame) -> list[bytes]:
    """Read an `image` column of encoded files, which are in base64 over HTTP."""
    return [base64.b64decode(c) if isinstance(c, str) else c for c in model_input["image"]]


class _ImageModel:
    def __init__(self, folder: str) -> None:
        from univ_ray.models.representation import open_model

        self.model = open_model(folder)

    def predict(
        self, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> np.ndarray:
        files = _files(model_input)
        views = [np.stack([view.read(file) for file in files]) for view in self.model.views]
        return self.model.embed(views)


class _ClassifierModel:
    def __init__(self, folder: str) -> None:
        self.classifier = ImageClassifier(folder)

    def predict(
        self, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        import pandas as pd

        unknown = bool((params or {}).get("unknown"))
        labels, of_labels, probabilities = self.classifier.outputs(_files(model_input), unknown)
        columns = {
            "label": labels,
            "probability": of_labels,
            "probabilities": probabilities.tolist(),
        }
        return pd.DataFrame(columns)


def _load_pyfunc(
    path: str, model_config: dict[str, Any] | None = None
) -> _ImageModel | _ClassifierModel:
    path = gather_files(path)
    return (_ClassifierModel if (model_config or {}).get("classify") else _ImageModel)(path)
