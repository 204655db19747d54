"""A stage is a function of its inputs: a folder named by their hash, and a marker written last."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

from pydantic import TypeAdapter

from univ_ray.keys import keyed
from univ_ray.runtime.checksums import MARKER, checksums, damaged_files
from univ_ray.runtime.locks import in_turn
from univ_ray.runtime.memory import release_unused
from univ_ray.runtime.plan import Plan
from univ_ray.storage import Location, digest

R = TypeVar("R", covariant=True)


class Stage(Generic[R]):
    """A step of a job. `run` returns its result, which the marker keeps as JSON."""

    kind: ClassVar[str]
    # Part of the key. Raise it when the folder's files or the computation change.
    format: ClassVar[int] = 1
    # Whether `run` continues from what an interrupted attempt left in the folder.
    resumes: ClassVar[bool] = False
    # Whether it holds a whole data set, and so is checked only when another stage will read it.
    bulky: ClassVar[bool] = False
    # Whether it stores nothing, and its readers read the stages that it needs.
    is_view: ClassVar[bool] = False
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
            "inputs": keyed(inputs),
            "needs": [stage.key for stage in needs],
        }
        self.key: str = digest(self._identity)
        self.folder = store / self.kind / self.key
        self.fraction = 0.0
        self.notes: list[str] = []  # for the user, while it runs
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
        return self._parsed(self._marker["result"])

    @property
    def seconds(self) -> float:
        """How long it ran; zero until it has."""
        return self._marker["seconds"] if self.done and self._marker else 0.0

    @property
    def digest(self) -> str:
        """A hash of its files, which tells one run of it from another."""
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

    def run(self, plan: Plan) -> R:
        """Fill the folder, and return a summary. The annotation tells how to read that again."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Bring `fraction` up to date, for a stage whose work happens elsewhere."""

    def tidy(self) -> None:
        """Remove what only an unfinished stage needs."""

    def execute(self, plan: Plan) -> None:
        """Run it, unless another job that shares the store has done so meanwhile."""
        with in_turn(self.store, self.key, lambda: self.notes.append("another job is running it")):
            if not self.done:
                self._execute(plan)

    def _execute(self, plan: Plan) -> None:
        if not self.resumes:
            self.folder.remove_dir()
        self.folder.mkdir()
        started = time.monotonic()
        result = _result_type(type(self).run).dump_python(self.run(plan))
        seconds = time.monotonic() - started
        found = {"seconds": seconds, "result": result, "files": checksums(self.folder)}
        (self.folder / MARKER).write_json(self._identity | found)
        self.tidy()
        if self.bulky:
            release_unused()

    def folder_with(self, needs: Sequence[str]) -> Location:
        """Give the folder that it would have if its needs had these keys."""
        return self.folder.parent / digest(self._identity | {"needs": list(needs)})

    def discard(self) -> None:
        (self.folder / MARKER).remove()
        self.folder.remove_dir()
        self.reread()

    def reread(self) -> None:
        """Forget what its marker said."""
        self._marker = None
        vars(self).pop("result", None)

    def _parsed(self, result: Any) -> R:
        return _result_type(type(self).run).validate_python(result)


@functools.cache
def _result_type(run: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(run)["return"])


def with_needs(stages: Iterable[Stage]) -> list[Stage]:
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


def finished_in(kind: Location) -> dict[Location, dict[str, Any]]:
    """Read the markers of all the finished stages in a store's folder for one kind."""
    folders = (kind / info.base_name for info in kind.entries() if not info.is_file)
    return {folder: found for folder in folders if (found := (folder / MARKER).read_json())}


def damage_in(folder: Location) -> list[str]:
    """List a finished stage's damaged files."""
    marker = (folder / MARKER).read_json()
    return damaged_files(folder, marker.get("files")) if marker else [MARKER]
