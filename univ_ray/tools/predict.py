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
    classifier = _classifier(folder, target)
    of_images = bool(ModelSpec.read(folder).networks)
    listed = [(read_samples if of_images else read_feature_files)(p, labelled=False) for p in paths]
    width = classifier.weights.shape[1]
    read = image_features(model) if of_images else partial(ready_features, width)

    sys.stdout.write(to_csv([("id", "rank", "label", "score")]))
    for ids, features in read_each(read, listed):
        lines = (
            (name, rank, classifier.classes[index], float(row[index]))
            for name, row in zip(ids, classifier.scores(features), strict=True)
            for rank, index in enumerate(np.argsort(-row, kind="stable")[:top_k], start=1)
        )
        sys.stdout.write(to_csv(lines))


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
