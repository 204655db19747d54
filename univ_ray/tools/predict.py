"""Labelling new images, with a saved classifier or with one made from class names."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from univ_ray.data.class_names import read_classes
from univ_ray.data.contents import choose_pixel_scale
from univ_ray.data.embeddings import tabulate_features
from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.reading import check_unreadable
from univ_ray.data.samples import Samples
from univ_ray.data.settings import PixelSettings
from univ_ray.data.shards import VectorCodec
from univ_ray.errors import InputError
from univ_ray.evaluation.from_names import ClassifierFromNames
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.jobs.embed import weights_digest
from univ_ray.jobs.finished_rows import FinishedRows
from univ_ray.jobs.inference import IMAGES_AT_ONCE, Inference, ToRows, is_small, planning
from univ_ray.jobs.local_features import read_each, ready_features
from univ_ray.jobs.outputs import Inputs, Output, OutputFile
from univ_ray.models.saving import MODEL_FILE
from univ_ray.models.text_tower import DEFAULT_MODEL
from univ_ray.runtime.checksums import checksum
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.storage import Location
from univ_ray.terminal import Progress, say
from univ_ray.tools.prediction_rows import check_suffix, rank_classes, writing_predictions

if TYPE_CHECKING:
    from univ_ray.models.representation import Representation


class PredictSettings(PixelSettings):
    """A saved classifier keeps the scale and the bands of its data set, unless these are given."""

    resources: ResourceSettings = ResourceSettings()


@dataclass(frozen=True)
class _Request:
    """What `predict` was asked for, whichever classifier answers."""

    paths: Sequence[str]
    settings: PredictSettings
    top_k: int
    output: OutputFile | None


def predict(
    model: str | None,
    paths: Sequence[str],
    settings: PredictSettings,
    target: str | None = None,
    top_k: int = 5,
    unknown: bool = False,
    classes: str | None = None,
    save: str | None = None,
    no_correction: bool = False,
    out: str | None = None,
) -> None:
    """Print as CSV, or write to `out`, each image's `top_k` classes, the best first."""
    if classes is None and not model:
        raise InputError("Give --model DIR for a saved classifier, or --classes NAME,NAME,...")
    if classes is None and (save or no_correction):
        raise InputError("--save and --no-correction are for a classifier from --classes.")
    if classes is not None and (target or unknown):
        raise InputError(
            "--target and --unknown need a classifier that was fitted on images. Leave them "
            "out with --classes."
        )
    model = model or DEFAULT_MODEL
    output = OutputFile(check_suffix(out), Inputs(paths, [model, classes])) if out else None
    request = _Request(paths, settings, top_k, output)
    if classes is not None:
        _predict_by_names(request, model, classes, save, corrects=not no_correction)
        return
    classifier = open_classifier(model, target)
    if unknown:
        classifier.check_can_decline()
    if classifier.reads_images:
        _predict_images(request, classifier, unknown)
    else:
        _predict_ready_features(request, classifier, unknown)


