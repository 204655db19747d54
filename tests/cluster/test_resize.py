"""A fine-tuning on pretend GPUs loses a node, and goes on with the one that is left."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import ray
from ray.cluster_utils import Cluster

from tests.helpers import (
    COLOURS,
    WEAVES,
    class_folders,
    download,
    pretend_gpus,
    stages,
    until,
    weave_folders,
)
from univ_ray.cli import main
from univ_ray.training.stage import Train

pytestmark = pytest.mark.slow
NODE = {"object_store_memory": 10**8}


@pytest.fixture
def cluster(monkeypatch):
    if ray.is_initialized():
        pytest.skip("another test's Ray is up in this process")
    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, **NODE)
    with mock.patch.dict(os.environ, pretend_gpus()):
        for _ in range(2):
            cluster.add_node(num_cpus=1, num_gpus=1, **NODE)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    yield cluster
    cluster.shutdown()


def test_it_goes_on_with_fewer_workers_and_the_same_batch(cluster, tmp_path, monkeypatch):
    held = tmp_path / "held"

    def hold_after_a_checkpoint(work, worker):
        def checkpoint(state):
            type(worker).checkpoint(worker, state)
            if worker.size == 2:
                ray.train.get_all_reported_checkpoints()  # It waits until Ray Train has it.
                if worker.rank:
                    held.write_text(ray.get_runtime_context().get_node_id())
                time.sleep(180)

        (tmp_path / f"workers-{worker.size}-{bool(worker.last_checkpoint)}").touch()
        worker.checkpoint = checkpoint
        return work(worker)

    def remove_a_node():
        lost = until(lambda: held.exists() and held.read_text(), seconds=240)
        cluster.remove_node(next(node for node in cluster.worker_nodes if node.node_id == lost))

    work = Train.work
    monkeypatch.setattr(Train, "work", lambda *a: partial(hold_after_a_checkpoint, work(*a)))
    job = ["fit", weave_folders(tmp_path / "weaves", WEAVES, 10), "--out", tmp_path / "out"]
    job += ["--source", class_folders(tmp_path / "colours", COLOURS, 40)]
    job += ["--model", download(tmp_path / "model"), "--minutes", 600, "trials=0"]
    job += ["finetune={epochs: 6, batch_size: 65}", "resources.checkpoint_minutes=0"]
    with ThreadPoolExecutor(1) as pool:
        removing = pool.submit(remove_a_node)
        assert main(list(map(str, job))) == 0
    removing.result()
    assert {file.name for file in tmp_path.glob("workers-*")} == {
        "workers-2-False",
        "workers-1-True",
    }
    (training,) = stages(tmp_path / "out", "train").values()
    images, curve = training["inputs"]["sources"][0][1], training["result"]["curve"]
    assert [point["step"] for point in curve] == list(range(1, 1 + 6 * -(-images // 65)))
