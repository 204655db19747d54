"""A node is drained during a training, as KubeRay drains a spot node that is reclaimed."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import ray
from ray.cluster_utils import Cluster

from tests.helpers import until
from univ_ray.cli import main
from univ_ray.training.stage import Train

pytestmark = pytest.mark.slow
NODE = {"object_store_memory": 10**8}
WEIGHTS = "models/reference/network-0.safetensors"


@pytest.fixture
def cluster(monkeypatch):
    if ray.is_initialized():
        pytest.skip("another test's Ray is up in this process")
    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, **NODE)
    for _ in range(2):
        cluster.add_node(num_cpus=1, **NODE)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    yield cluster
    cluster.shutdown()


def test_a_drained_node_hands_its_training_on_and_the_weights_are_the_same(
    cluster, images, tmp_path, monkeypatch, capsys
):
    held, resumed = tmp_path / "held", tmp_path / "resumed"

    def hold_after_a_checkpoint(work, worker):
        """The first worker stays alive and unfinished, until Ray Train takes it down."""

        def checkpoint(state):
            type(worker).checkpoint(worker, state)
            if not held.exists():
                held.write_text(ray.get_runtime_context().get_node_id())
                time.sleep(180)

        if worker.last_checkpoint:
            resumed.write_text(ray.get_runtime_context().get_node_id())
        worker.checkpoint = checkpoint
        return work(worker)

    def drain():
        node = until(lambda: held.exists() and held.read_text())
        command = ["ray", "drain-node", "--address", cluster.address]
        command += ["--node-id", node, "--deadline-remaining-seconds", "1"]
        command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "reclaimed"]
        subprocess.run(command, check=True)

    def run(out):
        data = ["--source", str(images / "source"), "--target", str(images / "target")]
        small = ["image_size=16", "train.epochs=3", "train.width=16", "methods=[reference]"]
        assert main(["muldip", *data, *small, "resources.threads=1", f"out={out}"]) == 0
        return (out / WEIGHTS).read_bytes()

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        work = Train.work
        patch.setattr(Train, "work", lambda *a: partial(hold_after_a_checkpoint, work(*a)))
        patch.setattr(Train, "max_failures", 0)  # A preemption is no failure.
        draining = pool.submit(drain)
        weights = run(tmp_path / "drained")
    draining.result()
    assert resumed.read_text() != held.read_text()
    assert "resuming from the last checkpoint" in capsys.readouterr().err
    assert not list(tmp_path.glob("drained/stages/.checkpoints/*"))

    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setattr(Train, "is_brief", True)  # The undisturbed run needs no Ray.
    assert weights == run(tmp_path / "undisturbed")
