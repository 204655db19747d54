"""The exported graph, held to what `predict` makes of the same files."""

import io
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import tifffile
import torch
from PIL import Image

from tests.export.conftest import save_classifier
from tests.helpers import encoded, picture
from univ_ray.data.images import View
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.errors import InputError
from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.onnx_export import build_graph, export_graph
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector, _to_examples
from univ_ray.models import onnx as onnx_module
from univ_ray.models.int8 import open_session
from univ_ray.models.network import Network
from univ_ray.models.onnx_builder import OPSET, declare
from univ_ray.models.onnx_input import add_preprocessing
from univ_ray.models.representation import Representation
from univ_ray.models.spec import ModelSpec, NetworkSpec, ReadOut, default_view
from univ_ray.storage import Location

RNG = np.random.default_rng(0)
SIZES = [(1, 1), (7, 9), (16, 16), (16, 45), (61, 16), (120, 83), (33, 200)]


def preprocessing(view, is_batch=False):
    """A graph that gives what the networks would be given."""
    shape = ["batch", 3, view.size, view.size]
    copy = onnx.helper.make_node("Identity", ["images"], ["pixels"])
    ends = [[declare(name, np.float32, shape)] for name in ("images", "pixels")]
    graph = onnx.helper.make_graph([copy], "preprocessing", *ends)
    add_preprocessing(graph, [view], is_batch)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    onnx.checker.check_model(model)
    session = open_session(model.SerializeToString(), 1)
    name = session.get_inputs()[0].name
    return lambda image: 255 * session.run(None, {name: image})[0].transpose(0, 2, 3, 1)


def as_tiff(values):
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric="minisblack", planarconfig="contig")
    return file.getvalue()


@pytest.mark.parametrize(
    "view",
    [View(16, 16, squash=True), View(16, 19), View(16, 19, "bilinear", True), View(16, 13)],
    ids=str,
)
def test_an_image_of_any_size_is_cut_as_by_pillow(view):
    cut = preprocessing(view)
    for size in SIZES:
        # Pillow may take the axes in the other order, which matters where overshoots are clipped.
        image = RNG.integers(48, 208, (*size, 3), np.uint8)
        np.testing.assert_allclose(cut(image)[0], view.cut(Image.fromarray(image)), atol=2.01)


def with_gaps(values):
    values = values.astype(np.float32)
    values[:3], values[5, :4], values[9, 9, 1] = np.nan, -9999, np.inf
    return values


