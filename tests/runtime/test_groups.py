import os
from dataclasses import asdict, dataclass

import numpy as np
import safetensors.numpy

from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History, last_checkpoint
from univ_ray.storage import Location

ONE = Plan(1, 1, 1, False)
STATE = safetensors.numpy.save({"step": np.arange(9)})


@dataclass(frozen=True, kw_only=True)
class Seen(History):
    process: int
    resumed: bool


def stage_named(name, store):
    def work(worker):
        return Seen(process=os.getpid(), resumed=worker.resume() is not None)

    class Trivial(TrainingStage):
        kind = "trivial"

        def run(self, plan) -> Seen:
            return self.fit(plan, work)

    return Trivial(Location.of(store), name, {"name": name})


def leave_checkpoint(stage, name, points, state=STATE):
    folder = stage.folder / "checkpoints" / name
    folder.mkdir()
    (folder / "state.safetensors").write_bytes(state)
    (folder / "progress.json").write_json(asdict(History(curve=[{"epoch": 1}] * points)))
    return folder


def test_the_furthest_whole_checkpoint_counts_under_any_name(tmp_path):
    stage = stage_named("a", tmp_path)
    assert last_checkpoint(stage.folder) is None
    leave_checkpoint(stage, "f0", points=1)
    released = leave_checkpoint(stage, "checkpoint_2026-01-01_10-00-00.000000", points=2)
    (released.parent / "checkpoint_manager_snapshot.json").write_json({})
    leave_checkpoint(stage, "cut", points=3, state=STATE[:-1])
    (leave_checkpoint(stage, "early", points=4) / "progress.json").write_bytes(b'{"cur')
    assert last_checkpoint(stage.folder) == released


def test_trainings_and_other_work_share_a_worker_but_no_checkpoint(ray_session, tmp_path):
    first, second = (stage_named(name, tmp_path) for name in "ab")
    leave_checkpoint(first, "earlier", points=1)
    first.execute(ONE)
    between = run_remotely(ONE, os.getpid)
    second.execute(ONE)
    assert first.result.process == between == second.result.process != os.getpid()
    assert (first.result.resumed, second.result.resumed) == (True, False)
