"""A search in this process. `tests/tuning` has those on Ray."""

import pytest

from univ_ray.errors import OutOfTime, StageError
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.runtime.search import Range, Trial, search


def trials_of(objective, earlier, count):
    ended, space = [], {"x": Range((0.0, 1.0), "linear")}
    options = {"trials": len(earlier) + count, "stop_early": False, "seed": 0}
    search(objective, space, 1, earlier, ON_THE_DRIVER, ended.append, **options)
    return ended


def test_it_learns_from_earlier_trials_and_goes_on_after_a_failure():
    calls = []

    def objective(values, run):
        calls.append(values)
        if len(calls) == 1:
            raise StageError("it diverged")
        yield -abs(values["x"] - 0.8)

    earlier = [Trial({"x": n / 20}, [-abs(n / 20 - 0.8)]) for n in range(21)]
    failed, *others = trials_of(objective, earlier, 4)
    assert (failed.error, failed.gains) == ("it diverged", [])
    assert len(others) == 3
    assert all(trial.gains[0] > -0.2 for trial in others)


def test_a_passed_deadline_ends_it():
    def objective(values, run):
        raise OutOfTime("the time is up")

    with pytest.raises(OutOfTime):
        trials_of(objective, [], 2)
