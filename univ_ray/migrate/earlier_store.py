"""Recognising the data and models on which an earlier release trained, so that their keys stay."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy
from safetensors import SafetensorError

from univ_ray.migrate.models import upgrade_pixel_scale
from univ_ray.migrate.store import Marker, read_stages_to_keep
from univ_ray.runtime.checksums import MARKER, checksum
from univ_ray.storage import Location

_LISTED = ["row", "id", "split", "labels", "ignored"]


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
        return upgrade_pixel_scale(self.inputs["codec"].get("view", {}).get("white"))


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
        names = read_stages_to_keep(store)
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


def _is_first_release(marker: Marker) -> bool:
    return "files" not in marker or marker.get("release") == "0.1.0"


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
