"""A classifier as an MLflow model, on ONNX Runtime and on torch."""

import json
import subprocess
import sys

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from PIL import Image

import univ_ray
from tests.export.conftest import CLASSES, save_classifier
from tests.helpers import encoded, picture, write
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.errors import StageError
from univ_ray.evaluation.calibration import Calibration

FILES = [encoded(picture(f"new {colour}", colour, side=30)) for colour in CLASSES]
FILES += [encoded(Image.new("L", (9, 40), 3)), encoded(picture("scan", "red"), "TIFF")]
WITHOUT_TORCH = """
import json, pathlib, sys
sys.path.insert(0, "served/code")
absent = "torch torchvision timm transformers ray onnx safetensors imagecodecs cv2"
sys.modules |= dict.fromkeys(absent.split())
import mlflow.pyfunc, pandas
files = [path.read_bytes() for path in sorted(pathlib.Path("images").iterdir())]
answers = mlflow.pyfunc.load_model("served").predict(pandas.DataFrame({"image": files}))
print(answers.to_json(orient="records"))
"""


def test_it_needs_no_torch_and_holds_its_weights_once(network, run, tmp_path):
    model, served = save_classifier(tmp_path / "model", network), tmp_path / "served"
    run("export", "--model", model, "--format", "mlflow", "--out", served)
    needed = [line.partition("=")[0] for line in (served / "requirements.txt").read_text().split()]
    assert sorted(needed) == ["mlflow", "onnxruntime", "pillow", "tifffile"]
    sizes = {file.name: file.stat().st_size for file in (served / "data/saved").iterdir()}
    assert sizes["classifier.onnx"] < sizes["network-0.safetensors"] / 20

    for number, content in enumerate(FILES):
        write(tmp_path / f"images/{number}", content)
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path)
    answers, classifier = pd.DataFrame(json.loads(printed)), univ_ray.load_classifier(model)
    assert list(answers["label"]) == classifier.predict(FILES)
    assert list(answers["classes"]) == [CLASSES] * len(FILES)
    expected = classifier.predict_proba(FILES)
    np.testing.assert_allclose(list(answers["probabilities"]), expected, atol=1e-4)


def refuse(*_, **__):
    raise StageError("It cannot be exported.")


@pytest.mark.parametrize(
    ("has_graph", "calibration"),
    [
        (True, Calibration(1.0, np.log([0.01, 0.49, 0.5]).tolist())),
        (True, Calibration(3.0, -0.5, [0.4, 0.5, 0.6])),
        (False, Calibration(3.0)),
    ],
    ids=["unequal classes", "multi-label", "torch"],
)
def test_its_answers_and_refusals(has_graph, calibration, network, run, tmp_path, monkeypatch):
    if not has_graph:
        monkeypatch.setattr("univ_ray.models.onnx.export_networks", refuse)
    model = save_classifier(tmp_path / "model", network, calibration, PixelScale((4095,) * 3))
    printed = run("export", "--model", model, "--format", "mlflow", "--out", tmp_path / "served")
    assert ("torch" in printed.out.splitlines()[-1]) != has_graph
    served = mlflow.pyfunc.load_model(tmp_path / "served")

    files = [*FILES, encoded(Image.fromarray(np.full((8, 12), 3000, np.uint16)))]
    classifier = univ_ray.load_classifier(model)
    for unknown in (False, True):
        answers = served.predict(pd.DataFrame({"image": files}), {"unknown": unknown})
        assert list(answers["label"]) == classifier.predict(files, unknown)
    assert "unknown" in str(answers["label"][3]) and "unknown" not in str(answers["label"][0])
    expected = classifier.predict_proba(files)
    np.testing.assert_allclose(list(answers["probabilities"]), expected, atol=1e-4)
    assert answers["probability"][0] == pytest.approx(expected[0, 0], abs=1e-4)

    for content, cause in ((b"text", "not an image"), (FILES[0][:99], "damaged"), (b"", "empty")):
        with pytest.raises(MlflowException, match=f"image 1: cannot be read .*{cause}") as refusal:
            served.predict(pd.DataFrame({"image": [FILES[0], content]}))
        assert refusal.value.get_http_status_code() == 400
