"""Finding the damaged stages among those that a job is about to use."""

from collections.abc import Iterator, Sequence

from univ_ray.errors import some
from univ_ray.runtime.checksums import MARKER
from univ_ray.runtime.locks import in_turn
from univ_ray.runtime.stages import Stage, damage_in, finished_in
from univ_ray.runtime.training import TrainingStage


def discard_damaged(stages: Sequence[Stage], checked: set[str]) -> Iterator[str]:
    """Discard the damaged stages, so that they run again, and yield a note on each.

    `stages` is in the order that `with_needs` gives. `checked` holds the keys that need no look,
    and gains the others.
    """
    while True:
        read = {need.key for stage in stages if not stage.done for need in stage.needs}
        for view in (stage for stage in reversed(stages) if stage.is_view):
            read |= {need.key for need in view.needs if view.key in read}
        used = [s for s in stages if s.done and (s.key in read or not s.bulky)]
        if not (unchecked := [stage for stage in used if stage.key not in checked]):
            return
        for stage in unchecked:
            checked.add(stage.key)
            if not (stage.done and damage_in(stage.folder)):
                continue
            files = _discard_in_turn(stage)
            for other in stages:
                other.reread()
            if files:
                yield f"{stage.kind} {stage.label} is damaged ({some(files, 3)}), so it runs again"


def _discard_in_turn(stage: Stage) -> list[str]:
    """Discard it and list its damaged files, unless another job has run it again meanwhile."""
    with in_turn(stage.store, stage.key, lambda: None):
        if files := damage_in(stage.folder):
            if isinstance(stage, TrainingStage):
                _discard_what_follows(stage)
            stage.discard()
    return files


def _discard_what_follows(training: TrainingStage) -> None:
    """A training may end with other weights this time."""
    store = training.store
    kinds = (store / info.base_name for info in store.entries() if not info.is_file)
    markers = {folder: marker for kind in kinds for folder, marker in finished_in(kind).items()}
    stale = {training.key}
    while following := [
        folder
        for folder, marker in markers.items()
        if folder.name not in stale and not stale.isdisjoint(marker["needs"])
        if marker["kind"] not in training.outlived_by
    ]:
        for folder in following:
            stale.add(folder.name)
            (folder / MARKER).remove()
            folder.remove_dir()
