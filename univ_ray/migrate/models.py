"""Converting the descriptions of earlier models and classifiers, as they are read."""

import re
from typing import Any

import numpy as np

from univ_ray.storage import Location, digest


def upgrade_model(description: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a model.json to the present format.

    Before version 3, a model had one value for white, and read only a TIFF file's first page.
    """
    if description["format"] >= 3:
        return description

    def with_scale(values: dict[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in values.items() if name != "pixel_max"}
        return others | {"pixel_scale": upgrade_pixel_scale(values.get("pixel_max"))}

    readings = description.get("readings", {})
    converted = {name: with_scale(readings.get(name, {})) for name in description.get("probes", [])}
    for name, reading in converted.items():
        # Its images had 8 bits. The model's scale still serves any deeper file.
        if not readings.get(name, {}).get("pixel_max"):
            reading["pixel_scale"] = None
    networks = list(map(_upgrade_network, description.get("networks", [])))
    return with_scale(description) | {"readings": converted, "networks": networks}


def _upgrade_network(spec: dict[str, Any]) -> dict[str, Any]:
    """Turn a Swin network's inner layers off, since earlier releases never extracted them."""
    spec = spec | {"members": list(map(_upgrade_network, spec.get("members", [])))}
    if spec.get("readout") and re.match(r"(timm|torchvision)/swin(?!v2_cr)", spec["backbone"]):
        spec["readout"] = spec["readout"] | {"layers": 0}
    return spec


def upgrade_probe(
    about: dict[str, Any], tensors: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Convert a probe file's description and tensors to the present format.

    Version 1 has no calibration and no detector. Version 2 has them under other names, and its
    detector did not leave out the features of weight zero before hashing them.
    """
    if about["format"] >= 3:
        return about, tensors
    if calibration := about.get("calibration"):
        calibration["inverse_temperature"] = calibration.pop("sharpness")
    tensors = {name.replace("familiarity.", "detector."): array for name, array in tensors.items()}
    if (signs := tensors.get("detector.signs")) is not None:
        tensors["detector.signs"] = np.where(signs == 0, np.float32(1e-30), signs)
    return about, tensors


def upgrade_pixel_scale(white: float | None) -> dict[str, Any]:
    """Convert an earlier value for white, which all bands shared, to a pixel scale."""
    return {"white": [white or 65535] * 3, "pages": 1}


def dated_identity(name: str, given: str, is_descriptor: bool) -> str:
    """Identify a pretrained model or a descriptor as an index of format 1 did.

    `name` is its full name and `given` the one that was typed, by which a folder went.
    """
    if is_descriptor:
        return digest([name, []])
    files = folder.walk() if (folder := Location.of(given)).is_dir() else []
    return digest([given, sorted((info.path, info.size, info.mtime_ns) for info in files)])
