"""An image's concepts, in words."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from univ_ray.data.layouts import read_samples
from univ_ray.jobs.local_features import image_features, read_each
from univ_ray.models.spec import signature_of
from univ_ray.semantic.settings import Level
from univ_ray.terminal import say


def describe(model: str, paths: Sequence[str], top_k: int = 5) -> None:
    """Print the `top_k` strongest concepts of each level."""
    bank = signature_of(model)
    listed = [read_samples(path, labelled=False) for path in paths]
    members = {n: np.flatnonzero(np.array(bank.levels) == n) for n in (*get_args(Level), "concept")}
    for ids, signatures in read_each(image_features(model), listed):
        for image, signature in zip(ids, signatures, strict=True):
            say(image, "bold")
            for level, own in members.items():
                best = own[np.argsort(-signature[own], kind="stable")[:top_k]]
                best = best[signature[best] != 0]
                found = [f"{bank.names[i].partition(',')[0]} {signature[i]:.2g}" for i in best]
                if found:
                    say(f"  {level:<14} {', '.join(found)}")
