"""Real servers on loopback. Each is ended by its process id, so other Rays are left alone."""

import os
import sys
from pathlib import Path

import pytest
from pyarrow import fs

from tests.helpers import COLOURS, Server, class_folders, free_port
from univ_ray.storage import Location


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds Ray to 127.0.0.1
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        yield patch


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    class_folders(root / "source", COLOURS, 40, noise=60)
    class_folders(root / "target", ["red", "pink", "yellow"], 20, noise=120)
    return root


@pytest.fixture(scope="module")
def bucket(environment, images):
    """An S3 server with the images under `data`. Clusters that start after it inherit its keys."""
    port = free_port()
    environment.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    environment.setenv("AWS_ACCESS_KEY_ID", "test")
    environment.setenv("AWS_SECRET_ACCESS_KEY", os.urandom(16).hex())
    environment.setenv("AWS_DEFAULT_REGION", "us-east-1")
    environment.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Server(["moto_server", "-H", "127.0.0.1", "-p", port], port):
        own = fs.S3FileSystem(
            endpoint_override=f"http://127.0.0.1:{port}", allow_bucket_creation=True
        )
        own.create_dir("bucket")
        Location.of(images).copy_to(Location.of("s3://bucket/data"))
        yield Location.of("s3://bucket")
