"""Exporting a classifier as a folder for timm, transformers or MLflow."""

import contextlib
import shlex
import tempfile
import warnings
from pathlib import Path

import numpy as np

from univ_ray.errors import InputError
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.jobs.outputs import Inputs, Output
from univ_ray.models import library_folders
from univ_ray.models.preprocessing import Unsupported
from univ_ray.models.spec import ModelSpec
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.tools.job_records import read_scores
from univ_ray.tools.model_card import UNEQUAL_CLASSES, format_card, weighs_classes_alike
from univ_ray.tools.predict import open_classifier

_CARD = "README.md"


def export_folder(model: str, out: str, target: str | None, library: str) -> None:
    """Write a classifier so that `library` loads it."""
    classifier = open_classifier(model, target)
    ModelSpec.of_networks(classifier.folder)  # It refuses a model of ready features.
    output = Output(Location.of(out), Inputs(others=[model]))
    earlier = list(output.record.files)
    new = ["MLmodel"] if library == "mlflow" else ["config.json", "model.safetensors", _CARD]
    output.check([*new, *earlier])
    if library == "mlflow":
        from univ_ray.tracking.mlflow_saving import save_whole

        with output.writing(supersedes=earlier) as scratch:
            needs = save_whole(classifier, Path(scratch.path))
        say(f"{out}: serve it with `mlflow models serve -m {shlex.quote(out)} --env-manager local`")
        say(f"It needs {', '.join(needs)}.")
        return

    try:
        _check_spec(classifier)  # before the folder is made
        with output.writing(supersedes=earlier) as scratch:
            _write_for_library(classifier, library, Path(scratch.path))
    except Unsupported as reason:
        remedy = _suggest_nearest(classifier, library, out)
        raise InputError(f"{model}: it has no form in {library}, as {reason}. {remedy}") from None
    say(f"{out}: {library} loads it with the same probabilities. Its {_CARD} shows how.")
    if weighs_classes_alike(classifier):
        say(f"{UNEQUAL_CLASSES}. The {_CARD} gives the scored label.", "yellow")


def _check_spec(classifier: ImageClassifier) -> None:
    library_folders.check_spec(ModelSpec.read(classifier.folder), classifier.reading.pixel_scale)


def _write_for_library(classifier: ImageClassifier, library: str, folder: Path) -> None:
    (network,) = classifier.open_model().networks
    probe, calibration = classifier.probe, classifier.probe.calibrated
    factor = np.float32(calibration.inverse_temperature)
    biases = factor * probe.biases + np.asarray(calibration.offset, np.float32)
    head = library_folders.LinearHead(
        factor * probe.weights, biases, probe.classes, probe.multi_label
    )
    needs_timm = False
    if library == "timm":
        library_folders.write_timm_folder(network, head, folder)
    else:
        needs_timm = library_folders.write_transformers_folder(network, head, folder)
    card = format_card(classifier, network.spec, library, needs_timm)
    (folder / _CARD).write_text(card, "utf-8")


def _suggest_nearest(classifier: ImageClassifier, library: str, out: str) -> str:
    """Name a model of the same job that can be exported: one of the same networks, if possible."""
    scores = read_scores(classifier.folder, classifier.target)
    backbones = {network.backbone for network in ModelSpec.read(classifier.folder).networks}
    others = []
    for folder in scores.keys() - {classifier.folder}:
        with contextlib.suppress(InputError, Unsupported), warnings.catch_warnings(action="ignore"):
            other = ImageClassifier(folder.uri, classifier.target)
            _check_spec(other)
            is_related = ModelSpec.read(folder).networks[0].backbone in backbones
            others.append(((is_related, scores[folder].value, folder.path), other))

    for _, other in sorted(others, key=lambda pair: pair[0], reverse=True):
        with contextlib.suppress(Unsupported), tempfile.TemporaryDirectory() as scratch:
            _write_for_library(other, library, Path(scratch))
            words = ["--model", other.folder.uri, "--target", other.target, "--format", library]
            given = scores.get(classifier.folder)
            return (
                f"Export it as ONNX, or take the nearest model that has one, with "
                f"{scores[other.folder]}{f' against {given.value:.1f}%' if given else ''}:\n"
                f"  {shlex.join(['univ-ray', 'export', *words, '--out', out])}"
            )
    return "No other model of its job has one. Export it as ONNX, or with --format mlflow."
