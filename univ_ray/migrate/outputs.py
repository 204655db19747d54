"""Recognising the files that an earlier release wrote to an output folder without a record."""

import posixpath
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from univ_ray.runtime.checksums import MARKER, checksum
from univ_ray.runtime.stages import read_markers
from univ_ray.storage import Location

_MODEL_FILE = re.compile(r"model\.json|(space|(network|probe)-\d+)\.safetensors")
_SAMPLED_IMAGES = 64
# How each file began. findings.csv is missing on purpose: those versions told people to edit it.
_BEGINNINGS = {
    "report.html": b"<!doctype html>",
    "best.yaml": b"# For `univ-ray ",
    "scores.csv": b"method,target,metric,score",
    "intervals.csv": b"method,target,metric,score",
    "seeds.csv": b"method,target,seed,",
    "universality.csv": b"method,avg,",
    "classes.csv": b"method,target,class,",
    "skipped.csv": b"data,path,reason",
    "trials.csv": b"trial,",
    "recalls.csv": b"method,",
    "storage.csv": b"method,target,",
    "retrieval.csv": b"method,target,",
    "matches.csv": b"class,concepts",
    "discriminability.csv": b"network,millibits",
    "filters.csv": b"network,layer,",
    "progress.csv": b"minutes,method,",
    "candidates.csv": b"candidate,minutes,",
}
_PARQUET_FILES = ("predictions.parquet", "splits.parquet")
_REPORT_NANOSECONDS = 60 * 10**9  # The report was written last, so a later table was edited.


def adopt_output(out: Location, store: Location) -> dict[str, Any]:
    """Return the record of an output folder that has none: the files that are plainly a job's."""
    report = out / "report.html"
    # Their jobs wrote the report last. Without one, the files came from elsewhere.
    if not (report.info().is_file and b"<title>univ-ray " in report.read_bytes()):
        return {}
    if not ((out / "stages").is_dir() or (out / "models").is_dir()):
        return {}
    saved = (out / "models").walk() if (out / "models").is_dir() else []
    paths = (info.path for info in saved if _MODEL_FILE.fullmatch(info.base_name))
    names = [posixpath.relpath(path, out.path) for path in paths]
    models = [posixpath.dirname(name) for name in names if name.endswith("/model.json")]
    latest = report.info().mtime_ns + _REPORT_NANOSECONDS
    for name in [*_BEGINNINGS, *_PARQUET_FILES]:
        info = (out / name).info()
        if info.is_file and info.mtime_ns <= latest and _looks_like_ours(out / name):
            names.append(name)
    return {
        "files": {name: [checksum(out / name)] for name in names},
        "models": {
            model: {"targets": _data_of_classifiers(out / model, store)} for model in models
        },
    }


def _looks_like_ours(file: Location) -> bool:
    with file.open() as stream:
        if beginning := _BEGINNINGS.get(file.name):
            return stream.read(len(beginning)) == beginning
        try:
            return b"univ_ray.format" in (pq.read_schema(stream).metadata or {})
        except pa.ArrowException:
            return False


def _data_of_classifiers(model: Location, store: Location) -> dict[str, Any]:
    """Trace each classifier back through the stages that are left, to its images' hashes."""
    origins = {}
    for index, target in enumerate(((model / "model.json").read_json() or {}).get("probes", [])):
        if not (probe := model / f"probe-{index}.safetensors").exists():
            continue
        wanted = checksum(probe)
        for marker in read_markers(store / "answers").values():
            if marker["files"].get("probe-0.safetensors") != wanted:
                continue
            if file := _hashes_file(marker["needs"][1:], store):
                hashes = safetensors.numpy.load(file.read_bytes())["hashes"]
                origins[target] = {
                    "root": "an earlier job's data",
                    "images": np.unique(hashes)[:_SAMPLED_IMAGES].tolist(),
                    "label_column": None,
                }
    return origins


def _hashes_file(keys: list[str], store: Location) -> Location | None:
    """Find the image hashes of the data set that one of these stages extracted features from."""
    for key in keys:
        for kind in ("features", "pass", "layers", "scaled", "toppass", "signatures"):
            if marker := (store / kind / key / MARKER).read_json():
                files = (store / f"ingest/{need}/contents.safetensors" for need in marker["needs"])
                return next(filter(Location.exists, files), None) or _hashes_file(
                    marker["needs"], store
                )
    return None
