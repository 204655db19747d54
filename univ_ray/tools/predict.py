"""Labelling new images with a probe that was saved with its model."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.tables import to_csv
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.image_classifier import UNKNOWN, ImageClassifier
from univ_ray.jobs.local_features import image_features, read_each, ready_features


def predict(
    model: str,
    paths: Sequence[str],
    target: str | None = None,
    top_k: int = 5,
    unknown: bool = False,
) -> None:
    """Print CSV: for each image, its `top_k` classes, the best first."""
    classifier = opened(model, target)
    probe = classifier.probe
    width = probe.weights.shape[1]
    if unknown:
        classifier.declined(np.ones((1, width)))  # It refuses before anything is printed.
    of_images = classifier.reads_images
    listed = [(read_samples if of_images else read_feature_files)(p, labelled=False) for p in paths]
    read = (
        image_features(model, classifier.reading) if of_images else partial(ready_features, width)
    )

    header = ["id", "rank", "label", "score", "probability", *["present"] * probe.multi_label]
    sys.stdout.write(to_csv([header]))
    for ids, features in read_each(read, listed):
        declined = classifier.declined(features) if unknown else np.zeros(len(ids), bool)
        lines = _lines(probe, ids, features, declined, top_k)
        sys.stdout.write(to_csv(line[: len(header)] for line in lines))


def opened(model: str, target: str | None) -> ImageClassifier:
    """Open a classifier, with its warning as a plain line."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        classifier = ImageClassifier(model, target)
    for warning in caught or ():
        print(warning.message, file=sys.stderr)
    return classifier


def _lines(
    probe: Classifier, ids: Sequence[str], features: np.ndarray, declined: np.ndarray, top_k: int
) -> Iterator[tuple[object, ...]]:
    found = probe.scores(features), probe.probabilities(features), probe.chosen(features)
    for name, is_unknown, scores, chances, chosen in zip(ids, declined, *found, strict=True):
        if is_unknown:
            yield name, 1, UNKNOWN, "", "", ""
            continue
        for rank, index in enumerate(np.argsort(-scores, kind="stable")[:top_k], start=1):
            numbers = float(scores[index]), float(chances[index]), int(chosen[index])
            yield name, rank, probe.classes[index], *numbers
