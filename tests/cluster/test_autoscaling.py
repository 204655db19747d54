"""`ray job submit` to a head with no workers, under the real autoscaler."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from ray.job_submission import JobSubmissionClient

from tests.helpers import Server, free_port, pretend_gpus, processes_named, read_csv, until, write
from univ_ray.runtime.cluster import OWN_RAY_LABEL

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"


def node_type(most, **resources):
    resources["object_store_memory"] = 10**8
    return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}


@contextlib.contextmanager
def head(port, *flags, **options):
    dashboard = free_port()
    command = (
        f"ray start --head --block --port={port} --dashboard-port={dashboard} "
        "--dashboard-agent-listen-port=0 --object-store-memory=100000000"
    )
    with Server([*command.split(), *flags], dashboard, **options):
        yield f"http://127.0.0.1:{dashboard}"


@contextlib.contextmanager
def autoscaled(folder, version):
    port = free_port()
    config = {
        "cluster_name": "test",
        "max_workers": 4,
        "idle_timeout_minutes": 0.25,
        "provider": {
            "type": "external",  # Ray's wheel lacks the defaults of the type `fake_multinode`.
            "module": PROVIDER,
            "gcs_address": f"127.0.0.1:{port}",
            **dict.fromkeys(("use_node_id_as_ip", "launch_multiple"), True),
            **dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True),
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        **{f"{role}setup_commands": [] for role in ("", "head_", "worker_")},
        **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": node_type(0, CPU=0),
            "cpu": node_type(1, CPU=2),
            "gpu": node_type(2, CPU=1, GPU=1),
        },
    }
    environment = os.environ | {
        **pretend_gpus(),
        **dict.fromkeys(("RAY_FAKE_CLUSTER", "AUTOSCALER_UPDATE_INTERVAL_S"), "1"),
        **dict.fromkeys(
            ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID
        ),
        "RAY_enable_autoscaler_v2": str(version - 1),
    }
    scaling = f"--autoscaling-config={write(folder / 'config.yaml', yaml.safe_dump(config))}"
    with head(port, "--num-cpus=0", scaling, cwd=ROOT, env=environment) as address:
        yield address


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with autoscaled(tmp_path_factory.mktemp("head"), version=2) as address:
        yield address


def submit(address, *words, folder=None):
    upload = ["--working-dir", "."] if folder else []
    command = ["ray", "job", "submit", "--address", address, *upload, "--", *map(str, words)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=480)
    return done.returncode, done.stdout + done.stderr


def muldip(images, out):
    data = ["--source", images / "source", "--target", images / "target", "--out", out]
    return ["python", "jobs/muldip.py", *data, "image_size=16", "methods=[reference]"]


def workers():
    """Count the raylets beside the head's, and beside that of other tests' own Ray."""
    commands = (" ".join(process.cmdline()) for process in processes_named("/"))
    return sum("/raylet/raylet " in one and OWN_RAY_LABEL not in one for one in commands) - 1


def planned(address, slots):
    code = (
        "from univ_ray.runtime.session import *\n"
        f"with session(ResourceSettings(), Demand({slots}, 8)) as plan: print('plan:', plan)"
    )
    return submit(address, "python", "-c", code)[1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_fixed_kuberay_node_lends_all_of_its_gpus(version):
    """KubeRay gives every pod an instance id, with an autoscaler or without."""
    pod = {"RAY_CLOUD_INSTANCE_ID": "head", "RAY_NODE_TYPE_NAME": "headgroup"}
    environment = os.environ | pod | {"RAY_enable_autoscaler_v2": str(version - 1)}
    environment["AUTOSCALER_UPDATE_INTERVAL_S"] = "1"
    with head(free_port(), "--num-cpus=8", "--num-gpus=8", env=environment) as address:
        assert "plan: 2 at a time, each on 4 workers with a GPU" in planned(address, 2)


def test_version_1_of_the_autoscaler_is_asked_for_gpus_too(tmp_path):
    with autoscaled(tmp_path, version=1) as address:
        assert "plan: 2 at a time, each on 1 worker with a GPU" in planned(address, 5)


def test_a_working_directory_uploads_only_code(images, tmp_path):
    """On one node: those of one machine would unpack it over each other."""
    clone, out = tmp_path / "clone", tmp_path / "out"
    for name in ("univ_ray", "jobs", "configs"):
        shutil.copytree(ROOT / name, clone / name)
    shutil.copy(ROOT / ".rayignore", clone)
    write(clone / "photos/large.jpg", b"?")
    with head(free_port(), "--num-cpus=2", cwd=tmp_path) as address:
        job = shlex.join(map(str, muldip(images, out)))
        status, text = submit(address, "sh", "-c", f"echo has: * && {job}", folder=clone)
    assert status == 0, text
    assert "has: configs jobs univ_ray\n" in text
    assert float(read_csv(out / "scores.csv")[0]["score"]) > 50


def test_a_dry_run_starts_no_node(address, images, tmp_path):
    status, text = submit(address, *muldip(images, tmp_path), "--dry-run")
    assert status == 0, text
    assert "asked of the autoscaler, 1 at a time, each on 1 worker with a GPU" in text
    assert workers() == 0


def test_a_request_that_can_never_be_met_is_refused(address, images, tmp_path):
    status, text = submit(address, *muldip(images, tmp_path), "resources={gpu: true, workers: 3}")
    assert status != 0
    assert "needs 3 GPU(s), and the autoscaler cannot provide them" in text


def test_with_no_workers_up_the_plan_chooses_gpus_and_as_many_as_can_come(address):
    assert "plan: 2 at a time, each on 1 worker with a GPU" in planned(address, 5)
    until(lambda: workers() == 0)


def test_a_job_goes_from_no_gpu_node_and_back(address, images, tmp_path):
    status, text = submit(address, *muldip(images, tmp_path))
    assert status == 0, text
    assert "on 1 worker with a GPU" in text
    assert float(re.search(r"trained original.*: (\S+)% top-1", text)[1]) > 50
    assert "\x1b[?25" not in text  # no live display
    assert float(read_csv(tmp_path / "scores.csv")[0]["score"]) > 50
    until(lambda: workers() == 0)


def test_stopping_a_job_stops_its_trainers(address, images, tmp_path):
    client = JobSubmissionClient(address)
    words = [*muldip(images, tmp_path), "resources.gpu=false", "train.epochs=10000"]
    job = client.submit_job(entrypoint=" ".join(map(str, words)))
    until(lambda: processes_named("ray::RayTrainWorker"))
    client.stop_job(job)
    until(lambda: not processes_named("ray::RayTrainWorker") + processes_named("ray::TrainCon"))
    until(lambda: client.get_job_status(job) == "STOPPED")
    runs = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["1"])
    assert {run.info.status for run in runs} == {"KILLED"}
