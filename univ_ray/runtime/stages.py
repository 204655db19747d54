"""A stage is a function of its inputs: a folder named by their hash, and a marker written last."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

from pydantic import TypeAdapter

from univ_ray.keys import key_values
from univ_ray.runtime.checksums import MARKER, checksums, damaged_files
from univ_ray.runtime.locks import try_lock, wait_for_lock
from univ_ray.runtime.memory import release_unused
from univ_ray.runtime.plan import Plan
from univ_ray.storage import Location, digest

R = TypeVar("R", covariant=True)
BUSY_NOTE = "another job is running it"


class Stage(Generic[R]):
    """A step of a job. `run` returns its result, which the marker keeps as JSON."""

    kind: str
    # Part of the key. Raise it when the folder's files or the computation change.
    format: ClassVar[int] = 1
    # Whether `run` continues from what an interrupted attempt left in the folder.
    resumes: ClassVar[bool] = False
    # Whether it holds a whole data set, and so is checked only when another stage will read it.
    bulky: ClassVar[bool] = False
    # Whether it stores nothing, and computes its output from its needs' files when it is read.
    is_view = False
    uses_gpu = False
    on_driver = False  # Whether it needs no Ray, and so runs before Ray starts.

    def __init__(
        self,
        store: Location,
        label: str,
        inputs: Mapping[str, Any],
        needs: Sequence[Stage] = (),
        cost: float = 0,
    ) -> None:
        """Derive the key from `inputs` and `needs`, which must hold all that the result depends on.

        `cost` weighs the stage in the estimate of the time left, in forward passes of a small
        network over one 32-pixel image.
        """
        self.store = store
        self.label = label
        self.needs = tuple(needs)
        self.cost = cost
        self._identity: dict[str, Any] = {
            "kind": self.kind,
            "format": self.format,
            "inputs": key_values(inputs),
            "needs": [stage.key for stage in needs],
        }
        self.key: str = digest(self._identity)
        self.folder = store / self.kind / self.key
        self.fraction = 0.0
        self.notes: list[str] = []  # for the user, while it runs
        # What the writers of its files reported to `run`. `commit` reads only the other files.
        self.checksums: dict[str, int] = {}
        self._marker: dict[str, Any] | None = None

    @property
    def done(self) -> bool:
        if self._marker is None:
            self._marker = (self.folder / MARKER).read_json()
        return self._marker is not None

    @functools.cached_property
    def result(self) -> R:
        if not self.done or self._marker is None:
            raise RuntimeError(f"{self.kind} {self.label} has not run")
        return self._parse_result(self._marker["result"])

    @property
    def seconds(self) -> float:
        """How long it ran; zero until it has."""
        return self._marker["seconds"] if self.done and self._marker else 0.0

    @property
    def digest(self) -> str:
        """A hash of its files, which differs if it has run again with another outcome."""
        return digest(self.done and self._marker and self._marker.get("files"))

    @property
    def reads(self) -> Sequence[Location]:
        """What its workers must reach outside the store."""
        return ()

    @property
    def max_workers(self) -> int:
        """The most workers that it gains from."""
        return 1

    @property
    def memory_remedy(self) -> str:
        """What to do when it runs out of GPU memory."""
        return "Use a GPU with more memory, or set resources.gpu=false."

    def estimate_seconds(self, units: int, rate: float) -> float:
        """Estimate its time on `units` cores or GPUs, each doing `rate` multiply-adds a second."""
        if self.is_view:
            return 0
        return 2.0 if self.on_driver else 0.5

    def run(self, plan: Plan) -> R:
        """Fill the folder, and return the result. Annotate its type, by which JSON is parsed."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Bring `fraction` up to date, for a stage whose work happens elsewhere."""

    def tidy(self) -> None:
        """Remove what only an unfinished stage needs."""

    def lock(self) -> AbstractContextManager[None]:
        """Hold the stage against other jobs that share the store, or raise `Busy`."""
        return try_lock(self.store, self.key)

    def execute(self, plan: Plan) -> None:
        """Run it, unless another job that shares the store does. Then wait for that job."""
        with wait_for_lock(self.store, self.key, lambda: self.notes.append(BUSY_NOTE)):
            self.execute_locked(plan)

    def execute_locked(self, plan: Plan) -> None:
        """Run it and commit its result, unless it is done. The caller holds its lock."""
        if self.done:
            return
        if not self.resumes:
            self.folder.remove_dir()
        self.folder.mkdir()
        self.checksums = {}
        started = time.monotonic()
        result = self.run(plan)
        self.commit(result, time.monotonic() - started)

    def commit(self, result: object, seconds: float) -> None:
        """Write the marker, which makes the stage done."""
        fields = _result_type(type(self).run).dump_python(result)
        files = checksums(self.folder, self.checksums)
        outcome = {"seconds": seconds, "result": fields, "files": files}
        (self.folder / MARKER).write_json(self._identity | outcome)
        self.tidy()
        if self.bulky:
            release_unused()

    def folder_with(self, needs: Sequence[str]) -> Location:
        """Return the folder that it would have if its needs had these keys."""
        return self.folder.parent / digest(self._identity | {"needs": list(needs)})

    def discard(self) -> None:
        (self.folder / MARKER).remove()
        self.folder.remove_dir()
        self.reread()

    def reread(self) -> None:
        """Drop the cached marker and result, so that they are read again."""
        self._marker = None
        vars(self).pop("result", None)

    def _parse_result(self, result: Any) -> R:
        """Convert a result from JSON to the type that `run` returns."""
        return _result_type(type(self).run).validate_python(result)


@functools.cache
def _result_type(run: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(run)["return"])


def in_dependency_order(stages: Iterable[Stage]) -> list[Stage]:
    """List the stages and all that they rest on, each once, and each after what it needs."""
    ordered: dict[str, Stage] = {}

    def visit(stage: Stage) -> None:
        if stage.key not in ordered:
            for need in stage.needs:
                visit(need)
            ordered[stage.key] = stage

    for stage in stages:
        visit(stage)
    return list(ordered.values())


def read_markers(kind: Location) -> dict[Location, dict[str, Any]]:
    """Read the markers of all the finished stages in a store's folder for one kind."""
    folders = (kind / info.base_name for info in kind.entries() if not info.is_file)
    return {folder: marker for folder in folders if (marker := (folder / MARKER).read_json())}


def find_damaged_files(folder: Location) -> list[str]:
    """List a finished stage's damaged files."""
    marker = (folder / MARKER).read_json()
    return damaged_files(folder, marker["files"]) if marker else [MARKER]
