"""Jobs that share a folder, on a disk and in a bucket."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.mock_bucket import mock_bucket
from univ_ray.errors import InputError
from univ_ray.runtime import locks
from univ_ray.storage import Location


@pytest.fixture(scope="module")
def bucket():
    with mock_bucket(delay=0) as served:
        yield served


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch):
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.3)


@pytest.fixture(params=["disk", "bucket"])
def folder(request, bucket, tmp_path):
    return Location.of(tmp_path) if request.param == "disk" else bucket.root / tmp_path.name


def test_jobs_that_share_a_store_take_turns(folder):
    events = []

    def job(_):
        with locks.wait_for_lock(folder, "stage", lambda: None):
            events.append("in")
            time.sleep(0.5)
            events.append("out")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    assert events == ["in", "out"] * 3


def test_a_folder_in_use_is_refused_until_its_job_ends(folder):
    with (
        locks.lock_output(folder),
        pytest.raises(InputError, match="another job is writing"),
        locks.lock_output(folder),
    ):
        pass
    with locks.lock_output(folder):
        assert folder.is_dir()


def test_a_dead_jobs_lease_lapses_and_is_never_opened(bucket, monkeypatch):
    """A lease may vanish at any moment, which fails a read halfway but not a listing."""
    monkeypatch.setattr(locks, "_LAPSE_SECONDS", 0.5)
    (left := bucket.root / "out/.leases/dead").write_json("dead")
    with bucket.counting(".leases/dead") as made, locks.lock_output(bucket.root / "out"):
        assert not left.exists()
    assert made["DELETE"] == 1
    assert not made["GET"]
