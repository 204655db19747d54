"""Train, fuse and score frozen image representations."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from univ_ray.networks.representation import Preprocess, Representation

__version__ = "0.1.0"
__all__ = ["load"]


def load(model: str | os.PathLike[str]) -> tuple[Representation, Preprocess]:
    """Open a saved model's folder, or a pretrained model by name, without starting Ray.

    Returns the torch module, in evaluation mode, and the function that turns an image into its
    input: `module(preprocess(image)[None])`.
    """
    from univ_ray.networks.representation import open_model

    representation = open_model(os.fspath(model))
    return representation, representation.preprocess
