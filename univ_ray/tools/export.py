"""Exporting a model's features or classifier to ONNX, or its classifier as an MLflow model."""

from pathlib import Path
from typing import Literal

import numpy as np

from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError, StageError
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.from_names import TARGET
from univ_ray.jobs.outputs import Inputs, Output, OutputFile
from univ_ray.models.names import is_saved_model, members
from univ_ray.models.onnx import Head, export_onnx, in_int8, inputs_of
from univ_ray.models.representation import open_model
from univ_ray.models.spec import ModelSpec
from univ_ray.settings import Section
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.tools.predict import open_classifier


class ExportSettings(Section):
    precision: Literal["fp32", "int8"] = "fp32"
    """fp32, or [int8](models.md#int8), which needs `--images`."""


def export(
    model: str,
    out: str,
    target: str | None,
    images: str | None,
    settings: ExportSettings,
    file_format: str = "onnx",
) -> None:
    """Write a model in a format that other programs read."""
    if file_format == "onnx":
        _export_onnx(model, out, target or _find_implied_target(model), images, settings)
        return
    if images or settings.precision != "fp32":
        raise InputError("--images and precision=int8 are for ONNX. Leave them out.")
    _export_mlflow(model, out, target)


def _find_implied_target(model: str) -> str | None:
    """Name the one classifier of a fit's output folder, or of a model from class names."""
    folder, *others = members(model)
    if others or not is_saved_model(folder):
        return None
    targets = ModelSpec.read(Location.of(folder)).probes
    is_fit = folder != model
    return targets[0] if targets == [TARGET] or (is_fit and len(targets) == 1) else None


def _export_mlflow(model: str, out: str, target: str | None) -> None:
    """Write a classifier as a folder that `mlflow models serve` takes."""
    from univ_ray.tracking import mlflow_model

    classifier = open_classifier(model, target)
    ModelSpec.of_networks(classifier.folder)  # It refuses a model of ready features.
    output = Output(Location.of(out), Inputs(others=[model]))
    earlier = list(output.record.files)
    output.check(["MLmodel", *earlier])
    with output.writing(supersedes=earlier) as scratch:
        mlflow_model.save_whole(classifier, Path(scratch.path))
    say(f"{out}: serve it with `mlflow models serve -m {out} --env-manager local`")


def _export_onnx(
    model: str, out: str, target: str | None, images: str | None, settings: ExportSettings
) -> None:
    """Write a model as ONNX, check it against torch, and print its inputs and outputs."""
    if settings.precision == "int8" and not images:
        raise InputError("precision=int8 is checked on your validation images. Give --images too.")
    if images and settings.precision != "int8":
        raise InputError("--images serves only precision=int8. Add that, or leave it out.")
    # The weights of a model above 2 GB go into a second file.
    output = OutputFile(out, Inputs([images], [model]), side_files=[".data"])
    samples = read_samples(images, labelled=False) if images else None
    classifier = open_classifier(model, target) if target else None
    representation = open_model(
        model, pixel_scale=classifier.reading.pixel_scale if classifier else None
    )
    with output.writing() as partial:
        head = _head(classifier.probe) if classifier else None
        if samples:
            quantized = in_int8(representation, samples, head)
            if not quantized.accepted:
                raise StageError(f"{quantized.verdict}. Nothing was written; export it in fp32.")
            partial.write_bytes(quantized.graph)
            verdict = quantized.verdict
        else:
            difference = export_onnx(representation, partial, head)
            verdict = (
                f"onnxruntime agrees with torch within {difference:.0e} of the largest feature"
            )
    for name, view in inputs_of(representation).items():
        resized = "both sides" if view.squash else "the short side"
        say(
            f"input   {name}: n x 3 x {view.size} x {view.size}, RGB in [0, 1]; resize {resized} "
            f"to {view.resize} ({view.interpolation}) and crop the centre"
        )
    if classifier:
        count = len(classifier.classes)
        say(f"output  probabilities: n x {count}, for the metadata's univ_ray.classes")
        shape = f"n x {count}, a name or empty" if classifier.multi_label else "n names"
        say(f"output  labels: {shape}")
    say(f"output  features: n x {representation.width}")
    say(f"{out}: {verdict}")


def _head(probe: Classifier) -> Head:
    calibration = probe.calibrated
    scale = np.float32(calibration.inverse_temperature)
    weights, biases = probe.weights * scale, probe.biases * scale
    return Head(weights, biases, probe.classes, calibration.thresholds, calibration.offset)
