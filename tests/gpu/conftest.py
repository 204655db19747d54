"""A Ray with two GPUs: the machine's own if it has two, else pretend ones."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import WEAVES, Server, free_port, pretend_gpus, weave_folders
from univ_ray.runtime import idle
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.runtime.session import connect


@pytest.fixture(scope="package")
def two_gpus():
    port = free_port()
    command = (
        f"{Path(sys.executable).with_name('ray')} start --head --block --port={port} --num-cpus=2 "
        "--num-gpus=2 --include-dashboard=false --object-store-memory=200000000"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds Ray to 127.0.0.1
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())  # `ray start` does not make one.
        patch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
        patch.setattr(idle, "SECONDS", 600)  # from one test to the next
        environment = os.environ | ({} if torch.cuda.device_count() > 1 else pretend_gpus())
        patch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        with Server(command.split(), port, env=environment), connect(ResourceSettings()):
            import ray

            assert ray.cluster_resources().get("GPU") == 2, "another test's Ray is still up"
            yield
            idle.release()


@pytest.fixture(scope="package")
def weaves(tmp_path_factory):
    root = tmp_path_factory.mktemp("weaves")
    weave_folders(root / "source", WEAVES, 40)
    weave_folders(root / "target", list(WEAVES)[:3], 30)
    return root
