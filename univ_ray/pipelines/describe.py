"""An image's concepts, in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

import numpy as np

from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError
from univ_ray.networks.spec import ModelSpec
from univ_ray.pipelines.local_features import image_features, read_each
from univ_ray.settings import Level
from univ_ray.storage import Location
from univ_ray.tracking.terminal import say


def concepts_in(model: str) -> tuple[list[str], list[str], list[str]]:
    """A semantic model's names, nodes and levels."""
    networks = ModelSpec.read(Location.of(model)).networks
    if [network.backbone for network in networks] != ["signature"]:
        raise InputError(f"{model}: it knows no concepts. Use a model of `univ-ray semantic`.")
    config = networks[0].config or {}
    return config["names"], config["nodes"], config["levels"]


def describe(model: str, paths: Sequence[str], top_k: int = 5) -> None:
    """Prints the `top_k` strongest concepts of each level."""
    names, _, levels = concepts_in(model)
    listed = [read_samples(path, labelled=False) for path in paths]
    members = {n: np.flatnonzero(np.array(levels) == n) for n in (*get_args(Level), "concept")}
    for ids, signatures in read_each(image_features(model), listed):
        for image, signature in zip(ids, signatures, strict=True):
            say(image, "bold")
            for level, own in members.items():
                best = own[np.argsort(-signature[own], kind="stable")[:top_k]]
                if found := [
                    f"{names[i].partition(',')[0]} {signature[i]:.2g}" for i in best if signature[i]
                ]:
                    say(f"  {level:<14} {', '.join(found)}")
