"""What a real job leaves in its output folder's MLflow store, and what a move does to that."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pandas as pd
import pytest
import requests
from mlflow import MlflowClient

from tests.helpers import class_folders, free_port, read_csv, small_model, until, write
from univ_ray.cli import main
from univ_ray.storage import Location
from univ_ray.tracking.runs import Tracker
from univ_ray.tracking.store import Store, TrackingSettings


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("record")
    data = class_folders(root / "colours", ["red", "green", "blue"], 12, noise=150)
    out = root / "my runs"
    words = ["transfer", "--model", small_model(root / "net"), "--target", data, "--out", out]
    assert main(list(map(str, words))) == 0
    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    runs = {run.info.run_name.split()[0]: run for run in client.search_runs(["1"])}
    (classifier,) = client.search_logged_models(["1"], "name = 'colours classifier'")
    client.create_registered_model("colours")
    client.create_model_version("colours", classifier.artifact_location)
    return SimpleNamespace(**locals(), parent=runs["transfer"])


@pytest.fixture
def moved(job, tmp_path):
    """A copy of the output folder, whose original is gone while the test runs."""
    hidden = job.out.rename(job.root / "hidden")
    yield shutil.copytree(hidden, tmp_path / "synced 100%")
    hidden.rename(job.out)


def test_every_run_has_its_data_set_and_no_unset_parameter(job):
    assert job.runs.keys() == {"transfer", "net"}
    for run in job.runs.values():
        (given,) = run.inputs.dataset_inputs
        dataset = given.dataset
        assert (dataset.name, json.loads(dataset.profile)["num_rows"]) == ("colours", 36)
        assert mlflow.data.get_source(given).uri == str(job.data)
        assert "None" not in run.data.params.values()
    assert job.parent.info.run_name == f"transfer colours #{dataset.digest[:6]} (my runs)"


def test_the_classifier_carries_its_score_on_its_data_set(job):
    (row,) = read_csv(job.out / "intervals.csv")
    name, score = f"colours/{row['metric']}", float(row["score"])
    metrics = {metric.key: metric for metric in job.classifier.metrics}
    assert metrics[name].value == pytest.approx(score, abs=0.01)
    assert metrics[f"{name}_margin"].value == pytest.approx(score - float(row["low"]), abs=0.02)
    assert metrics[name].dataset_digest == job.parent.inputs.dataset_inputs[0].dataset.digest
    assert job.classifier.params["method"] == "net"
    assert job.parent.data.metrics[name] == metrics[name].value


def test_a_moved_folder_keeps_its_reports_and_its_registered_models(job, moved):
    client = Store(TrackingSettings(), Location.of(moved)).client
    # Not through this client, which caches each run's artifact folder by its id.
    report = client.get_run(job.parent.info.run_id).info.artifact_uri + "/report.html"
    assert mlflow.artifacts.load_text(report) == (moved / "report.html").read_text("utf-8")
    location = client.get_logged_model(job.classifier.model_id).artifact_location
    assert client.get_model_version_download_uri("colours", "1") == location
    image = pd.DataFrame({"image": [(job.data / "red/0.png").read_bytes()]})
    assert list(mlflow.pyfunc.load_model(location).predict(image).label) == ["red"]

    with Tracker(TrackingSettings(), Location.of(moved), "review", "key", {}) as tracker:
        tracker.log_summary("Done.", {"outliers": 2}, [Location.of(moved / "scores.csv")])
    assert client.get_run(tracker.run_id).data.metrics == {"outliers": 2}
    assert (moved / "mlartifacts" / tracker.run_id / "artifacts/scores.csv").exists()
    assert not job.out.exists()


def test_artifacts_that_another_folder_holds_are_left_there(tmp_path):
    first, second = Location.of(tmp_path / "first"), Location.of(tmp_path / "second")
    Store(TrackingSettings(), first)
    shared = TrackingSettings(uri=f"sqlite:///{first}/mlflow.db", experiment="other")
    with Tracker(shared, second, "review", "key", {}) as tracker:
        tracker.log_summary("Done.", {}, [Location.of(write(tmp_path / "a.txt", "text"))])
    run = Store(TrackingSettings(), first).client.get_run(tracker.run_id)
    assert mlflow.artifacts.load_text(f"{run.info.artifact_uri}/a.txt") == "text"


def test_browse_refuses_a_folder_without_runs_and_a_damaged_database(tmp_path, capsys):
    assert main(["browse", str(tmp_path)]) == 2
    assert "it has no mlflow.db" in capsys.readouterr().err
    write(tmp_path / "mlflow.db", "half of a download")
    assert main(["browse", str(tmp_path), "--port", str(free_port())]) == 2
    assert "Copy the whole folder again" in capsys.readouterr().err


@pytest.mark.slow
def test_browse_serves_a_moved_folder_until_it_is_stopped(job, moved, capsys):
    port = str(free_port())
    server = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "univ_ray", "browse", moved, "--port", port]

    def get_report():
        query = {"run_id": job.parent.info.run_id, "path": "report.html"}
        try:
            return requests.get(f"{server}/get-artifact", query, timeout=120).content
        except requests.ConnectionError:
            return None

    root = Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root) as process:
        try:
            address = f"{server}/#/experiments/1/runs?workflowType=machine_learning"
            assert process.stdout.readline() == f"Open {address}\n"
            assert until(get_report) == (moved / "report.html").read_bytes()
            assert main(["browse", str(moved), "--port", port]) == 2
            assert "Choose another --port" in capsys.readouterr().err
        finally:
            process.terminate()
    assert (process.returncode, get_report()) == (0, None)
