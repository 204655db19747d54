"""One job's classifiers through every door: each must agree with predictions.parquet."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

import univ_ray
from tests.helpers import (
    COLOURS,
    Server,
    class_folders,
    free_port,
    read_csv,
    scores,
    small_model,
    write,
)
from univ_ray.cli import main

TARGETS = ["colours", "channels"]


@pytest.fixture(scope="module")
def job(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("shipping")
    colours = class_folders(root / "colours", COLOURS, 40, noise=110)
    lines = []
    for file in sorted(colours.glob("*/*")):
        lit = [c for c, value in zip("rgb", COLOURS[file.parent.name], strict=True) if value > 99]
        lines.append(f"{file.relative_to(colours)},{';'.join(lit)}\n")
    channels = write(colours / "channels.csv", "path,label\n" + "".join(lines))
    shutil.copytree(colours, root / "own/colours", ignore=shutil.ignore_patterns("*.csv"))
    model, out = small_model(root / "net"), root / "out"
    targets = [root / "own/colours", channels]
    models = [model, f"{model}+{model}"]
    univ_ray.run("transfer", models=models, targets=targets, out=out, precision="fp32")
    table = pq.read_table(out / "predictions.parquet").to_pandas()

    def expected(target, method="net"):
        rows = table[(table.method == method) & (table.target == target)]
        return [colours / name for name in rows.id], rows

    return SimpleNamespace(root=root, out=out, model=out / "models/net", expected=expected)


def joined(labels):
    return [one if isinstance(one, str) else ";".join(filter(None, one)) for one in labels]


def test_predictions_give_the_score_and_cover_the_test_split(job):
    _, rows = job.expected("colours")
    assert 100 * np.mean(rows.label == rows.predicted) == pytest.approx(
        scores(job.out)["net", "colours"], abs=1e-3
    )
    assert 0.4 < rows.correct.mean() < 0.98
    assert rows.probability.mean() == pytest.approx(rows.correct.mean(), abs=0.12)
    splits = pq.read_table(job.out / "splits.parquet").to_pandas()
    assert sorted(splits[(splits.data == "colours") & (splits.split == "test")].id) == list(rows.id)
    page = (job.out / "report.html").read_text("utf-8")
    assert page.index("points gained") < page.index("most confident errors") < page.index("mNRG")
    assert "data:image/jpeg" in page and not re.search("https?://", page)


@pytest.mark.parametrize("target", TARGETS)
def test_python_and_the_command(job, target, capsys):
    files, rows = job.expected(target)
    classifier = univ_ray.load_classifier(job.model, target)
    for images in (files, [f.read_bytes() for f in files], list(map(Image.open, files))):
        assert joined(classifier.predict(images)) == list(rows.predicted)
    assert np.allclose(classifier.predict_proba(files).max(1), rows.probability, atol=1e-3)
    with pytest.raises(univ_ray.InputError, match="image 1: cannot be read"):
        classifier.predict([files[0], b"?"])

    folder = str(job.root / "own/colours")
    assert main(["predict", "--model", str(job.model), "--target", target, folder]) == 0
    printed = read_csv(capsys.readouterr().out)
    firsts = {row["id"]: float(row["probability"]) for row in printed if row["rank"] == "1"}
    assert np.allclose([firsts[name] for name in rows.id], rows.probability, atol=1e-3)


def test_python_needs_neither_ray_nor_mlflow_nor_the_jobs_folder(job, tmp_path):
    files, rows = job.expected("colours")
    copy = shutil.copytree(job.model, tmp_path / "copy")
    code = (
        "import sys, univ_ray; classifier = univ_ray.load_classifier(sys.argv[1], 'colours');"
        "print(*classifier.predict(sys.argv[2:]), *{'ray', 'mlflow'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, copy, *files[:3]], text=True)
    assert printed.split() == list(rows.predicted[:3])


@pytest.mark.parametrize("target", TARGETS)
def test_the_manuals_onnx_example(job, target, tmp_path, monkeypatch):
    files, rows = job.expected(target)
    monkeypatch.chdir(tmp_path)
    assert (
        main(["export", "--model", str(job.model), "--target", target, "--out", "birds.onnx"]) == 0
    )
    page = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8")
    (example,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "cv2" in c)
    found = []
    for file in files[:20]:
        shutil.copy(file, "heron.jpg")
        exec(example, names := {})
        found.append((names["labels"][0], names["probabilities"].max()))
    assert joined(label for label, _ in found) == list(rows.predicted[:20])
    assert np.allclose([chance for _, chance in found], rows.probability[:20], atol=0.01)
    about = onnxruntime.InferenceSession("birds.onnx").get_modelmeta().custom_metadata_map
    assert (
        json.loads(about["univ_ray.classes"]) == univ_ray.load_classifier(job.model, target).classes
    )


def logged(job, target):
    client = mlflow.MlflowClient(f"sqlite:///{job.out}/mlflow.db")
    (model,) = client.search_logged_models(["1"], f"name = '{target} classifier'")
    return model.artifact_location, client.get_run(model.source_run_id).data.params["method"]


def test_mlflow_gives_several_labels(job):
    location, method = logged(job, "channels")
    assert "torch" not in Path(mlflow.pyfunc.get_model_dependencies(location)).read_text()
    files, rows = job.expected("channels", method)
    frame = pd.DataFrame({"image": [file.read_bytes() for file in files]})
    assert joined(mlflow.pyfunc.load_model(location).predict(frame).label) == list(rows.predicted)


def test_mlflow_serves_labels_over_http(job):
    location, method = logged(job, "colours")
    files, rows = job.expected("colours", method)
    folder, port = Path(sys.executable).parent, free_port()
    command = [folder / "mlflow", "models", "serve", "-m", location, "-p", port]
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    records = [{"image": base64.b64encode(file.read_bytes()).decode()} for file in files]
    body = json.dumps({"dataframe_records": records}).encode()
    with Server([*command, "--env-manager", "local"], port, env=environment, cwd=job.root):
        address = f"http://127.0.0.1:{port}/invocations"
        request = urllib.request.Request(address, body, {"Content-Type": "application/json"})
        answers = json.load(urllib.request.urlopen(request))["predictions"]
        records[1]["image"] = base64.b64encode(b"text").decode()
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            urllib.request.urlopen(request, json.dumps({"dataframe_records": records}).encode())
        message = json.load(refusal.value)["message"]
    assert "image 1: cannot be read (not an image" in message
    assert answers[0]["classes"] == sorted(COLOURS)
    assert [one["label"] for one in answers] == list(rows.predicted)
    assert np.allclose([one["probability"] for one in answers], rows.probability, atol=1e-3)


def test_unknown_declines_other_pictures(job, capsys):
    files, _ = job.expected("colours")
    classifier = univ_ray.load_classifier(job.model, "colours")
    assert classifier.predict(files, unknown=True).count("unknown") < 0.15 * len(files)
    others = str(job.root / "greys")
    for level in range(20):
        write(job.root / f"greys/{level}.png", Image.new("L", (20, 20), 3 * level))
    assert (
        main(["predict", "--model", str(job.model), "--target", "colours", "--unknown", others])
        == 0
    )
    assert [row["label"] for row in read_csv(capsys.readouterr().out)].count("unknown") >= 18


def test_weights_are_stored_once(job):
    copies = list(job.out.rglob("network-*.safetensors"))
    assert {file.relative_to(job.out).parts[0] for file in copies} == {
        "stages",
        "models",
        "mlartifacts",
    }
    assert len({file.stat().st_ino for file in copies}) == 1


@pytest.mark.parametrize("protocol", ["knn", "kshot", "logistic", "war"])
def test_every_protocol_that_classifies_gives_its_predictions(job, protocol, tmp_path):
    settings = {
        "models": job.root / "net",
        "targets": job.root / "own/colours",
        "precision": "fp32",
    }
    settings |= {"out": tmp_path, "cache": job.out / "stages", "probe": {"protocol": protocol}}
    score = univ_ray.run("transfer", **settings)["net"]["colours"]
    rows = pq.read_table(tmp_path / "predictions.parquet").to_pandas()
    assert 100 * rows.correct.mean() == pytest.approx(
        score, abs=15 if protocol == "kshot" else 1e-3
    )
    assert rows.probability.mean() == pytest.approx(rows.correct.mean(), abs=0.2)
