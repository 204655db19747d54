"""Writing, finding and removing the checkpoints of trainings.

Each run of a trainer has a new folder, `STORE/.checkpoints/RUN`. One run may train several stages,
so a checkpoint's name begins with its stage's key, by which a later job finds it.
"""

import re
import uuid
import zlib
from typing import Any

from univ_ray.runtime.checksums import checksum
from univ_ray.storage import Location

FORMAT = 1
_RUNS = ".checkpoints"
_STATE_FILE = "state.safetensors"
_MANIFEST = "checkpoint.json"
_open_runs: set[Location] = set()


def open_run(store: Location, title: str) -> Location:
    """Make a folder for a new run. Its name is the run's name in Ray's dashboard."""
    readable = re.sub(r"[^A-Za-z0-9+]+", "-", title)[:80].strip("-")
    run = store / _RUNS / f"{readable}-{uuid.uuid4().hex[:8]}"
    run.mkdir()
    _open_runs.add(run)
    return run


def close_run(run: Location) -> None:
    """Remove a run's folder, unless it still holds a checkpoint."""
    _open_runs.discard(run)
    if not _subfolders(run):
        run.remove_dir()


def new_checkpoint_name(key: str) -> str:
    return f"{key}-{uuid.uuid4().hex[:8]}"


def write_checkpoint(folder: Location, state: bytes, history: dict[str, Any]) -> None:
    folder.mkdir()
    (folder / _STATE_FILE).write_bytes(state)
    manifest = {"format": FORMAT, "crc32": zlib.crc32(state), "history": history}
    (folder / _MANIFEST).write_json(manifest)


def read_checkpoint(folder: Location) -> tuple[bytes, dict[str, Any]]:
    """Return the state and the history that `write_checkpoint` was given."""
    return (folder / _STATE_FILE).read_bytes(), (folder / _MANIFEST).read_json()["history"]


def save_checkpoint(run: Location, key: str, state: bytes, history: dict[str, Any]) -> None:
    """Write a stage's checkpoint without Ray Train, in place of the run's earlier one."""
    earlier = _subfolders(run)
    write_checkpoint(run / new_checkpoint_name(key), state, history)
    for folder in earlier:
        folder.remove_dir()


def last_checkpoint(store: Location, key: str) -> Location | None:
    """Find a stage's most advanced undamaged checkpoint, in any run."""
    progress = {folder: _measure_progress(folder) for folder in _checkpoints_of(store, key)}
    return max(filter(progress.get, progress), key=progress.__getitem__, default=None)


def remove_checkpoints(store: Location, key: str) -> None:
    """Remove a stage's checkpoints, and the runs that have no others.

    An open run is left alone: Ray Train fails if its last checkpoint is gone.
    """
    for folder in _checkpoints_of(store, key):
        if folder.parent not in _open_runs:
            folder.remove_dir()
            close_run(folder.parent)


def _measure_progress(folder: Location) -> int:
    """Measure a checkpoint's progress by its curve's length; zero if it cannot be used."""
    manifest = (folder / _MANIFEST).read_json()
    if not manifest or manifest["format"] != FORMAT:
        return 0
    try:
        is_intact = checksum(folder / _STATE_FILE) == manifest["crc32"]
    except FileNotFoundError:
        return 0
    return len(manifest["history"]["curve"]) if is_intact else 0


def _checkpoints_of(store: Location, key: str) -> list[Location]:
    folders = (folder for run in _subfolders(store / _RUNS) for folder in _subfolders(run))
    return [folder for folder in folders if folder.name.startswith(f"{key}-")]


def _subfolders(folder: Location) -> list[Location]:
    return [folder / info.base_name for info in folder.entries() if not info.is_file]
