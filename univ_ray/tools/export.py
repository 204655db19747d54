"""Exporting a model to ONNX: its features or, with a target, its classifier."""

from pathlib import Path

import numpy as np

from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.onnx import Head, export_onnx
from univ_ray.models.representation import open_model
from univ_ray.storage import replacing
from univ_ray.terminal import say
from univ_ray.tools.predict import opened


def export(model: str, out: Path, target: str | None = None) -> None:
    classifier = opened(model, target) if target else None
    representation = open_model(
        model, pixel_max=classifier.reading.pixel_max if classifier else None
    )
    with replacing(out) as partial:
        head = _head(classifier.probe) if classifier else None
        inputs, difference = export_onnx(representation, partial, head)
    for name, view in inputs.items():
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
    say(f"{out}: onnxruntime agrees with torch within {difference:.0e} of the largest feature")


def _head(probe: Classifier) -> Head:
    calibration = probe.calibrated
    weights = probe.weights * np.float32(calibration.sharpness)
    biases = probe.biases * calibration.sharpness + calibration.offset
    return Head(weights, biases.astype(np.float32), probe.classes, calibration.thresholds)
