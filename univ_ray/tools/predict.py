"""Labelling new images, with a saved classifier or with one made from class names."""

import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from univ_ray.data.class_names import read_classes
from univ_ray.data.contents import choose_pixel_scale
from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.from_names import ClassifierFromNames
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.evaluation.out_of_distribution import UNKNOWN
from univ_ray.jobs.local_features import extract_features, read_each, ready_features
from univ_ray.jobs.outputs import Inputs, Output
from univ_ray.models.saving import MODEL_FILE
from univ_ray.models.text_tower import DEFAULT_MODEL, show_progress
from univ_ray.storage import Location
from univ_ray.terminal import say

_ROWS_AT_ONCE = 256


def predict(
    model: str | None,
    paths: Sequence[str],
    target: str | None = None,
    top_k: int = 5,
    unknown: bool = False,
    classes: str | None = None,
    save: str | None = None,
    no_correction: bool = False,
) -> None:
    """Print CSV: for each image, its `top_k` classes, the best first."""
    if classes is not None:
        if target or unknown:
            raise InputError(
                "--target and --unknown need a classifier that was fitted on images. Leave them "
                "out with --classes."
            )
        _predict_by_names(model or DEFAULT_MODEL, classes, paths, top_k, save, not no_correction)
        return
    if not model:
        raise InputError("Give --model DIR for a saved classifier, or --classes NAME,NAME,...")
    if save or no_correction:
        raise InputError("--save and --no-correction are for a classifier from --classes.")
    classifier = open_classifier(model, target)
    width = classifier.probe.weights.shape[1]
    if unknown:
        classifier.check_can_decline()
    if classifier.reads_images:
        listed = [read_samples(path, labelled=False) for path in paths]
        batches = read_each(partial(extract_features, classifier.extractor), listed)
    else:
        listed = [read_feature_files(path, labelled=False) for path in paths]
        batches = read_each(partial(ready_features, width), listed)
    _print_predictions(classifier, batches, top_k, unknown)


def open_classifier(model: str, target: str | None) -> ImageClassifier:
    """Open a saved classifier, and print any warning as a plain line."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        classifier = ImageClassifier(model, target)
    for warning in caught or ():
        print(warning.message, file=sys.stderr)
    return classifier


def _predict_by_names(
    model: str, classes: str, paths: Sequence[str], top_k: int, save: str | None, corrects: bool
) -> None:
    named = read_classes(classes)
    listed = [read_samples(path, labelled=False) for path in paths]
    output = _check_output(save, Inputs(paths, [model])) if save else None
    pixel_scale = next(filter(None, map(choose_pixel_scale, listed)), None)
    classifier = ClassifierFromNames(model, named, pixel_scale=pixel_scale)
    say(
        "These classes come from names alone. Without labels there is no score, and the "
        "probabilities are the model's own, not calibrated.",
        stderr=True,
    )
    if pixel_scale and (scaling := pixel_scale.describe()):
        say(f"{paths[0]}: {scaling}", stderr=True)

    # The correction needs images from all over the folders before the first prediction. Their
    # features wait in a file, so that memory does not grow with their number.
    ids: list[str] = []
    shape = sum(map(len, listed)), classifier.probe.weights.shape[1]
    with tempfile.TemporaryFile() as file:
        features = np.memmap(file, np.float32, "w+", shape=shape)
        with show_progress("reading the images") as on_progress:
            for names, batch in read_each(partial(extract_features, classifier.extractor), listed):
                features[len(ids) : len(ids) + len(names)] = batch
                ids += names
                on_progress(len(ids) / len(features))
        readable = np.asarray(features[: len(ids)])
        if corrects and classifier.correct_bias_by_features(readable):
            say(
                f"Some names attracted too many of these {len(ids):,} images, so each class's bias "
                "was corrected. --no-correction turns that off.",
                stderr=True,
            )
        if output:
            with output.writing(supersedes=_list_model_files(output)) as scratch:
                classifier.save(scratch.uri)
            say(f"{output.folder}: saved. Use it as --model.", stderr=True)
        starts = range(0, len(ids), _ROWS_AT_ONCE)
        batches = ((ids[i : i + _ROWS_AT_ONCE], readable[i : i + _ROWS_AT_ONCE]) for i in starts)
        _print_predictions(classifier, batches, top_k)


def _check_output(folder: str, inputs: Inputs) -> Output:
    """Refuse, before any work, a folder in which saving would replace a file that is not ours."""
    output = Output(Location.of(folder), inputs, "--save")
    inputs.check_outside_data(output.folder, "--save")
    new = ["model.json", "network-0.safetensors", "probe-0.safetensors"]
    output.check([*new, *_list_model_files(output)])
    return output


def _list_model_files(output: Output) -> list[str]:
    return [name for name in output.record.files if MODEL_FILE.fullmatch(name)]


def _print_predictions(
    classifier: ImageClassifier,
    batches: Iterable[tuple[list[str], np.ndarray]],
    top_k: int,
    unknown: bool = False,
) -> None:
    header = ["id", "rank", "label", "probability"]
    if classifier.multi_label:
        header.append("present")
    sys.stdout.write(to_csv([header]))
    for ids, features in batches:
        declined = classifier.declined(features) if unknown else np.zeros(len(ids), bool)
        rows = _list_rows(classifier.probe, ids, features, declined, top_k)
        sys.stdout.write(to_csv(row[: len(header)] for row in rows))


def _list_rows(
    probe: Classifier, ids: Sequence[str], features: np.ndarray, declined: np.ndarray, top_k: int
) -> Iterator[tuple[object, ...]]:
    outputs = probe.margins(features), probe.probabilities(features), probe.chosen(features)
    for name, is_unknown, margins, chances, chosen in zip(ids, declined, *outputs, strict=True):
        if is_unknown:
            yield name, 1, UNKNOWN, "", ""
            continue
        for rank, index in enumerate(np.argsort(-margins, kind="stable")[:top_k], start=1):
            yield name, rank, probe.classes[index], float(chances[index]), int(chosen[index])
