"""A view stores nothing, so its readers depend on the stages behind it."""

import time

from univ_ray.runtime.plan import Plan
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.storage import Location


class Stored(Stage[None]):
    kind = "stored"

    def run(self, plan) -> None:
        time.sleep(0.1)
        (self.folder / "rows").write_bytes(b"rows")


class View(Stage[None]):
    kind = "view"
    is_view = True

    def run(self, plan) -> None:
        pass


class Reader(Stage[str]):
    kind = "reader"

    def run(self, plan) -> str:
        (view,) = self.needs
        return (view.needs[0].folder / "rows").read_bytes().decode()


def test_a_reader_waits_while_the_stage_behind_a_finished_view_runs_again(tmp_path):
    store, plan = Location.of(tmp_path), Plan(slots=2, workers=1, threads=1, gpu=False)
    stored = Stored(store, "", {})
    view = View(store, "", {}, [stored])
    list(run_stages(in_dependency_order([view]), plan))
    stored.discard()
    reader = Reader(store, "", {}, [view])
    list(run_stages(in_dependency_order([reader]), plan))
    assert reader.result == "rows"
