"""Labelling new images with a probe that was saved with its model."""

import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError, some, suggest
from univ_ray.evaluation.classifier import Classifier
from univ_ray.jobs.local_features import image_features, read_each, ready_features
from univ_ray.models.spec import ModelSpec, probe_file
from univ_ray.storage import Location


def predict(model: str, paths: Sequence[str], target: str | None = None, top_k: int = 5) -> None:
    """Print CSV: for each image, its `top_k` classes, the best first."""
    folder = Location.of(model).required()
    spec = ModelSpec.read(folder)
    target = _chosen(folder, spec.probes, target)
    classifier = Classifier.load(probe_file(folder, spec.probes.index(target)))
    of_images = bool(spec.networks)
    listed = [(read_samples if of_images else read_feature_files)(p, labelled=False) for p in paths]
    width = classifier.weights.shape[1]
    reading = spec.readings.get(target)
    read = image_features(model, reading) if of_images else partial(ready_features, width)

    sys.stdout.write(to_csv([("id", "rank", "label", "score")]))
    for ids, features in read_each(read, listed):
        lines = (
            (name, rank, classifier.classes[index], float(row[index]))
            for name, row in zip(ids, classifier.scores(features), strict=True)
            for rank, index in enumerate(np.argsort(-row, kind="stable")[:top_k], start=1)
        )
        sys.stdout.write(to_csv(lines))


def _chosen(folder: Location, targets: list[str], target: str | None) -> str:
    if not targets:
        raise InputError(
            f"{folder}: it has no probe. Score it with a linear probe.protocol, such as svm."
        )
    if target is None and len(targets) > 1:
        raise InputError(f"{folder}: it has probes for {some(targets, 20)}. Choose with --target.")
    if target and target not in targets:
        raise InputError(f"{folder}: it has no probe for {target!r}. {suggest(target, targets)}")
    return target or targets[0]
