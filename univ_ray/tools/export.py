"""Exporting a model to ONNX: its features or, with a target, its classifier."""

from pathlib import Path
from typing import Literal

import numpy as np

from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError, StageError
from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.onnx import Head, export_onnx, in_int8, inputs_of
from univ_ray.models.representation import open_model
from univ_ray.settings import Section
from univ_ray.storage import replacing
from univ_ray.terminal import say
from univ_ray.tools.predict import opened


class ExportSettings(Section):
    precision: Literal["fp32", "int8"] = "fp32"


def export(
    model: str, out: Path, target: str | None, images: str | None, settings: ExportSettings
) -> None:
    if settings.precision == "int8" and not images:
        raise InputError("precision=int8 is checked on your validation images. Give --images too.")
    if images and settings.precision != "int8":
        raise InputError("--images serves only precision=int8. Add that, or leave it out.")
    samples = read_samples(images, labelled=False) if images else None
    classifier = opened(model, target) if target else None
    representation = open_model(
        model, pixel_max=classifier.reading.pixel_max if classifier else None
    )
    with replacing(out) as partial:
        head = _head(classifier.probe) if classifier else None
        if samples:
            found = in_int8(representation, samples, head)
            if not found.accepted:
                raise StageError(f"{found.verdict}. Nothing was written; export it in fp32.")
            partial.write_bytes(found.graph)
            verdict = found.verdict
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
    weights = probe.weights * np.float32(calibration.sharpness)
    biases = probe.biases * calibration.sharpness + calibration.offset
    return Head(weights, biases.astype(np.float32), probe.classes, calibration.thresholds)
