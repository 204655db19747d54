"""Finding the damaged stages among those that a job is about to use."""

from collections.abc import Iterator, Sequence

from univ_ray.errors import some
from univ_ray.runtime.checksums import MARKER
from univ_ray.runtime.locks import wait_for_lock
from univ_ray.runtime.stages import Stage, find_damaged_files, read_markers
from univ_ray.runtime.training import TrainingStage


def discard_damaged(stages: Sequence[Stage], checked: set[str]) -> Iterator[str]:
    """Discard the damaged stages, so that they run again, and yield a note on each.

    `stages` must be in dependency order. The keys in `checked` are skipped, and the
    others are added to it. So are those of the stages that have yet to run: their checksums will be
    as fresh as this job.
    """
    checked.update(stage.key for stage in stages if not stage.done)
    while True:
        # A bulky stage is slow to check, so it is checked only if a pending stage will read it.
        read = {need.key for stage in stages if not stage.done for need in stage.needs}
        for view in (stage for stage in reversed(stages) if stage.is_view):
            read |= {need.key for need in view.needs if view.key in read}
        used = [s for s in stages if s.done and (s.key in read or not s.bulky)]
        if not (unchecked := [stage for stage in used if stage.key not in checked]):
            return
        for stage in unchecked:
            checked.add(stage.key)
            if not (stage.done and find_damaged_files(stage.folder)):
                continue
            files = _discard_under_lock(stage)
            for other in stages:
                other.reread()
            if files:
                yield f"{stage.kind} {stage.label} is damaged ({some(files, 3)}), so it runs again"


def _discard_under_lock(stage: Stage) -> list[str]:
    """Discard a stage and list its damaged files, unless another job has just repaired it."""
    with wait_for_lock(stage.store, stage.key, lambda: None):
        if files := find_damaged_files(stage.folder):
            if isinstance(stage, TrainingStage):
                _discard_dependants(stage)
            stage.discard()
    return files


def _discard_dependants(training: TrainingStage) -> None:
    """Discard what was computed from a training, which may end with other weights this time."""
    store = training.store
    kinds = (store / info.base_name for info in store.entries() if not info.is_file)
    markers = {folder: marker for kind in kinds for folder, marker in read_markers(kind).items()}
    stale = {training.key}
    while dependants := [
        folder
        for folder, marker in markers.items()
        if folder.name not in stale and not stale.isdisjoint(marker["needs"])
        if marker["kind"] not in training.outlived_by
    ]:
        for folder in dependants:
            stale.add(folder.name)
            (folder / MARKER).remove()
            folder.remove_dir()
