"""A job on several nodes and an object store, while its parts are taken away."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from mlflow import MlflowClient
from ray.cluster_utils import Cluster

import univ_ray
from tests.helpers import Server, free_port, processes_named, stop, until
from univ_ray.runtime.locks import lock_output
from univ_ray.storage import Location

pytestmark = pytest.mark.slow
WEIGHTS = [f"models/ensemble/network-{index}.safetensors" for index in range(2)]
NODE = {"object_store_memory": 10**8}


@pytest.fixture(scope="module")
def cluster(bucket):
    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, **NODE)
    for _ in range(2):
        cluster.add_node(num_cpus=1, **NODE)
    yield cluster
    cluster.shutdown()


@pytest.fixture(scope="module")
def start(cluster, bucket):
    jobs = []

    def start(out, *settings):
        data = ["--source", f"{bucket}/data/source", "--target", f"{bucket}/data/target"]
        small = ["image_size=16", "train.epochs=40", "train.width=16", "methods=[ensemble]"]
        job = subprocess.Popen(
            [sys.executable, "-m", "univ_ray", "muldip", *data, *small, f"out={out}", *settings],
            env=os.environ | {"RAY_ADDRESS": cluster.address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        jobs.append(job)
        return job

    yield start
    for job in jobs:
        stop(job)


def output(job, status=0):
    text = job.communicate(timeout=480)[0]
    assert job.returncode == status, text
    assert "Traceback" not in text
    return text


@pytest.fixture(scope="module")
def undisturbed(start, bucket):
    output(start(bucket / "undisturbed"))
    return bucket / "undisturbed"


@pytest.fixture
def out(bucket, undisturbed, request):
    (undisturbed / "stages/ingest").copy_to(bucket / request.node.name / "stages/ingest")
    return bucket / request.node.name


def start_training(start, out, *settings):
    """Returns once both networks have a checkpoint, with most of their epochs still to come."""
    job = start(out, "resources.checkpoint_minutes=0", *settings)

    def checkpointed():
        assert job.poll() is None, job.stdout.read()
        # Its files come first: Ray Train resumes from a checkpoint only once it has listed it.
        runs = (out / "stages/.checkpoints").children()
        listed = [(run / "checkpoint_manager_snapshot.json").read_json() or {} for run in runs]
        return sum(bool(snapshot.get("latest_checkpoint_result")) for snapshot in listed) == 2

    until(checkpointed)
    return job


def trainings(out):
    markers = [i.path for i in (out / "stages/train").walk() if i.base_name == "done.json"]
    return [Location.of(f"s3://{path}").read_json()["result"] for path in markers]


def assert_same_result(out, undisturbed, disturbed_at):
    for file in ("scores.csv", *WEIGHTS):
        assert (out / file).read_bytes() == (undisturbed / file).read_bytes()
    for result in trainings(out):
        assert result["epochs"][0][1] < disturbed_at
        assert result["curve"][-1]["val_top1"] > 50  # Untrained weights would be equal too.


def database(out, tmp_path):
    (out / "mlflow.db").copy_to(Location.of(tmp_path / "mlflow.db"))
    return MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")


def test_results_models_and_runs_are_in_the_bucket(undisturbed, tmp_path):
    assert b"ensemble" in (undisturbed / "report.html").read_bytes()
    assert univ_ray.load(f"{undisturbed}/models/ensemble")[0].width == 32
    client = database(undisturbed, tmp_path)
    assert {run.info.status for run in client.search_runs(["1"])} == {"FINISHED"}
    (model,) = client.search_logged_models(["1"], "name = 'ensemble'")
    assert (Location.of(model.artifact_location) / "MLmodel").exists()
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in Location.of(f"s3://{i.path}").read_bytes() for i in undisturbed.walk())


def test_a_lost_worker_and_a_tracking_outage(start, out, undisturbed, tmp_path):
    port, store = free_port(), f"sqlite:///{tmp_path}/server.db"
    command = ["mlflow", "server", "--port", port, "--workers", 1, "--backend-store-uri", store]
    quick = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server, uri = Server(command, port, cwd=tmp_path, env=quick), f"http://127.0.0.1:{port}"
    with server:
        job = start_training(start, out, f"tracking.uri={uri}")
        processes_named("ray::RayTrainWorker")[0].kill()
        lost_at = time.time()
    until(lambda: (out / "report.html").exists() or job.poll() is not None)
    with server:
        text = output(job)
        runs = {run.info.run_name: run for run in MlflowClient(uri).search_runs(["1"])}
        curve = MlflowClient(uri).get_metric_history(runs["train original"].info.run_id, "loss")
    assert text.count("a worker was lost") == 1  # The other network went on.
    assert "The job goes on" in text
    assert_same_result(out, undisturbed, lost_at)
    steps = [point["step"] for point in trainings(undisturbed)[0]["curve"]]
    assert sorted(point.step for point in curve) == steps
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    assert "target/accuracy" in runs["ensemble"].data.metrics


def node_of(worker, cluster):
    raylets = {node.all_processes["raylet"][0].process.pid: node for node in cluster.worker_nodes}
    return raylets[worker.ppid()]


def test_a_lost_node(start, out, undisturbed, cluster):
    job = start_training(start, out)
    node = node_of(processes_named("ray::RayTrainWorker")[0], cluster)
    cluster.remove_node(node, allow_graceful=False)
    lost_at = time.time()
    cluster.add_node(num_cpus=1, **NODE)
    assert "a worker was lost" in output(job)
    assert_same_result(out, undisturbed, lost_at)


def test_a_dead_driver_resumes_into_the_same_run(start, out, undisturbed, tmp_path):
    job = start_training(start, out)
    job.kill()
    killed_at = time.time()
    (first,) = database(out, tmp_path).search_runs(["1"], "tags.mlflow.runName LIKE 'muldip%'")
    until(lambda: not processes_named("ray::RayTrainWorker"))
    output(start(out))
    assert_same_result(out, undisturbed, killed_at)
    (run,) = database(out, tmp_path).search_runs(["1"], "tags.mlflow.runName LIKE 'muldip%'")
    assert (run.info.run_id, run.info.status) == (first.info.run_id, "FINISHED")


def test_data_that_only_the_driver_has_by_name_is_copied_for_the_workers(cluster, bucket, tmp_path):
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*hidden, "true"]).returncode:
        pytest.skip("it needs the right to mount")
    job = ["transfer", "--model", "bow:words=4:size=24", "--target", "demo:symbols"]
    subprocess.run(
        [*hidden, sys.executable, "-m", "univ_ray", *job, "--out", f"{bucket}/named"],
        env=os.environ | {"RAY_ADDRESS": cluster.address, "XDG_CACHE_HOME": str(tmp_path)},
        check=True,
    )
    assert b"symbols" in (bucket / "named/scores.csv").read_bytes()
    assert not any(info.path.endswith(".png") for info in (bucket / "named/stages").walk())


def test_a_second_job_on_one_output_is_refused(start, bucket):
    with lock_output(bucket / "busy"):
        assert "another job is writing" in output(start(bucket / "busy"), status=2)
    assert not (bucket / "busy").walk()


def test_a_folder_that_only_the_driver_has_is_refused(cluster, images, tmp_path):
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("it needs the right to mount")
    data = ["--source", images / "source", "--target", images / "target", "--out", tmp_path]
    done = subprocess.run(
        [*private, sys.executable, "-m", "univ_ray", "muldip", *data],
        env=os.environ | {"RAY_ADDRESS": cluster.address},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert f"{tmp_path}/stages: not every node" in done.stderr
