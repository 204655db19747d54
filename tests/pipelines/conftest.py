import pytest

from tests.helpers import class_folders, write


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory with a little data, where Ray must not start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in ("execution", "tune"):
        monkeypatch.setattr(
            f"univ_ray.pipelines.{module}.session", lambda *_: pytest.fail("Ray was started")
        )
    class_folders(tmp_path / "data", ["red", "green", "blue"], 6)
    write(tmp_path / "one.csv", "red,all\ngreen,all\nblue,all\n")
    return tmp_path
