"""Labelling new images with a probe that was saved with its model."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from univ_ray.data.feature_files import (
    by_row_group,
    feature_width,
    read_feature_files,
    with_features,
)
from univ_ray.data.layouts import read_samples
from univ_ray.data.reading import check_unreadable, in_storage_order, read_views
from univ_ray.data.samples import Samples, Skipped
from univ_ray.data.shards import VectorCodec
from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError, some, suggest
from univ_ray.evaluation.classifier import Classifier
from univ_ray.networks.spec import ModelSpec, probe_file
from univ_ray.storage import Location

_IMAGES_AT_ONCE = 256

Part = tuple[list[str], np.ndarray, list[Skipped]]  # ids, their features, and what was unreadable


def predict(model: str, paths: Sequence[str], target: str | None = None, top_k: int = 5) -> None:
    """Prints CSV: for each image, its `top_k` classes, the best first."""
    folder = Location.of(model).required()
    classifier = _classifier(folder, target)
    of_images = bool(ModelSpec.read(folder).networks)
    listed = [(read_samples if of_images else read_feature_files)(p, labelled=False) for p in paths]
    width = classifier.weights.shape[1]
    read = image_features(folder) if of_images else partial(_ready_features, width)

    sys.stdout.write(to_csv([("id", "rank", "label", "score")]))
    skipped = []
    for samples in listed:
        # Ids are relative to their path, which is only unambiguous if there is one.
        prefix = f"{samples.root}/" if len(listed) > 1 else ""
        for ids, features, unreadable in read(samples):
            skipped += unreadable
            lines = (
                (prefix + name, rank, classifier.classes[index], float(row[index]))
                for name, row in zip(ids, classifier.scores(features), strict=True)
                for rank, index in enumerate(np.argsort(-row, kind="stable")[:top_k], start=1)
            )
            sys.stdout.write(to_csv(lines))
    for name, reason in skipped:
        print(f"skipped {name}: {reason}", file=sys.stderr)
    check_unreadable(paths[0], skipped, sum(map(len, listed)), limit=1)


def image_features(model: Location) -> Callable[[Samples], Iterator[Part]]:
    import torch

    from univ_ray.networks.devices import on_device
    from univ_ray.networks.representation import Representation

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    representation = on_device(Representation.load(model), device)

    def read(samples: Samples) -> Iterator[Part]:
        for rows in in_storage_order(samples.table, _IMAGES_AT_ONCE):
            kept, images, unreadable = read_views(samples.root, rows, representation.views)
            features = (
                representation.embed(images) if images else np.empty((0, representation.width))
            )
            yield kept["id"].to_pylist(), features, unreadable

    return read


def _ready_features(width: int, samples: Samples) -> Iterator[Part]:
    if (found := feature_width(samples)) != width:
        raise InputError(
            f"{samples.root}: {found:,} features a row, and the model takes {width:,}."
        )
    codec = VectorCodec(width)
    for group in by_row_group(samples, samples.table):
        for rows in with_features(group, samples.root, codec):
            good, bad = (
                rows.filter(rows["reason"].is_null()),
                rows.filter(rows["reason"].is_valid()),
            )
            unreadable = map(Skipped, bad["id"].to_pylist(), bad["reason"].to_pylist())
            yield good["id"].to_pylist(), codec.decode(good["features"]), list(unreadable)


def _classifier(folder: Location, target: str | None) -> Classifier:
    targets = ModelSpec.read(folder).probes
    if not targets:
        raise InputError(
            f"{folder}: it has no probe. Score it with a linear probe.protocol, such as svm."
        )
    if target is None and len(targets) > 1:
        raise InputError(f"{folder}: it has probes for {some(targets, 20)}. Choose with --target.")
    if target and target not in targets:
        raise InputError(f"{folder}: it has no probe for {target!r}. {suggest(target, targets)}")
    return Classifier.load(probe_file(folder, targets.index(target or targets[0])))
