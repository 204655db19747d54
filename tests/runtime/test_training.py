"""Trainers, their checkpoints, and how they are shared and stopped."""

import os
import time
from dataclasses import asdict, dataclass, replace
from functools import partial

import psutil
import pytest

from tests.helpers import until
from univ_ray.errors import InputError, OutOfTime, StageError
from univ_ray.runtime import checkpoints, clock, scheduler
from univ_ray.runtime.plan import ON_THE_DRIVER, POOL_COST, Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History
from univ_ray.storage import Location

ONE_SLOT = Plan(1, 1, 1, False)


@dataclass(frozen=True, kw_only=True)
class Seen:
    process: int
    resumed_from: str


@dataclass(frozen=True, kw_only=True)
class Result(Seen, History):
    pass


def take_a_step(then, worker):
    resumed_from = (worker.resume() or b"").decode()
    worker.log(epoch=len(worker.history.curve) + 1)
    worker.checkpoint(lambda: f"epoch {len(worker.history.curve)}".encode())
    then(worker)
    return Seen(process=os.getpid(), resumed_from=resumed_from)


class Trivial(TrainingStage):
    kind = "trivial"
    epochs = 9

    def __init__(self, store, name, start=None, then=lambda worker: None, needs=(), cost=1):
        needs = [*filter(None, [start]), *needs]
        super().__init__(Location.of(store), name, {"name": name}, needs, cost)
        self.start, self.then = start, then

    @property
    def continues(self):
        return self.start

    def work(self, plan):
        return partial(take_a_step, self.then)

    def run(self, plan) -> Result:
        return self.fit(plan, self.work(plan))


class Plain(Stage):
    kind = "plain"

    def __init__(self, store, name, action, needs=()):
        super().__init__(Location.of(store), name, {"name": name}, needs)
        self.action = action

    def run(self, plan) -> None:
        self.action(plan)


def run(plan, *stages):
    for _ in run_stages(in_dependency_order(stages), plan):
        pass


def leave_checkpoint(stage, epochs):
    """As an interrupted job does."""
    folder = checkpoints.open_run(stage.store, "earlier")
    history = asdict(History(curve=[{"epoch": n + 1} for n in range(epochs)]))
    checkpoints.save_checkpoint(folder, stage.key, f"epoch {epochs}".encode(), history)
    checkpoints.close_run(folder)
    (checkpoint,) = folder.children()
    return checkpoint


def runs_in(store):
    return sorted(path.name for path in store.glob(".checkpoints/*"))


def test_the_furthest_whole_checkpoint_of_the_stage_counts(tmp_path):
    stage = Trivial(tmp_path, "a")
    assert checkpoints.last_checkpoint(stage.store, stage.key) is None
    leave_checkpoint(stage, 1)
    furthest = leave_checkpoint(stage, 2)
    (leave_checkpoint(stage, 3) / "state.safetensors").write_bytes(b"epo")
    (leave_checkpoint(stage, 4) / "state.safetensors").remove()
    (leave_checkpoint(stage, 5) / "checkpoint.json").write_bytes(b'{"for')
    leave_checkpoint(Trivial(tmp_path, "b"), 6)
    assert checkpoints.last_checkpoint(stage.store, stage.key) == furthest


def test_a_training_in_this_process_resumes_after_its_deadline(tmp_path, monkeypatch):
    def run_late(worker):
        monkeypatch.setattr(clock, "now", lambda: 11)
        worker.log(epoch=2)

    monkeypatch.setattr(clock, "now", lambda: 9)
    with pytest.raises(OutOfTime):
        run(replace(ON_THE_DRIVER, deadline=10), Trivial(tmp_path, "a", then=run_late))
    run(ON_THE_DRIVER, stage := Trivial(tmp_path, "a"))
    assert (stage.result.process, stage.result.resumed_from) == (os.getpid(), "epoch 1")
    assert stage.result.curve == [{"epoch": 1}, {"epoch": 2}]
    assert not runs_in(tmp_path)


@pytest.fixture
def trainers(monkeypatch):
    """The labels that each trainer was given. No trainer starts."""
    given = []

    def execute(stages, plan):
        given.append("".join(stage.label for stage in stages))
        for stage in stages:
            stage.execute(ON_THE_DRIVER)
            yield

    monkeypatch.setattr(scheduler, "_execute", execute)
    return given