DEEP = RNG.integers(0, 4600, (31, 24, 3)).astype(np.uint16)
BANDS = RNG.integers(0, 4096, (31, 24, 6)).astype(np.uint16)
SCIENTIFIC = {
    "12 bits": (PixelScale((4095,) * 3), DEEP),
    "thermal": (PixelScale((9000, 9500, 9000), (7000,) * 3), 7000 + DEEP // 2),
    "flat": (PixelScale((65535,) * 3, contrast=512), 30000 + DEEP // 10),
    "floats": (PixelScale((2,) * 3, (-2,) * 3), with_gaps(DEEP / 1000 - 2)),
    "flat floats": (PixelScale((1,) * 3, contrast=1 / 64), with_gaps(0.5 + DEEP / 4e5)),
    "bands": (PixelScale((4095,) * 3, bands=((5, 5), (1, 3))), BANDS),
    "8-bit bands": (PixelScale(bands=((4, 4), (3, 3), (1, 2))), (BANDS // 16).astype(np.uint8)),
}


@pytest.mark.parametrize("kind", SCIENTIFIC)
def test_scientific_images_are_scaled_as_their_files_are(kind):
    scale, values = SCIENTIFIC[kind]
    view = default_view(16).with_scale(scale)
    images = np.stack([values, values[::-1], np.sort(values, 0)[[5] * len(values)]])
    expected = [view.read(as_tiff(image)) for image in images]
    np.testing.assert_allclose(preprocessing(view)(values)[0], expected[0], atol=2.01)
    np.testing.assert_allclose(preprocessing(view, is_batch=True)(images), expected, atol=2.01)


def test_an_image_that_would_be_misread_is_refused():
    view = default_view(16)
    for_photos = preprocessing(view)
    for_scans = preprocessing(view.with_scale(SCIENTIFIC["12 bits"][0]))
    for_bands = preprocessing(view.with_scale(SCIENTIFIC["bands"][0]))
    photo = np.asarray(picture("photo"))
    clipped = DEEP.clip(0, 255)
    cases = [
        (for_photos, DEEP, "data type"),
        (for_photos, photo / np.float32(255), "data type"),
        (for_photos, photo[:, :, 0], "rank"),
        (for_photos, photo.transpose(2, 0, 1), "dimensions"),
        (for_scans, clipped.astype(np.uint8), "data type"),
        (for_scans, clipped, "converted to 8 bits"),
        (for_bands, DEEP, "out of data bounds"),
    ]
    for graph, image, cause in cases:
        with pytest.raises(Exception, match=cause):
            graph(image)
    with pytest.raises(InputError, match=r"lanczos.*--input resized"):
        preprocessing(View(16, 16, "lanczos"))


@pytest.fixture(scope="module")
def model():
    """Two views, and more features than the detector of off-topic images keeps."""
    wide = NetworkSpec(backbone="small", view=default_view(16), neck=1000)
    cropping = NetworkSpec(backbone="small", view=View(24, 28), neck=100)
    return Representation([Network(wide), Network(cropping)], normalize=True)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_graph_labels_and_declines_as_the_classifier_does(model, multi_label):
    images = [picture(n, colour, 20 + n) for n in range(6) for colour in ("red", "green", "blue")]
    images += [Image.new("RGB", (30, 9), colour) for colour in ("black", "white")]
    views = [np.stack([view.read(encoded(image)) for image in images]) for view in model.views]
    features = model.embed(views)
    signs = RNG.choice(np.array([-1, 1, 1, -1, 0], np.float32), model.width, p=[0.245] * 4 + [0.02])
    examples = _to_examples((features[:9] * signs)[:, signs != 0])
    detector = OutOfDistributionDetector(signs, examples, np.zeros(1))
    nearest = detector.cosines(features).max(1)
    threshold = (nearest[:-2].min() + nearest[-2:].max()) / 2
    detector = replace(detector, threshold=np.array([threshold]))
    weights = features[:3] - features[:3].mean(0)
    weights /= np.abs((features[:3] - features[:3].mean(0)) @ weights.T).max()
    calibration = Calibration(3.0, [0.1, 0, -0.2], [0.5, 0.6, 0.5] if multi_label else None)
    biases, classes = -weights @ features[:3].mean(0), ["röd", "grön", "blå"]
    probe = Classifier(weights, biases, classes, multi_label, "svm", {}, calibration, detector)

    graph = build_graph(model, probe, unknown=True)
    onnx.checker.check_model(graph)
    session = open_session(graph.SerializeToString(), 1)
    assert json.loads(session.get_modelmeta().custom_metadata_map["univ_ray.classes"]) == classes
    names = ["labels", "probabilities", "unknown"]
    answers = [session.run(names, {"image": np.asarray(image)}) for image in images]
    labels, probabilities, unknown = map(np.concatenate, zip(*answers, strict=True))
    np.testing.assert_allclose(probabilities, probe.probabilities(features), atol=0.01)
    assert list(unknown) == list(detector.is_unknown(features)) == [False] * 18 + [True] * 2
    if multi_label:
        assert (labels == np.where(probe.chosen(features) & ~unknown[:, None], classes, "")).all()
    else:
        assert list(labels) == classes * 6 + ["unknown"] * 2


def test_a_model_above_the_limit_of_one_file_is_written_as_two(model, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_module, "_MOST_BYTES", 1000)
    onnx_module.save_graph(build_graph(model), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size > 10 * (tmp_path / "m.onnx").stat().st_size
    image = picture("any")
    (features,) = open_session(tmp_path / "m.onnx").run(None, {"image": np.asarray(image)})
    expected = model.embed([view.cut(image)[None] for view in model.views])
    np.testing.assert_allclose(features, expected, atol=1e-3)


def test_a_network_that_cannot_be_traced_is_exported_too(capfd):
    backbone = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(5), torch.nn.Flatten())
    spec = NetworkSpec(backbone="small", view=default_view(16))
    model = Representation([Network(spec, backbone)], normalize=False)
    image = picture("any", side=16).crop((0, 0, 16, 16))
    (features,) = open_session(export_graph(model)).run(None, {"image": np.asarray(image)})
    np.testing.assert_allclose(features, model.embed([np.asarray(image)[None]]), atol=1e-5)
    assert not capfd.readouterr().out


def test_pooling_over_unequal_cells_is_traced(monkeypatch):
    monkeypatch.setattr(onnx_module, "_export_by_torch_export", lambda *_: pytest.fail("slow"))
    spec = NetworkSpec(backbone="small", view=default_view(24), readout=ReadOut(layers=1))
    model = Representation([Network(spec)], normalize=False)
    image = picture("any")
    (features,) = open_session(export_graph(model)).run(None, {"image": np.asarray(image)})
    np.testing.assert_allclose(features, model.embed([spec.view.cut(image)[None]]), atol=1e-3)


def test_the_input_has_the_type_of_its_own_targets_images(network, run, tmp_path):
    deep = PixelScale((4095,) * 3)
    for scale, dtype in ((None, "uint8"), (deep, "uint16")):
        folder = Location.of(save_classifier(tmp_path / dtype, network, scale=scale))
        # As if another target of its job had 16-bit files.
        ModelSpec.read(folder).model_copy(update={"pixel_scale": deep}).write(folder)
        for target in ([], ["--target", "colours"]):
            printed = run("export", "--model", folder, *target, "--out", tmp_path / "m.onnx")
            assert f"image: height x width x 3, {dtype}" in printed.out
