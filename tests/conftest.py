import os
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ |= {"RAY_kill_idle_workers_interval_ms": "0"}  # A new one imports torch for seconds.
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def ray_session():
    """One real Ray with two CPUs, shared by the tests that run in this process."""
    from univ_ray.runtime.session import session
    from univ_ray.settings import ResourceSettings

    with session(ResourceSettings(cpus=2, gpu=False)):
        yield


def _folder_named_by(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def real_data():
    return _folder_named_by("UNIV_RAY_DATA")


@pytest.fixture(scope="session")
def thesis_tables():
    return _folder_named_by("UNIV_RAY_TABLES")