@pytest.mark.parametrize(
    ("slots", "cost", "expected"),
    [(3, 1, ["aA", "bB", "c"]), (2, 1, ["aAc", "bB"]), (2, 2 * POOL_COST, ["aA", "bB", "c"])],
)
def test_a_trainer_takes_what_continues_it_and_its_share_of_short_trainings(
    tmp_path, trainers, slots, cost, expected
):
    a, b, c = (Trivial(tmp_path, name, cost=cost) for name in "abc")
    run(Plan(slots, 1, 1, False), Trivial(tmp_path, "A", a), Trivial(tmp_path, "B", b), c)
    assert sorted(trainers) == expected


def test_a_training_that_needs_more_than_its_start_gets_its_own_trainer(tmp_path, trainers):
    first = Trivial(tmp_path, "a")
    features = Plain(tmp_path, "f", lambda plan: None, [first])
    run(ONE_SLOT, Trivial(tmp_path, "b", first, needs=[features]))
    assert trainers == ["a", "f", "b"]


def test_a_chain_shares_a_trainer_and_a_lost_worker_resumes_only_its_own_stage(
    ray_session, tmp_path
):
    def die_once(worker):
        if len(worker.history.curve) == 1:
            until(lambda: list(tmp_path.glob("trivial/*/done.json")))  # That of the first.
            (snapshot,) = until(lambda: list(tmp_path.glob(".checkpoints/*/*_snapshot.json")))
            until(lambda: worker.key in snapshot.read_text())
            (tmp_path / "died").write_text(f"{os.getpid()} {snapshot.parent.name[:-9]}")
            os._exit(1)

    first = Trivial(tmp_path, "a")
    second = Trivial(tmp_path, "a, FSFT", first, then=die_once)
    leave_checkpoint(first, 3)
    run(ONE_SLOT, second)
    assert (tmp_path / "died").read_text() == f"{first.result.process} trivial-a+a-FSFT"
    assert second.result.process != first.result.process
    assert (first.result.resumed_from, second.result.resumed_from) == ("epoch 3", "epoch 1")
    assert [len(stage.result.curve) for stage in (first, second)] == [4, 2]
    assert second.notes == ["a worker was lost; resuming from the last checkpoint"]
    assert not runs_in(tmp_path)


def test_bad_input_found_by_a_worker_is_not_retried_and_keeps_its_message(ray_session, tmp_path):
    def refuse(worker):
        (tmp_path / f"attempt-{os.getpid()}").touch()
        raise InputError("a.csv: it is empty. Add rows.")

    with pytest.raises(InputError, match=r"^a\.csv: it is empty\. Add rows\.$"):
        run(ONE_SLOT, Trivial(tmp_path, "a", then=refuse))
    assert len(list(tmp_path.glob("attempt-*"))) == 1


def test_a_trainer_and_a_task_are_stopped_before_their_siblings_error_is_raised(
    ray_session, tmp_path
):
    def hang(*_):
        (tmp_path / f"{os.getpid()}.pid").touch()
        time.sleep(600)

    def fail(plan):
        until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        raise OSError("the disk is gone")

    training = Trivial(tmp_path, "a", then=hang)
    task = Plain(tmp_path, "b", lambda plan: run_remotely(plan, hang))
    with pytest.raises(StageError, match="plain c failed: the disk is gone"):
        run(Plan(3, 1, 1, False), training, task, Plain(tmp_path, "c", fail))
    processes = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert not {p.pid for p in psutil.process_iter() if p.status() != "zombie"} & set(processes)
    assert checkpoints.last_checkpoint(training.store, training.key)


def test_ctrl_c_stops_the_running_stages_before_it_reaches_the_caller(tmp_path):
    stopped = []

    def work(plan):
        try:
            until(plan.check_time)
        finally:
            stopped.append(True)

    stages = [Plain(tmp_path, name, work) for name in "ab"]
    updates = run_stages(stages, Plan(2, 1, 1, False))
    next(updates)
    until(lambda: all(stage.folder.exists() for stage in stages))
    with pytest.raises(KeyboardInterrupt):
        updates.throw(KeyboardInterrupt)
    assert stopped == [True, True]
    assert not any(stage.done for stage in stages)
