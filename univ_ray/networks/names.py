"""How users name a representation: a folder, a model, a descriptor, or several joined by `+`."""

from __future__ import annotations

from univ_ray.descriptors.options import descriptor_named
from univ_ray.errors import InputError
from univ_ray.networks.spec import which_model
from univ_ray.storage import Location


def members(name: str) -> list[str]:
    whole = "+" not in name or Location.of(name).exists()
    return [name] if whole else [part.strip() for part in name.split("+")]


def is_saved_model(name: str) -> bool:
    """Whether it is a folder of ours, and not something for a model library to resolve."""
    if descriptor_named(name):
        return False
    where = Location.of(name)
    if (where / "model.json").exists():
        return True
    if (where / "config.json").exists():  # saved by transformers
        return False
    looks_like_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if looks_like_path or (where.exists() and "/" in name) or (where / "models").exists():
        raise InputError(f"{where}: no model.json there. {which_model(where)}")
    return False
