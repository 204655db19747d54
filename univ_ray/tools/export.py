"""Exporting a model to ONNX."""

from pathlib import Path

from univ_ray.models.onnx import export_onnx
from univ_ray.models.representation import open_model
from univ_ray.storage import replacing
from univ_ray.terminal import say


def export(model: str, out: Path) -> None:
    representation = open_model(model)
    with replacing(out) as partial:
        inputs, difference = export_onnx(representation, partial)
    for name, view in inputs.items():
        resized = "both sides" if view.squash else "the short side"
        say(
            f"input   {name}: n x 3 x {view.size} x {view.size}, RGB in [0, 1]; resize {resized} "
            f"to {view.resize} ({view.interpolation}) and crop the centre"
        )
    say(f"output  features: n x {representation.width}")
    say(f"{out}: onnxruntime agrees with torch within {difference:.0e} of the largest feature")
