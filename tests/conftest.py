import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.browser import launch_browser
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


# These run whole commands or jobs, load pretrained models, or start servers.
_INTEGRATION = (
    *("api/", "audit_labels/", "cli/", "fit/", "names/", "report/", "sgd/", "stored/", "tracking/"),
    *("transfer/", "tuning/", "data/test_buckets", "evaluation/test_head_stages"),
    *("export/test_library", "export/test_predict", "export/test_serving"),
    *("models/test_checkpoints", "models/test_pretrained", "models/test_representation"),
    *("models/test_text_tower", "muldip/test_recipes", "outputs/test_commands", "outputs/test_ind"),
    *("runtime/test_locks", "semantic/test_job", "zeroshot/test_job", "test_device", "test_pinned"),
)


@pytest.fixture(scope="session")
def ray_session():
    """One real Ray with two CPUs, shared by the tests that run in this process."""
    from univ_ray.runtime.plan import ResourceSettings
    from univ_ray.runtime.session import session

    with session(ResourceSettings(cpus=2, gpu=False)):
        yield


@pytest.fixture
def browser():
    """Chromium, for one test: while it is open, its driver's event loop occupies this thread."""
    with launch_browser() as chromium:
        yield chromium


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


@pytest.fixture
def run(capsys):
    """Runs a command, checks its exit status, and gives what it printed."""
    from univ_ray.cli import main

    def run_command(*words, status=0):
        capsys.readouterr()
        returned = main(list(map(str, words)))
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run_command


@pytest.fixture
def no_ray(monkeypatch):
    """Jobs behave as if no Ray were up, though other tests' may be, and must not start one."""
    if ray := sys.modules.get("ray"):
        monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(
        "univ_ray.jobs.execution.session", lambda *_: pytest.fail("Ray was started")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_session" in item.fixturenames:
            item.add_marker("ray")
        if item.nodeid.removeprefix("tests/").startswith(_INTEGRATION):
            item.add_marker("integration")
