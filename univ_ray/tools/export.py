"""Exporting a model as ONNX, or its classifier as a folder for another library."""

from typing import Literal

import onnx

from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError, StageError
from univ_ray.evaluation.from_names import TARGET
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.evaluation.onnx_export import build_graph
from univ_ray.jobs.outputs import Inputs, OutputFile
from univ_ray.models.names import is_saved_model, members
from univ_ray.models.onnx import TOLERANCE, in_int8, name_inputs, read_int8_graph, save_graph
from univ_ray.models.onnx_input import InputForm, check_views
from univ_ray.models.representation import Representation, open_model
from univ_ray.models.spec import ModelSpec
from univ_ray.settings import Section
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.tools.predict import open_classifier


class ExportSettings(Section):
    precision: Literal["fp32", "int8"] | None = None
    """fp32, or [int8](models.md#int8), which needs `--images`. By default it is fp32, except for a
    model that `fit` chose in int8."""


def export(
    model: str,
    out: str,
    target: str | None,
    images: str | None,
    settings: ExportSettings,
    file_format: str = "onnx",
    input_form: InputForm = "image",
    unknown: bool = False,
) -> None:
    """Write a model in a format that other programs read."""
    if file_format == "onnx":
        target = target or _find_implied_target(model, needs_classifier=unknown)
        _export_onnx(model, out, target, images, settings, input_form, unknown)
        return
    if images or settings.precision == "int8" or input_form != "image" or unknown:
        raise InputError(
            "--images, --input, --unknown and precision=int8 are for ONNX. Leave them out."
        )
    from univ_ray.tools.export_folder import export_folder

    export_folder(model, out, target, file_format)


def _find_implied_target(model: str, needs_classifier: bool) -> str | None:
    """Name the one classifier of a fit's output folder, or of a model from class names."""
    if needs_classifier:
        return open_classifier(model, None).target
    folder, *others = members(model)
    if others or not is_saved_model(folder):
        return None
    targets = ModelSpec.read(Location.of(folder)).probes
    is_fit = folder != model
    return targets[0] if targets == [TARGET] or (is_fit and len(targets) == 1) else None


def _export_onnx(
    model: str,
    out: str,
    target: str | None,
    images: str | None,
    settings: ExportSettings,
    input_form: InputForm,
    unknown: bool,
) -> None:
    """Write a model as ONNX, check it against torch, and print its inputs and outputs."""
    if images and settings.precision != "int8":
        raise InputError("--images serves only precision=int8. Add that, or leave it out.")
    networks = None if images or settings.precision == "fp32" else _read_int8_graph(model)
    if settings.precision == "int8" and not (images or networks):
        raise InputError("precision=int8 is checked on your validation images. Give --images too.")
    # The weights of a model above 2 GB go into a second file.
    output = OutputFile(out, Inputs([images], [model]), side_files=[".data"])
    samples = read_samples(images, labelled=False) if images else None
    classifier = open_classifier(model, target) if target else None
    if classifier and unknown:
        classifier.check_can_decline()
    representation = _open_for_graph(model, classifier)
    if input_form != "resized":
        check_views(representation.views)

    if samples:
        quantized = in_int8(representation, samples)
        if not quantized.accepted:
            raise StageError(f"{quantized.verdict}. Nothing was written; export it in fp32.")
        networks, verdict = quantized.graph, quantized.verdict
    elif networks:
        verdict = "in int8, as fit chose it. For fp32, set precision=fp32"
    else:
        verdict = f"onnxruntime agrees with torch within {TOLERANCE} of the largest feature"
    probe = classifier.probe if classifier else None
    graph = build_graph(representation, probe, networks, input_form, unknown)
    with output.writing() as partial:
        save_graph(graph, partial)
    _print_interface(graph.graph, representation, input_form)
    say(f"{out}: {verdict}")


def _open_for_graph(name: str, classifier: ImageClassifier | None) -> Representation:
    """Open a model with the scale of its own images, which decides the type of the graph's input.

    A model may also keep a scale for deeper files than those, which a graph does not take.
    """
    model = open_model(name)
    if classifier:
        return model.with_scale(classifier.reading.pixel_scale)
    saved = (ModelSpec.read(Location.of(part)) for part in members(name) if is_saved_model(part))
    scales = [reading.pixel_scale for spec in saved for reading in spec.readings.values()]
    return model.with_scale(None) if scales and not any(scales) else model


def _read_int8_graph(model: str) -> bytes | None:
    folder, *others = members(model)
    return None if others or not is_saved_model(folder) else read_int8_graph(Location.of(folder))


def _print_interface(graph: onnx.GraphProto, model: Representation, input_form: InputForm) -> None:
    notes = {
        "image": "a decoded RGB image of any size",
        "images": "decoded RGB images of any one size",
        "probabilities": "for the classes in the metadata's univ_ray.classes",
    }
    if model.pixel_scale and model.pixel_scale.bands:
        notes |= dict.fromkeys(["image", "images"], "every band of the file, in its order")
    if input_form == "resized":
        for name, view in name_inputs(model.views).items():
            notes[name] = (
                f"RGB in [0, 1]; resize {'both sides' if view.squash else 'the short side'} to "
                f"{view.resize} ({view.interpolation}) and crop the centre"
            )
    for role, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = " x ".join(str(dim.dim_param or dim.dim_value) for dim in tensor.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            parts = [shape, "text" if dtype.kind == "O" else dtype.name, notes.get(value.name)]
            say(f"{role:<8}{value.name}: {', '.join(filter(None, parts))}")
    if model.pixel_scale and (scaling := model.pixel_scale.describe()):
        doer = "Your code must do this" if input_form == "resized" else "The graph does this"
        say(f"{doer}, as for the model's data set: {scaling}")
