"""Train, fuse and score frozen image representations.

The public API is the `__all__` of this module, of `univ_ray.linear` and of `univ_ray.zeroshot`.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from univ_ray.errors import InputError, StageError
from univ_ray.versions import __version__

if TYPE_CHECKING:
    from univ_ray.evaluation.image_classifier import ImageClassifier
    from univ_ray.models.representation import Preprocess, Representation

__all__ = ["InputError", "StageError", "__version__", "load", "load_classifier", "run"]


def load(model: str | os.PathLike[str]) -> tuple[Representation, Preprocess]:
    """Open a saved model's folder, or a pretrained model by name, without starting Ray.

    Returns the torch module, in evaluation mode, and the function that turns an image into its
    input: `module(preprocess(image)[None])`.
    """
    from univ_ray.models.representation import open_model

    representation = open_model(os.fspath(model))
    return representation, representation.preprocess


def load_classifier(model: str | os.PathLike[str], target: str | None = None) -> ImageClassifier:
    """Open a saved model's classifier for one target, which may be left out if it has only one.

    It has `classes`, `predict(images)` and `predict_proba(images)`, for a list of paths, bytes or
    Pillow images. It imports neither Ray nor MLflow.
    """
    from univ_ray.evaluation.image_classifier import ImageClassifier

    return ImageClassifier(os.fspath(model), target)


def run(job: str, /, **settings: Any) -> dict[str, dict[str, float]]:
    """Run a job as the command does, and return its scores by method and target.

    A section is a dictionary: `run("muldip", source="a", targets=["b"], train={"epochs": 5})`.
    """
    from univ_ray.cli import run_job
    from univ_ray.config import changed

    table = run_job(job, changed({}, settings)).table
    rows = zip(table.methods, table.values.tolist(), strict=True)
    return {method: dict(zip(table.targets, row, strict=True)) for method, row in rows}
