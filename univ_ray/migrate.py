"""Opening what earlier releases stored. No other module knows of them.

Stored files are converted as they are read. A stage store is converted once, by `convert_store`.
Where 0.1.0 or 0.2.0 trained a network in it, `EarlierStore` lets the same data and models keep the
keys that they had then, although splits, views and keys are made differently now. So an upgrade
trains nothing again.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy
from safetensors import SafetensorError

from univ_ray.errors import check_format
from univ_ray.runtime import checkpoints
from univ_ray.runtime.checksums import MARKER, checksum, checksums
from univ_ray.runtime.stages import read_markers
from univ_ray.storage import Location, digest

STORE_FORMAT = 1
_STORE_FILE = "store.json"
_TRAININGS = ("train", "top", "align", "descent")
_LISTED = ["row", "id", "split", "labels", "ignored"]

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

Marker = dict[str, Any]


def upgrade_model(description: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a model.json to the present format.

    Before version 3, a model had one value for white, and read only a TIFF file's first page.
    """
    if description["format"] >= 3:
        return description

    def with_scale(values: dict[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in values.items() if name != "pixel_max"}
        return others | {"pixel_scale": _pixel_scale(values.get("pixel_max"))}

    readings = description.get("readings", {})
    converted = {name: with_scale(readings.get(name, {})) for name in description.get("probes", [])}
    networks = list(map(_upgrade_network, description.get("networks", [])))
    return with_scale(description) | {"readings": converted, "networks": networks}


def _upgrade_network(spec: dict[str, Any]) -> dict[str, Any]:
    """Turn a Swin network's inner layers off, since earlier releases never extracted them."""
    spec = spec | {"members": list(map(_upgrade_network, spec.get("members", [])))}
    if spec.get("readout") and re.match(r"(timm|torchvision)/swin(?!v2_cr)", spec["backbone"]):
        spec["readout"] = spec["readout"] | {"layers": 0}
    return spec


def upgrade_probe(
    about: dict[str, Any], tensors: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Convert a probe file's description and tensors to the present format.

    Version 1 has no calibration and no detector. Version 2 has them under other names, and its
    detector did not leave out the features of weight zero before hashing them.
    """
    if about["format"] >= 3:
        return about, tensors
    if calibration := about.get("calibration"):
        calibration["inverse_temperature"] = calibration.pop("sharpness")
    tensors = {name.replace("familiarity.", "detector."): array for name, array in tensors.items()}
    if (signs := tensors.get("detector.signs")) is not None:
        tensors["detector.signs"] = np.where(signs == 0, np.float32(1e-30), signs)
    return about, tensors


def training_image_hashes(model: Location) -> np.ndarray | None:
    """Recover the hashes of the files that a model of 0.2.0 was trained on, from its job's store.

    Such a model has no record of them. Returns None once it has been moved from OUT/models.
    """
    description = (model / "model.json").read_json()
    if not description or description["format"] >= 3 or model.parent.name != "models":
        return None
    if not (earlier := EarlierStore.open(model.parent.parent / "stages")):
        return None
    # A frozen pretrained model of the same job has the weights of its import.
    imported = [
        m["files"] for m in earlier.markers.values() if m["kind"] == "import" and "files" in m
    ]
    frozen = {files.get("network-0.safetensors") for files in imported}
    weights = (file for file in model.children() if file.name.startswith("network-"))
    return None if frozen.issuperset(map(checksum, weights)) else earlier.training_contents()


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


class EarlierIngest(NamedTuple):
    """An earlier release's ingest stage whose images are all still in a data set, unchanged."""

    key: str
    inputs: dict[str, Any]  # as they went into its key
    rows: pa.Table  # as they are stored, without their pixels
    positions: np.ndarray  # of those rows in the data set's table

    @property
    def splits(self) -> set[str]:
        return set(pc.unique(self.rows["split"]).to_pylist())

    @property
    def is_jpeg(self) -> bool:
        return self.inputs["codec"]["jpeg"]

    @property
    def pixel_scale(self) -> dict[str, Any]:
        return _pixel_scale(self.inputs["codec"].get("view", {}).get("white"))


@dataclass
class EarlierStore:
    """The stages that 0.1.0 or 0.2.0 left in a store in which it trained networks.

    Attributes:
        markers: The markers of its data sets and of all that a training rests on, by key.
        trained_on: The keys of the trainings and of all that they rest on.
        confirmed: For each of 0.1.0's data sets that was recognised, its images' ids and hashes.
            The caller saves them under `splits/`, after which the files' dates no longer matter.
    """

    store: Location
    markers: dict[str, Marker]
    trained_on: set[str]
    confirmed: dict[str, pa.Table] = field(default_factory=dict)
    _listings: dict[str, pa.Table | None] = field(default_factory=dict)

    @classmethod
    def open(cls, store: Location) -> EarlierStore | None:
        """Read a store without writing to it. Return None if no earlier release trained there."""
        if names := (store / _STORE_FILE).read_json():
            check_format(names["format"], STORE_FORMAT, store / _STORE_FILE)
        else:
            names = _stages_to_keep(store, _all_markers(store))
        markers = {
            posixpath.basename(name): marker
            for name in names["earlier"]
            if (marker := (store / name / MARKER).read_json())
        }
        return cls(store, markers, set(names["trained_on"])) if markers else None

    def ingests_within(self, table: pa.Table) -> Iterator[EarlierIngest]:
        """Yield the ingests whose images are all in a scanned table, the largest first."""
        listings = ((key, self._listing(key)) for key in self._keys("ingest"))
        readable = [(key, rows) for key, rows in listings if rows is not None]
        for key, rows in sorted(readable, key=lambda pair: -len(pair[1])):
            positions = pc.index_in(rows["id"], table["id"].cast(rows["id"].type))
            if positions.null_count:
                continue
            today = table.take(positions)
            same_labels = (
                today[name].to_pylist() == rows[name].to_pylist() for name in ("labels", "ignored")
            )
            if all(same_labels) and self._same_images(key, rows, today):
                yield EarlierIngest(key, self.markers[key]["inputs"], rows, positions.to_numpy())

    def splits_of(self, table: pa.Table, seed: int, is_source: bool) -> pa.Array:
        """Return the split that each row of a scanned table had, or nulls."""
        splits = np.full(len(table), None, object)
        for ingest in self.ingests_within(table):
            if ingest.inputs["seed"] == seed and ("test" not in ingest.splits) == is_source:
                splits[ingest.positions] = ingest.rows["split"].to_numpy()
                break
        return pa.array(splits, pa.string())

    def trained_version(
        self, table: pa.Table, split: pa.Table, seed: int
    ) -> tuple[EarlierIngest, pa.Table] | None:
        """Find the rows and splits of a data set on which networks were trained.

        `table` is all of the data set, and `split` the rows that would be used of it today. Today's
        rules may draw other splits, and leave more of a source out. Returns None if the data has
        changed.
        """
        wanted = set(pc.unique(split["split"]).to_pylist())
        ingests = [ingest for ingest in self.ingests_within(table) if ingest.inputs["seed"] == seed]
        was_known = np.zeros(len(table), bool)
        for ingest in ingests:
            was_known[ingest.positions] = True
        is_used = pc.is_in(table["id"], split["id"]).to_numpy()
        has_grown = (is_used & ~was_known & table["fault"].is_null().to_numpy()).any()
        for ingest in ingests:
            if ingest.key not in self.trained_on or ingest.splits != wanted:
                continue
            splits = np.full(len(table), "", object)
            if wanted == {"train"}:  # `fit` may have stored only a sample of its source.
                splits[is_used] = "train"
            elif has_grown:
                continue
            splits[ingest.positions] = ingest.rows["split"].to_numpy()
            column = table.column_names.index("split")
            kept = table.set_column(column, "split", pa.array(splits, pa.string()))
            return ingest, kept.filter(splits != "")
        return None

    def same_ingest(
        self, table: pa.Table, codec: Mapping[str, Any], seed: int
    ) -> EarlierIngest | None:
        """Find an ingest of exactly these rows and splits. `codec` is as it goes into a key."""
        view = dict(codec.get("view", {}))
        scale = view.pop("scale", None)
        for ingest in self._ingests_equal_to(table):
            stored_view = dict(ingest.inputs["codec"].get("view", {}))
            stored_view.pop("white", None)
            same_pixels = view == stored_view and scale in (None, ingest.pixel_scale)
            if same_pixels and ingest.inputs["seed"] == seed:
                return ingest
        return None

    def fingerprint_of(self, table: pa.Table) -> str | None:
        """Return the fingerprint that a data set with exactly these rows and splits had."""
        return next((ingest.inputs["data"] for ingest in self._ingests_equal_to(table)), None)

    def import_inputs(
        self,
        name: str,
        identity: Mapping[str, Any],
        table: pa.Table,
        describe: Callable[[], Mapping[str, Any]],
    ) -> dict[str, Any] | None:
        """Return the key's inputs of a pretrained model that was trained on for this data set.

        A Hub model was keyed by its name and not its commit, and saw the centre of each image.
        `describe` gives the model's spec as it is read today.
        """
        for key in self._keys("import"):
            marker = self.markers[key]
            inputs = {k: value for k, value in marker["inputs"].items() if k != "corrected"}
            if "images" in inputs and _is_first_release(marker):  # a descriptor, by files' dates
                is_same = inputs | {"images": ""} == {**identity, "images": ""}
            else:
                is_named = inputs.get("name") == name and self._is_older(name, key)
                is_same = is_named or inputs == identity
            if not (is_same and key in self.trained_on and any(self.ingests_within(table))):
                continue
            if not (_is_first_release(marker) and _was_misread(self._folder(key), describe())):
                return marker["inputs"]
        return None

    def encoder_identity(self, name: str) -> list[Any] | None:
        """Return how a text encoder was keyed where a training rests on it: by name and dates."""
        for key in sorted(self.trained_on & self.markers.keys()):
            encoder = self.markers[key]["inputs"].get("encoder")
            if isinstance(encoder, list) and encoder[0] == name and self._is_older(name, key):
                return encoder
        return None

    def training_contents(self) -> np.ndarray | None:
        """Return the hashes of all images that its networks were trained on, where it has them."""
        listings = (self._listing(key) for key in self._keys("ingest") if key in self.trained_on)
        hashes = [
            rows.filter(pc.field("split") == "train")["content"].to_numpy()
            for rows in listings
            if rows is not None and "content" in rows.column_names
        ]
        return np.concatenate(hashes) if hashes else None

    def word_vectors_identity(self, file: Location) -> list[Any] | None:
        """Return how a file of word vectors was keyed where a training rests on it: by its date."""
        info = file.info()
        stamp = [info.path, info.size, info.mtime_ns]
        stored = (self.markers[key]["inputs"].get("vectors") for key in self._keys("texts"))
        return stamp if stamp in stored else None

    def trained_view(self, table: pa.Table, size: int) -> dict[str, Any] | None:
        """Return the view, a central crop, with which networks of this size learnt a source."""
        sources = {ingest.key for ingest in self.ingests_within(table)}
        trainings = (self.markers[key] for key in self._keys("train"))
        views = (m["inputs"]["spec"]["view"] for m in trainings if m["needs"][0] in sources)
        return next((view for view in views if view["size"] == size), None)

    def _ingests_equal_to(self, table: pa.Table) -> Iterator[EarlierIngest]:
        readable = len(table) - pc.count(table["fault"]).as_py()
        for ingest in self.ingests_within(table):
            splits = table["split"].take(ingest.positions).to_pylist()
            if len(splits) == readable and splits == ingest.rows["split"].to_pylist():
                yield ingest

    def _keys(self, kind: str) -> list[str]:
        return [key for key, marker in self.markers.items() if marker["kind"] == kind]

    def _folder(self, key: str) -> Location:
        return self.store / self.markers[key]["kind"] / key

    def _listing(self, key: str) -> pa.Table | None:
        if key not in self._listings:
            self._listings[key] = _read_listing(self._folder(key), self.markers[key])
        return self._listings[key]

    def _same_images(self, key: str, rows: pa.Table, today: pa.Table) -> bool:
        """Compare the images' hashes or, if the stage stored none, their dates with the stage's."""
        contents = today["content"].to_numpy()
        if "content" in rows.column_names:
            return np.array_equal(rows["content"].to_numpy(), contents)
        if pc.any(pc.equal(today["stamp"], "")).as_py():  # A file is missing.
            return False
        changed = pc.list_element(pc.split_pattern(today["stamp"], ":"), 1).cast(pa.int64())
        is_same = changed.to_numpy() <= self._written(key)
        for file in (self.store / "splits").children():
            if {"id", "content"} <= set(pq.read_schema(file.open()).names):
                recorded = pq.read_table(file.open(), columns=["id", "content"])
                at = pc.index_in(today["id"], recorded["id"])
                equal = pc.equal(recorded["content"].take(at), today["content"])
                is_same |= equal.fill_null(False).to_numpy()
        if is_same.all():
            self.confirmed[key] = today.select(["id", "content"])
        return bool(is_same.all())

    def _written(self, key: str) -> int:
        """Return when a stage's files were last written. Converting rewrites only the marker."""
        files = [info for info in self._folder(key).entries() if info.base_name != MARKER]
        return max(info.mtime_ns for info in files or [(self._folder(key) / MARKER).info()])

    def _is_older(self, model: str, key: str) -> bool:
        """Tell whether a model, if it is a folder, has not changed since a stage was made of it."""
        folder = Location.of(model.rpartition("@")[0] or model)
        files = folder.walk() if folder.is_dir() else []
        return all(info.mtime_ns <= self._written(key) for info in files)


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


def dated_identity(name: str, given: str, is_descriptor: bool) -> str:
    """Identify a pretrained model or a descriptor as an index of format 1 did.

    `name` is its full name and `given` the one that was typed, by which a folder went.
    """
    if is_descriptor:
        return digest([name, []])
    files = folder.walk() if (folder := Location.of(given)).is_dir() else []
    return digest([given, sorted((info.path, info.size, info.mtime_ns) for info in files)])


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


def _pixel_scale(white: float | None) -> dict[str, Any]:
    return {"white": [white or 65535] * 3, "pages": 1}


def _is_first_release(marker: Marker) -> bool:
    return "files" not in marker or marker.get("release") == "0.1.0"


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


def _read_listing(folder: Location, marker: Marker) -> pa.Table | None:
    """Read an ingest's rows, with their hashes if it has them. Return None if it is damaged."""
    try:
        shards = (pq.ParquetFile((folder / file).open()) for file, *_ in marker["result"]["shards"])
        rows = pa.concat_tables(shard.read(_LISTED) for shard in shards)
        if (file := folder / "contents.safetensors").exists():
            hashes = safetensors.numpy.load(file.read_bytes())["hashes"]
            return rows.append_column("content", pa.array(hashes))
    except (OSError, pa.ArrowException, SafetensorError):
        return None
    # 0.1.0 put a second source's whole path before its ids, where now stands "(added)".
    ids = rows["id"].to_pylist()
    added = [name for name in ids if name.startswith("/") or "://" in name]
    if 0 < len(added) < len(ids):
        root = posixpath.commonprefix(added).rpartition("/")[0]
        ids = ["(added)" + name[len(root) :] if name.startswith(root) else name for name in ids]
    return rows.set_column(_LISTED.index("id"), "id", pa.array(ids, rows["id"].type))


def _was_misread(folder: Location, spec: Mapping[str, Any]) -> bool:
    """Tell whether 0.1.0 gave a pretrained model other pixels or outputs than its library does."""

    def reading(network: Mapping[str, Any]) -> list[Any]:
        config = network.get("config") or {}
        flags = ("mask_ratio", "univ_ray_channels", "univ_ray_mean_of_tokens")
        return [network["view"], network["mean"], network["std"], *map(config.get, flags)]

    return reading((folder / "model.json").read_json()["networks"][0]) != reading(spec)


def _is_cut_short(file: Location) -> bool:
    try:
        if file.name.endswith(".parquet"):
            pq.read_metadata(file.open())
        elif file.name.endswith(".safetensors"):
            safetensors.deserialize(file.read_bytes())
    except (SafetensorError, pa.ArrowException):
        return True
    return False
