"""A job that logs to a real tracking server, which keeps the artifacts in a bucket."""

import os
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch

import univ_ray
from tests.helpers import Server, class_folders, free_port, small_model
from univ_ray.cli import main
from univ_ray.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def server(bucket, tmp_path):
    port = free_port()
    command = ["mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", "sqlite:///server.db"]
    command += ["--artifacts-destination", bucket / "mlflow"]
    quick = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Server(command, port, cwd=tmp_path, env=quick):
        yield f"http://127.0.0.1:{port}"


def test_weights_are_sent_once_and_every_model_loads(server, bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    class_folders(Path("warm"), ["red", "yellow"], 12)
    class_folders(Path("cold"), ["blue", "green"], 12)
    small_model(Path("net"))
    assert main(["transfer", "--model", "./net", "--target", "warm", "cold", "--out", "out"]) == 0
    address = f"{server}/#/experiments/1/runs?workflowType=machine_learning"
    assert f"MLflow  {address}\n" in capsys.readouterr().out
    assert not {"mlflow.db", "mlartifacts"} & {path.name for path in Path("out").iterdir()}

    stored = [info.base_name for info in (bucket / "mlflow").walk()]
    counts = {name: stored.count(name) for name in ("MLmodel", "network-0.safetensors")}
    assert counts == {"MLmodel": 3, "network-0.safetensors": 1}
    assert "report.html" in stored

    client = mlflow.MlflowClient()
    models = {model.name: model for model in client.search_logged_models(["1"])}
    files = [Path("warm/red/0.png"), Path("cold/blue/0.png")]
    images = pd.DataFrame({"image": [file.read_bytes() for file in files]})
    holder = mlflow.artifacts.download_artifacts(models["warm classifier"].model_uri)
    borrower = mlflow.artifacts.download_artifacts(models["net"].model_uri)
    mlflow.register_model(models["cold classifier"].model_uri, "cold")
    assert mlflow.pyfunc.load_model("models:/cold/1").predict(images).label[1] == "blue"
    network, preprocess = univ_ray.load("out/models/net")
    expected = network(torch.stack([preprocess(file) for file in files])).detach()
    assert np.allclose(mlflow.pyfunc.load_model(borrower).predict(images), expected, atol=1e-4)

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert mlflow.pyfunc.load_model(holder).predict(images).label[0] == "red"
    with pytest.raises(InputError, match="Set MLFLOW_TRACKING_URI"):
        mlflow.pyfunc.load_model(borrower)
