import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import until
from univ_ray.data.ingest import Written
from univ_ray.data.shards import Piece
from univ_ray.errors import InputError, StageError
from univ_ray.runtime.cluster import usable
from univ_ray.runtime.plan import TASK_CPUS, Demand, Plan, ResourceSettings, make_plan
from univ_ray.runtime.repair import discard_damaged
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.storage import Location

GPU_NODE = {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "wanted", "asked", "expected"),
    [
        ([{"CPU": 2}], 6, {}, Plan(2, 1, 1, False)),
        ([{"CPU": 16}], 4, {}, Plan(4, 1, 4, False)),
        ([{"CPU": 2}], 6, {"workers": 2}, Plan(1, 2, 1, False)),
        ([{"CPU": 8}], 6, {"concurrent": 1}, Plan(1, 1, 8, False)),
        ([{}, {"CPU": 6}, {"CPU": 6}], 3, {}, Plan(3, 1, 3, False)),
        ([{"CPU": 4}, GPU_NODE, GPU_NODE], 4, {}, Plan(4, 2, 4, True)),
        ([GPU_NODE], 6, {}, Plan(4, 1, 4, True)),
        ([GPU_NODE], 2, {"gpu": False}, Plan(2, 1, 16, False)),
    ],
)
def test_plans(nodes, wanted, asked, expected):
    assert make_plan(nodes, Demand(wanted, 8), ResourceSettings(**asked)) == expected


@pytest.mark.parametrize(
    ("demand", "expected"),
    [
        (Demand(3, workers=8), Plan(3, 2, 4, True, spare=2)),
        (Demand(5, workers=8), Plan(5, 1, 4, True, spare=3)),
        (Demand(1, workers=1), Plan(8, 1, 4, True)),
        (Demand(1, workers=4), Plan(2, 4, 4, True)),
        (Demand(4, gpu=False), Plan(4, 1, 16, False)),
    ],
)
def test_eight_gpus_are_all_used_and_no_network_gets_more_than_it_can_use(demand, expected):
    assert make_plan([GPU_NODE] * 2, demand, ResourceSettings()) == expected


@pytest.mark.parametrize(
    "kind", ["M2", "M3-Max", "Apple-Silicon", "Intel-GPU-Max-1550", "M60", "T4"]
)
def test_only_gpus_that_cuda_reaches_are_planned_for(kind):
    node = usable({"CPU": 8, "GPU": 1, f"accelerator_type:{kind}": 1})
    assert make_plan([node], Demand(), ResourceSettings()).gpu == (kind in ("M60", "T4"))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 64), min_size=1, max_size=5), st.integers(0, 40))
def test_a_plan_always_leaves_ray_data_room(cpus, wanted):
    plan = make_plan([{"CPU": count} for count in cpus], Demand(wanted), ResourceSettings())
    assert plan.slots * plan.workers * plan.threads <= sum(cpus)
    assert sum(cpus) - plan.slots * plan.workers * plan.reserved_cpus >= TASK_CPUS * plan.slots


@pytest.mark.parametrize("asked", [{"gpu": True}, {"workers": 3}])
def test_what_can_never_fit_is_refused(asked):
    with pytest.raises(InputError, match="Ray has"):
        make_plan([{"CPU": 2}], Demand(), ResourceSettings(**asked))


class Step(Stage):
    kind = "step"

    def __init__(self, store, name, needs=(), work=lambda stage: None):
        super().__init__(Location.of(store), name, {"name": name}, needs)
        self.work = work

    def run(self, plan) -> dict:
        self.work(self)
        return {"trail": "".join(need.result["trail"] for need in self.needs) + self.label}


def run(*stages, slots=2):
    return max(map(len, run_stages(in_dependency_order(stages), Plan(slots, 1, 1, False))))