def open_classifier(model: str, target: str | None) -> ImageClassifier:
    """Open a saved classifier, and print any warning as a plain line."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        classifier = ImageClassifier(model, target)
    for warning in caught or ():
        print(warning.message, file=sys.stderr)
    return classifier


def _predict_images(request: _Request, classifier: ImageClassifier, unknown: bool) -> None:
    listed = [read_samples(path, labelled=False) for path in request.paths]
    if given := request.settings.pixel_scale:
        scale = _override(classifier.reading.pixel_scale, given, listed)
        classifier.reading = classifier.reading.model_copy(update={"pixel_scale": scale})
    to_rows = partial(rank_classes, classifier.probe, request.top_k, unknown)
    finished = None
    if request.output:
        files = [file for file in classifier.folder.children() if MODEL_FILE.fullmatch(file.name)]
        key = [list(map(checksum, files)), classifier.target, request.top_k, unknown]
        finished = _open_finished_rows(request.output, classifier, listed, key)
    with (
        finished.keeping() if finished else contextlib.nullcontext(),
        writing_predictions(request.output, classifier.multi_label) as write,
    ):
        _run_model(classifier, listed, request.settings.resources, to_rows, finished, write)


def _override(saved: PixelScale | None, given: PixelScale, listed: list[Samples]) -> PixelScale:
    """Put the settings over a model's scale. Without either's white, it is chosen for the data."""
    scale = replace(saved, bands=given.bands or saved.bands) if saved else given
    if given.white:
        return replace(given, bands=scale.bands)
    return _choose_scale(listed, scale) or scale


def _choose_scale(listed: list[Samples], given: PixelScale | None) -> PixelScale | None:
    return next(filter(None, (choose_pixel_scale(samples, given) for samples in listed)), None)


def _predict_ready_features(request: _Request, classifier: ImageClassifier, unknown: bool) -> None:
    listed = [read_feature_files(path, labelled=False) for path in request.paths]
    batches = read_each(partial(ready_features, classifier.probe.weights.shape[1]), listed)
    with writing_predictions(request.output, classifier.multi_label) as write:
        for ids, features in batches:
            write(rank_classes(classifier.probe, request.top_k, unknown, ids, features))


def _predict_by_names(
    request: _Request, model: str, classes: str, save: str | None, corrects: bool
) -> None:
    named = read_classes(classes)
    listed = [read_samples(path, labelled=False) for path in request.paths]
    saved = _check_output(save, Inputs(request.paths, [model])) if save else None
    pixel_scale = _choose_scale(listed, request.settings.pixel_scale)
    classifier = ClassifierFromNames(model, named, pixel_scale=pixel_scale)
    say(
        "These classes come from names alone. Without labels there is no score, and the "
        "probabilities are the model's own, not calibrated.",
        stderr=True,
    )
    if pixel_scale and (scaling := pixel_scale.describe()):
        say(f"{request.paths[0]}: {scaling}", stderr=True)
    finished = None
    if request.output:
        key = ["features for names", weights_digest(model, "")]
        finished = _open_finished_rows(request.output, classifier, listed, key)

    # The correction needs images from all over the folders before the first prediction. Their
    # features wait in a file, so that memory does not grow with their number.
    ids: list[str] = []
    codec = VectorCodec(classifier.probe.weights.shape[1])
    with (
        finished.keeping() if finished else contextlib.nullcontext(),
        tempfile.TemporaryFile() as file,
    ):
        features = np.memmap(file, np.float32, "w+", shape=(sum(map(len, listed)), codec.width))

        def store(rows: pa.Table) -> None:
            features[len(ids) : len(ids) + len(rows)] = codec.decode(rows["features"])
            ids.extend(rows["id"].to_pylist())

        to_rows = partial(tabulate_features, codec)
        _run_model(classifier, listed, request.settings.resources, to_rows, finished, store)
        readable = np.asarray(features[: len(ids)])
        if corrects and classifier.correct_bias_by_features(readable):
            say(
                f"Some names attracted too many of these {len(ids):,} images, so each class's bias "
                "was corrected. --no-correction turns that off.",
                stderr=True,
            )
        if saved:
            with saved.writing(supersedes=_list_model_files(saved)) as scratch:
                classifier.save(scratch.uri)
            say(f"{saved.folder}: saved. Use it as --model.", stderr=True)
        rank = partial(rank_classes, classifier.probe, request.top_k, False)
        with writing_predictions(request.output, multi_label=False) as write:
            for start in range(0, len(ids), IMAGES_AT_ONCE):
                batch = slice(start, start + IMAGES_AT_ONCE)
                write(rank(ids[batch], readable[batch]))


def _open_finished_rows(
    output: OutputFile, classifier: ImageClassifier, listed: list[Samples], key: Sequence[object]
) -> FinishedRows:
    roots = [samples.root.uri for samples in listed]
    return FinishedRows(output.file, [*key, roots, classifier.reading.model_dump(mode="json")])


def _run_model(
    classifier: ImageClassifier,
    listed: list[Samples],
    resources: ResourceSettings,
    to_rows: ToRows,
    finished: FinishedRows | None,
    take: Callable[[pa.Table], None],
) -> None:
    """Hand the images' rows to `take`. It fails only if no image is readable."""
    model = classifier.open_model()
    with Progress() as progress, _planning(model, listed, resources, progress) as plan:
        precision = classifier.reading.precision
        inference = Inference(model, to_rows, precision, plan, progress, finished=finished)
        for rows in inference.run(listed):
            take(rows)
    check_unreadable(listed[0].root, inference.skipped, sum(map(len, listed)), limit=1)


def _planning(
    model: Representation, listed: list[Samples], resources: ResourceSettings, progress: Progress
) -> contextlib.AbstractContextManager[Plan]:
    """Plan as `embed` does, but keep a few images here: a cluster may not reach their files."""
    if resources != ResourceSettings() or not is_small(model, listed):
        return planning(model, listed, resources, progress)
    import torch

    threads, gpu = torch.get_num_threads(), torch.cuda.is_available()
    return contextlib.nullcontext(Plan(1, 1, threads, gpu, in_process=True))


def _check_output(folder: str, inputs: Inputs) -> Output:
    """Refuse, before any work, a folder in which saving would replace a file that is not ours."""
    output = Output(Location.of(folder), inputs, "--save")
    inputs.check_outside_data(output.folder, "--save")
    new = ["model.json", "network-0.safetensors", "probe-0.safetensors"]
    output.check([*new, *_list_model_files(output)])
    return output


def _list_model_files(output: Output) -> list[str]:
    return [name for name in output.record.files if MODEL_FILE.fullmatch(name)]
