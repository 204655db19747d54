import os
import tempfile
from pathlib import Path

import pytest

from tests.helpers import class_folders, write

os.environ["HF_HUB_OFFLINE"] = "1"
# The tests' files stay out of the user's cache, and the models there stay in reach.
_USER_CACHE = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
os.environ.setdefault("HF_HOME", f"{_USER_CACHE}/huggingface")
_CACHE = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _CACHE.name
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ |= {"RAY_kill_idle_workers_interval_ms": "0"}  # A new one imports torch for seconds.
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def ray_session():
    """One real Ray with two CPUs, shared by the tests that run in this process."""
    from univ_ray.runtime import idle
    from univ_ray.runtime.plan import ResourceSettings
    from univ_ray.runtime.session import session

    idle.SECONDS = 120  # Worker groups serve one test after another.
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


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory with a little data, where Ray must not start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in ("jobs.execution", "tuning.job"):
        monkeypatch.setattr(f"univ_ray.{module}.session", lambda *_: pytest.fail("Ray was started"))
    class_folders(tmp_path / "data", ["red", "green", "blue"], 6)
    write(tmp_path / "one.csv", "red,all\ngreen,all\nblue,all\n")
    return tmp_path


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_session" in item.fixturenames:
            item.add_marker("ray")
