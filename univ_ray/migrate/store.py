"""Converting an earlier release's stage store, once, and listing what to keep of it."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from safetensors import SafetensorError

from univ_ray.errors import check_format
from univ_ray.runtime import checkpoints
from univ_ray.runtime.checksums import MARKER, checksums
from univ_ray.runtime.stages import read_markers
from univ_ray.storage import Location

STORE_FORMAT = 1
_STORE_FILE = "store.json"
_TRAININGS = ("train", "top", "align", "descent")

Marker = dict[str, Any]


def convert_store(store: Location) -> None:
    """Record which of a store's stages are an earlier release's, and give each its checksums."""
    if (store / _STORE_FILE).exists():
        return
    markers = _all_markers(store)
    names = _stages_to_keep(store, markers)
    for folder, marker in markers.items():
        if "files" in marker:
            continue
        if any(map(_is_cut_short, folder.children())):  # It will run again.
            (folder / MARKER).remove()
        else:
            content = marker | {"files": checksums(folder), "release": "0.1.0"}
            (folder / MARKER).replace_with(json.dumps(content, indent=1).encode())
    _convert_checkpoints(store)
    (store / _STORE_FILE).replace_with(json.dumps({"format": STORE_FORMAT, **names}).encode())


def read_stages_to_keep(store: Location) -> dict[str, list[str]]:
    """Return what `convert_store` has recorded, or would record, without writing anything."""
    if names := (store / _STORE_FILE).read_json():
        check_format(names["format"], STORE_FORMAT, store / _STORE_FILE)
        return names
    return _stages_to_keep(store, _all_markers(store))


def _all_markers(store: Location) -> dict[Location, Marker]:
    kinds = (store / info.base_name for info in store.entries() if not info.is_file)
    return {folder: marker for kind in kinds for folder, marker in read_markers(kind).items()}


def _stages_to_keep(store: Location, markers: Mapping[Location, Marker]) -> dict[str, list[str]]:
    """Name the trainings and what they rest on and, if there are any, the data sets too."""
    by_key = {folder.name: marker for folder, marker in markers.items()}
    begun = [folder.name for kind in _TRAININGS for folder in (store / kind).children()]
    # What an unfinished training rests on is not recorded, so it may be anything.
    waiting = list(by_key) if set(begun) - by_key.keys() else begun
    trained_on: set[str] = set()
    while waiting:
        if (key := waiting.pop()) in by_key and key not in trained_on:
            trained_on.add(key)
            waiting += by_key[key]["needs"]
    earlier = [
        f"{marker['kind']}/{key}"
        for key, marker in by_key.items()
        if key in trained_on or (trained_on and marker["kind"] == "ingest")
    ]
    return {"earlier": earlier, "trained_on": sorted(trained_on)}


def _convert_checkpoints(store: Location) -> None:
    """Move the checkpoints of unfinished trainings from their stages' folders to Ray Train's."""
    stages = (stage for kind in _TRAININGS for stage in (store / kind).children() if stage.is_dir())
    for stage in stages:
        for old in (stage / "checkpoints").children():
            state = old / "state.safetensors"
            if not (old.is_dir() and state.exists()) or _is_cut_short(state):
                continue
            if not (stage / MARKER).exists() and (history := (old / "progress.json").read_json()):
                run = checkpoints.open_run(store, stage.parent.name)
                checkpoints.save_checkpoint(run, stage.name, state.read_bytes(), history)
                checkpoints.close_run(run)
        (stage / "checkpoints").remove_dir()


def _is_cut_short(file: Location) -> bool:
    try:
        if file.name.endswith(".parquet"):
            pq.read_metadata(file.open())
        elif file.name.endswith(".safetensors"):
            safetensors.deserialize(file.read_bytes())
    except (SafetensorError, pa.ArrowException):
        return True
    return False
