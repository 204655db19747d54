"""The features of a Python caller's images, as an array in their order."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from univ_ray.data.images import is_image_name
from univ_ray.data.in_memory import store_images
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import locate
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError
from univ_ray.jobs.local_features import extract_features
from univ_ray.models.extractor import Extractor
from univ_ray.models.representation import choose_device, open_model
from univ_ray.storage import Location


def embed_images(
    images: Any,
    model: str,
    scale: PixelScale | None,
    device: str | torch.device | None,
    precision: str,
) -> np.ndarray:
    """Return images x features. The images are read as a data set, as `univ-ray embed` reads one.

    So scientific images share one scale, and a descriptor can learn its vocabulary from them.
    """
    chosen_device = choose_device(device)
    with tempfile.TemporaryDirectory(prefix="univ-ray-") as scratch:
        if isinstance(images, str | os.PathLike):
            samples, places = _list_path(os.fspath(images))
        else:
            stored = store_images(images, Location.of(scratch))
            samples, places = read_samples(stored.path, labelled=False), stored.places
        extractor = Extractor(open_model(model, samples, scale), chosen_device, precision)
        return _extract(extractor, samples, places)


def _list_path(path: str) -> tuple[Samples, list[str]]:
    samples = read_samples(path, labelled=False)
    if not (samples.packed or locate(path).is_dir() or is_image_name(path)):
        raise InputError(
            f"{path}: the features would not be in this table's order. Give its column of paths, "
            "or use `univ-ray embed`, which writes each image's id."
        )
    ids = samples.table.sort_by([("file", "ascending"), ("part", "ascending")])["id"].to_pylist()
    return samples, [(samples.root / image_id).path for image_id in ids]


def _extract(extractor: Extractor, samples: Samples, places: Sequence[str]) -> np.ndarray:
    """Fill a row for each of `places`, which locate the images. One may come several times."""
    rows_at = defaultdict(list)
    for row, place in enumerate(places):
        rows_at[place].append(row)
    features = np.empty((len(places), extractor.model.width), np.float32)
    for ids, computed, skipped in extract_features(extractor, samples, torch.get_num_threads()):
        if skipped:
            place, reason = (samples.root / skipped[0].path).path, skipped[0].reason
            name = "" if samples.packed else f"{place}, "
            raise InputError(f"{name}image {rows_at[place][0]}: cannot be read ({reason}).")
        for image_id, vector in zip(ids, computed, strict=True):
            features[rows_at.pop((samples.root / image_id).path, [])] = vector
    if rows_at:
        place, rows = next(iter(rows_at.items()))
        raise InputError(f"{place}, image {rows[0]}: no such file. Check the path.")
    return features
