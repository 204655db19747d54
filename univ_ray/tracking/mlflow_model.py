"""A saved model as an MLflow model. MLflow loads it through this module, so nothing is pickled."""

from __future__ import annotations

import base64
import io
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    import pandas as pd

_NEEDED = ("torch", "torchvision", "timm", "safetensors", "pillow", "pyarrow", "pydantic", "pyyaml")


def save(model: Path, width: int, path: Path) -> None:
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema, TensorSpec

    uses_transformers = '"transformers/' in (model / "model.json").read_text("utf-8")
    needed = (*_NEEDED, "filelock", "mlflow", *["transformers"] * uses_transformers)
    example = io.BytesIO()
    Image.new("RGB", (8, 8), "grey").save(example, "PNG")
    mlflow.pyfunc.save_model(
        str(path),
        input_example=pd.DataFrame({"image": [example.getvalue()]}),
        loader_module=__name__,
        data_path=str(model),
        code_paths=[str(Path(__file__).parents[1])],
        # Listed, because inferring them loads the model in a new process.
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in needed],
        signature=ModelSignature(
            Schema([ColSpec("binary", "image")]),
            Schema([TensorSpec(np.dtype("float32"), (-1, width))]),
        ),
    )


class _ImageModel:
    def __init__(self, folder: str) -> None:
        from univ_ray.models.representation import open_model

        self.model = open_model(folder)

    def predict(
        self, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> np.ndarray:
        """Compute the features of an `image` column of encoded files (base64 over HTTP)."""
        files = [base64.b64decode(c) if isinstance(c, str) else c for c in model_input["image"]]
        views = [np.stack([view.read(file) for file in files]) for view in self.model.views]
        return self.model.embed(views)


def _load_pyfunc(path: str) -> _ImageModel:
    return _ImageModel(path)
