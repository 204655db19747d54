"""Folders for timm and transformers, opened by the code in their own model cards."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf
import yaml

import univ_ray
from tests.export.conftest import CLASSES, save_classifier
from tests.helpers import picture, write
from tests.models.test_pretrained import STAGES, TINY, VIT
from univ_ray.data.images import View
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.evaluation.calibration import Calibration
from univ_ray.models.network import Network
from univ_ray.models.spec import EVERY_LAYER, NetworkSpec, default_view

DINO = hf.Dinov2Config(**TINY, image_size=64, patch_size=8, initializer_range=0.2)
NETWORKS = {
    "dinov2": {"backbone": "transformers/facebook/dinov2-tiny", "config": DINO.to_dict()},
    "siglip": {"backbone": "transformers/a/b", "config": hf.SiglipVisionConfig(**VIT).to_dict()},
    "convnext": {"backbone": "transformers/a/b", "config": hf.ConvNextConfig(**STAGES).to_dict()},
    "vit": {"backbone": "transformers/a/b", "config": hf.ViTConfig(**VIT).to_dict()},
    "timm": {"backbone": "timm/test_efficientnet.r160_in1k", "view": View(32, 36, "bilinear")},
}
RARE_RED = Calibration(3.0, np.log([0.01, 0.49, 0.5]).tolist())
MULTI_LABEL = Calibration(3.0, -0.5, [0.4, 0.5, 0.6])
CASES = [
    ("dinov2", "transformers", RARE_RED),
    ("dinov2", "timm", MULTI_LABEL),
    ("siglip", "transformers", MULTI_LABEL),
    ("siglip", "timm", Calibration(3.0)),
    ("convnext", "transformers", Calibration(3.0)),
    ("timm", "timm", RARE_RED),
    ("timm", "transformers", Calibration(3.0)),
]
WITHOUT_US = """
import json, sys
sys.modules["univ_ray"] = None
for code in json.load(sys.stdin):
    exec(code, names := {})
    print(json.dumps([names["label"], names["probabilities"].tolist()]))
"""


def build(kind, **changes):
    torch.manual_seed(0)
    spec = {"view": default_view(32), "mean": (0.4, 0.5, 0.6)} | NETWORKS[kind] | changes
    network = Network(NetworkSpec(**spec))
    for _ in range(10):  # for the statistics of batch normalisation
        network.train()(torch.rand(8, 3, 1, 1) + torch.rand(8, 3, 32, 32) / 4)
    return network.eval()


def test_each_library_gives_our_answers_without_us(run, tmp_path):
    image = write(tmp_path / "image.jpg", picture("new", "red", side=48).crop((0, 0, 48, 48)))
    programs, expected = [], []
    for number, (kind, library, calibration) in enumerate(CASES):
        model = save_classifier(tmp_path / f"model-{number}", build(kind), calibration)
        out = tmp_path / f"out-{number}"
        run("export", "--model", model, "--format", library, "--out", out)
        (code,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
        programs.append(code.replace("FOLDER", str(out)))
        classifier = univ_ray.load_classifier(model)
        expected.append((classifier.predict([image])[0], classifier.predict_proba([image])[0]))
    command = [sys.executable, "-c", WITHOUT_US]
    printed = subprocess.check_output(command, input=json.dumps(programs), text=True, cwd=tmp_path)
    answers = map(json.loads, printed.splitlines())
    for case, (label, probabilities), ours in zip(CASES, answers, expected, strict=True):
        assert label == ours[0], case
        np.testing.assert_allclose(probabilities, ours[1], atol=1e-2, err_msg=str(case))


def test_a_refusal_leads_to_the_nearest_model_and_its_card(run, tmp_path):
    models = {
        "fitted": (build("dinov2", readout=EVERY_LAYER), 91),
        "facebook/dinov2-tiny": (build("dinov2"), 85),
        "other": (build("siglip"), 88),
    }
    rows = ["method,target,metric,score,low,high"]
    for name, (network, score) in models.items():
        save_classifier(tmp_path / "fit/models" / name, network)
        rows.append(f"{name},colours,accuracy,{score},{score - 3},{score + 3}")
    write(tmp_path / "fit/intervals.csv", "\n".join(rows))
    summary = {"model": "models/fitted", "targets": {"colours": {"labels": 1234}}}
    write(tmp_path / "fit/summary.json", json.dumps(summary))

    out = tmp_path / "my folder"
    given = ["export", "--model", tmp_path / "fit", "--format", "transformers", "--out", out]
    reason, command = run(*given, status=2).err.splitlines()
    assert "reads several layers" in reason and "85.0% (95% interval 82.0 to 88.0)" in reason
    assert not out.exists()
    run(*shlex.split(command)[1:])
    _, header, card = (out / "README.md").read_text().split("---\n")
    assert yaml.safe_load(header)["license"] == "apache-2.0"
    for fact in ("1,234 labelled", "85.0% (95% interval 82.0 to 88.0)", ", ".join(CLASSES)):
        assert fact in card


@pytest.mark.parametrize(
    ("kind", "library", "scale", "cause"),
    [
        ("vit", "transformers", None, "reads other features"),  # Ours has the pooler's.
        ("convnext", "timm", None, "no counterpart"),
        ("timm", "timm", PixelScale((4095,) * 3), "16-bit"),
    ],
)
def test_a_model_that_would_answer_otherwise_is_refused(kind, library, scale, cause, run, tmp_path):
    model = save_classifier(tmp_path / "model", build(kind), scale=scale)
    out = tmp_path / "out"
    printed = run("export", "--model", model, "--format", library, "--out", out, status=2)
    assert cause in printed.err and "ONNX" in printed.err
    assert not list(out.glob("*"))