def test_a_shared_need_runs_once_and_a_finished_stage_never_again(tmp_path):
    calls = []

    def graph():
        return [Step(tmp_path, n, [Step(tmp_path, "a", work=calls.append)]) for n in "bc"]

    run(*graph())
    run(*graph())
    assert len(calls) == 1
    assert [stage.result["trail"] for stage in graph()] == ["ab", "ac"]


def test_a_damaged_stage_that_another_job_is_running_again_is_left_to_it(tmp_path):
    def work(stage):
        (stage.folder / "file").write_bytes(b"whole")
        begun.set()
        time.sleep(0.3)

    begun = threading.Event()
    mine, theirs = (Step(tmp_path, "a", work=work) for _ in range(2))
    run(mine)
    assert mine.done
    (mine.folder / "file").write_bytes(b"cut")
    assert len(list(discard_damaged([theirs], set()))) == 1
    begun.clear()
    with ThreadPoolExecutor(1) as other:
        other.submit(run, theirs)
        begun.wait()
        assert not list(discard_damaged([mine], set()))
    assert (mine.folder / "file").read_bytes() == b"whole"


def test_a_changed_need_changes_the_key(tmp_path):
    first, second = (Step(tmp_path, "z", [Step(tmp_path, name)]) for name in "ab")
    assert first.key != second.key


def test_a_new_format_changes_the_key(tmp_path, monkeypatch):
    old = Step(tmp_path, "a")
    monkeypatch.setattr(Step, "format", 2)
    assert Step(tmp_path, "a").key != old.key


def test_stages_fill_the_slots_and_the_rest_queue(tmp_path):
    pair = threading.Barrier(2)
    assert run(*(Step(tmp_path, name, work=lambda _: pair.wait(30)) for name in "abcdef")) == 2


def test_spare_gpus_go_to_stages_that_can_use_them(tmp_path):
    together, slots = threading.Barrier(4), {}

    class Wide(Step):
        uses_gpu = True
        max_workers = 8

        def run(self, plan) -> dict:
            slots[self.label] = plan.workers, plan.gpu
            together.wait(30)
            return {}

    stages = [Wide(tmp_path, name) for name in "abcd"]
    stages[0].max_workers, stages[0].uses_gpu = 1, False
    list(run_stages(stages, Plan(4, 2, 1, True, spare=2)))
    assert slots == {"a": (1, False), "b": (3, True), "c": (3, True), "d": (2, True)}


def test_a_failed_or_half_committed_stage_is_not_done_and_starts_clean(tmp_path):
    def fail(stage):
        (stage.folder / "part").write_bytes(b"half")
        raise OSError("no space left")

    with pytest.raises(StageError, match="step a failed: no space left"):
        run(Step(tmp_path, "a", work=fail))
    stage = Step(tmp_path, "a")
    assert not stage.done
    (stage.folder / "done.json").write_bytes(b'{"kind": "st')
    assert not stage.done
    run(stage)
    assert [info.base_name for info in stage.folder.walk()] == ["done.json"]


def test_a_stage_that_another_job_is_running_takes_no_slot_and_runs_once(tmp_path):
    calls = []
    theirs = Step(tmp_path, "shared")
    mine = Step(tmp_path, "shared", work=calls.append)
    other = Step(tmp_path, "other")
    with ThreadPoolExecutor(1) as pool:
        with theirs.lock():
            job = pool.submit(run, mine, other, slots=1)
            until(lambda: other.done)
            theirs.execute_locked(Plan(1, 1, 1, False))
        job.result()
    assert mine.done
    assert not calls
    assert mine.notes == ["another job is running it"]


def test_a_result_is_read_back_as_the_type_that_run_returns(tmp_path):
    class Listing(Step):
        def run(self, plan) -> Written:
            return Written([Piece("a", "train", 0, 3)])

    run(Listing(tmp_path, "a"))
    (piece,) = Listing(tmp_path, "a").result.shards
    assert (piece.file, piece.stop) == ("a", 3)
