"""Ingest: Ray Data turns a data set, once, into shuffled Parquet shards."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy

from univ_ray.data.feature_files import by_row_group, feature_width, with_features
from univ_ray.data.groups import groups_of
from univ_ray.data.named import is_named
from univ_ray.data.reading import (
    MANY_IMAGES,
    Read,
    check_unreadable,
    passes,
    pieces,
    read_images,
    read_in_steps,
)
from univ_ray.data.receipts import Receipt, recover_receipts, remove_receipts
from univ_ray.data.reuse import Earlier, interleave
from univ_ray.data.samples import Samples, Skipped
from univ_ray.data.shards import Codec, Piece, Shards, VectorCodec, shuffle_samples, write_shards
from univ_ray.errors import InputError
from univ_ray.keys import key_values
from univ_ray.runtime.checksums import MARKER, write_with_checksum
from univ_ray.runtime.cluster import is_private
from univ_ray.runtime.datasets import from_tables, map_tables, results_of
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import Stage, find_damaged_files, read_markers
from univ_ray.storage import Location

_COPY = "named"
_CONTENTS_FILE = "contents.safetensors"
_NEEDED_COLUMNS = ["id", "split", "labels", "ignored", "file", "stamp", "part", "content"]
# Up to these, copying and decoding here is done sooner than Ray Data has started.
_FEW_IMAGES = 256
_FEW_BYTES = 2**31
_SMALL_BYTES = 2**30
_SECONDS_AN_IMAGE = 0.001


@dataclass(frozen=True)
class Written:
    shards: list[Piece]
    unreadable: list[Skipped] = field(default_factory=list)


class DataStage(Stage[Written]):
    """A stage whose folder holds shards of `samples`, and whose result lists them."""

    bulky = True

    def __init__(
        self,
        store: Location,
        name: str,
        samples: Samples,
        codec: Codec | VectorCodec,
        inputs: Mapping[str, Any],
        needs: Sequence[Stage] = (),
    ) -> None:
        super().__init__(store, name, inputs, needs, cost=len(samples))
        self.samples = samples
        self.codec = codec
        self.size: float = len(samples)

    @property
    def shards(self) -> Shards:
        return Shards(self.folder, self.codec, tuple(self.result.shards))

    def rows(self, split: str | None = None) -> int:
        return (self.shards.of(split) if split else self.shards).rows


class Ingest(DataStage):
    """The stage that stores images as shards. Without a `codec`, it stores ready features.

    After an interruption, it keeps the shards that were finished.
    """

    kind = "ingest"
    resumes = True

    def __init__(
        self, store: Location, name: str, samples: Samples, codec: Codec | None, seed: int
    ):
        stored: Codec | VectorCodec
        if codec:
            stored = replace(codec, view=codec.view.with_scale(samples.pixel_scale))
        else:
            stored = VectorCodec(feature_width(samples))
        inputs = {"data": samples.fingerprint, "codec": stored, "seed": seed}
        earlier = samples.earlier
        self._adopted = (
            earlier.same_ingest(samples.table, key_values(stored), seed) if earlier else None
        )
        if self._adopted:
            inputs = self._adopted.inputs
            if isinstance(stored, Codec):
                stored = replace(stored, jpeg=self._adopted.is_jpeg)
        super().__init__(store, name, samples, stored, inputs)
        self.seed = seed

    def stored_table(self) -> pa.Table:
        """Return the samples in their stored order, with the `row` numbers of the shards."""
        table = self.samples.table.select(_NEEDED_COLUMNS)
        if not self._adopted:
            return shuffle_samples(replace(self.samples, table=table), self.seed)
        rows = table.take(self._adopted.positions)
        return rows.append_column("row", self._adopted.rows["row"])

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Reorder one value for each sample, so that a shard's `row` column indexes them."""
        positions = pa.array(np.arange(len(values)))
        needed = self.samples.table.select(["split", "content"]).append_column("at", positions)
        if self._adopted:
            at, rows = self._adopted.positions, self._adopted.rows["row"].to_numpy()
        else:
            at = shuffle_samples(replace(self.samples, table=needed), self.seed)["at"].to_numpy()
            rows = np.arange(len(at))
        ordered = np.zeros((rows.max() + 1, *values.shape[1:]), values.dtype)
        ordered[rows] = values[at]
        return ordered

    def estimate_seconds(self, units: int, rate: float) -> float:
        return _SECONDS_AN_IMAGE * len(self.samples) / min(units, 8)

    @property
    def reads(self) -> Sequence[Location]:
        return [] if is_named(self.samples.root) else [self.samples.root]

    @property
    def is_small(self) -> bool:
        count = len(self.samples)
        return count <= MANY_IMAGES and count * self.codec.row_bytes <= _SMALL_BYTES

    def run(self, plan: Plan) -> Written:
        shards: list[Piece] = []
        unreadable: list[Skipped] = []
        table = self.stored_table()
        root = self.samples.root
        if is_named(root) and not (plan.in_process or is_private()):  # Other nodes lack it.
            root.copy_to(root := self.folder / _COPY)
        for receipt in self._write_shards(root, table, plan):
            shards += receipt.shards
            unreadable += receipt.unreadable
            self.checksums |= receipt.checksums
            self.fraction = sum(shard.stop for shard in shards) / len(self.samples)
        if isinstance(self.codec, Codec):
            lost = pa.array([image.path for image in unreadable], pa.string())
            contents = table["content"].filter(pc.invert(pc.is_in(table["id"], lost))).to_numpy()
            self.checksums[_CONTENTS_FILE] = write_with_checksum(
                self.folder / _CONTENTS_FILE, safetensors.numpy.save({"hashes": contents})
            )
        return Written(sorted(shards), sorted(unreadable))

    def tidy(self) -> None:
        (self.folder / _COPY).remove_dir()
        remove_receipts(self.folder)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Each stored `row`'s group, or None if no two images share one."""
        groups = groups_of(self.samples.table)
        return None if groups is None else self.by_row(groups)

    def earlier(self, contents: np.ndarray) -> list[tuple[Earlier, np.ndarray]]:
        """Find the other ingests that hold some of these images, with their positions there.

        The one with the most comes first.
        """
        overlapping = []
        for folder, marker in read_markers(self.folder.parent).items():
            alike = marker["inputs"] | {"data": ""} == self._identity["inputs"] | {"data": ""}
            known = _contents_in(folder, marker) if alike and folder != self.folder else None
            if known is None:
                continue
            positions = pc.index_in(pa.array(contents), pa.array(known)).fill_null(-1).to_numpy()
            if (positions >= 0).any():
                stored = tuple(self._parse_result(marker["result"]).shards)
                overlapping.append((Earlier(folder, stored), positions))
        return sorted(overlapping, key=lambda pair: np.sum(pair[1] < 0))

    def contents(self) -> np.ndarray | None:
        """Read each stored image's hash, in order, or None if they were not stored."""
        return _contents_in(self.folder, (self.folder / MARKER).read_json())

    def _write_shards(self, root: Location, table: pa.Table, plan: Plan) -> Iterator[Receipt]:
        """Write the rows in their shuffled order, except those that an earlier attempt wrote."""
        codec, earlier = self.codec, None
        if isinstance(codec, Codec):
            earlier, positions = self._reusable(table)
            table = table.append_column("position", pa.array(positions))
        # The rows of Parquet or tar files are read in their own order, and then sorted.
        needs_sort = isinstance(codec, VectorCodec) or (self.samples.packed and not earlier)
        runs = [table] if needs_sort else _by_split(table)
        parts = {_span(part): part for run in runs for part in pieces(run, codec.rows_per_shard)}
        if kept := recover_receipts(self.folder, parts):
            rows = sum(len(parts.pop((receipt.start, receipt.stop))) for receipt in kept)
            self.notes.append(f"{rows:,} images are kept from an interrupted attempt")
        yield from kept
        if not parts:
            return
        write = partial(_write, self.folder, codec.column, codec.rows_per_shard)
        threads = plan.threads if plan.in_process else 1
        remaining = pa.concat_tables(parts.values()) if kept else table

        def sort_and_write(
            inputs: Sequence[pa.Table], read: Callable[[pa.Table], Iterable[pa.Table]]
        ) -> Iterable[list[Receipt]]:
            if plan.in_process:
                whole = pa.concat_tables(rows for part in inputs for rows in read(part))
                return [write(whole.sort_by("row"))]
            # Ray would sample its own cuts, and the order of SGD's batches follows from them.
            cuts = [start for start, _ in parts][1:] or [stop for _, stop in parts]
            blocks = map_tables(from_tables(inputs), lambda part: (yield from read(part)))
            return results_of(blocks.sort("row", boundaries=cuts), write)

        if isinstance(codec, VectorCodec):
            read = partial(with_features, root=root, codec=codec)
            written = sort_and_write(by_row_group(self.samples, remaining), read)
        elif needs_sort:
            read = partial(_decode_pass, root=root, codec=codec, threads=threads)
            written = sort_and_write(passes(root, remaining, codec.rows_per_shard), read)
        else:
            decode = partial(_decode, root=root, codec=codec, earlier=earlier, threads=threads)
            new = np.sum(remaining["position"].to_numpy() < 0)
            few = new <= _FEW_IMAGES and len(remaining) * codec.row_bytes <= _FEW_BYTES
            if few or plan.in_process:
                written = map(write, map(decode, parts.values()))
            else:
                written = results_of(map_tables(from_tables([*parts.values()]), decode), write)
        for receipts in written:
            yield from receipts

    def _reusable(self, table: pa.Table) -> tuple[Earlier | None, np.ndarray]:
        for earlier, positions in self.earlier(table["content"].to_numpy()):
            # Picking many images out of Parquet or tar files costs more than reading them all.
            worthwhile = not self.samples.packed or np.mean(positions < 0) < 0.1
            if worthwhile and not find_damaged_files(earlier.folder):
                return earlier, positions
        return None, np.full(len(table), -1)

    def check(self, max_unreadable: float) -> None:
        root = self.samples.root
        check_unreadable(root, self.result.unreadable, len(self.samples), max_unreadable)
        for split in pc.unique(self.samples.table["split"]).to_pylist():
            if self.rows(split) < (2 if split == "train" else 1):
                raise InputError(f"{root}: too few readable {split} images. Add some.")


def _contents_in(folder: Location, marker: Mapping[str, Any]) -> np.ndarray | None:
    file = folder / _CONTENTS_FILE
    if not file.exists():
        return None
    content = file.read_bytes()
    is_intact = zlib.crc32(content) == marker["files"].get(_CONTENTS_FILE)
    return safetensors.numpy.load(content)["hashes"] if is_intact else None


def _decode(
    rows: pa.Table, root: Location, codec: Codec, earlier: Earlier | None, threads: int
) -> pa.Table:
    positions = rows["position"].to_numpy()
    old = earlier.cells(codec.column, positions) if earlier else None
    return _with_images(
        rows, read_images(root, rows.filter(positions < 0), codec.encode, threads), old
    )


def _decode_pass(rows: pa.Table, root: Location, codec: Codec, threads: int) -> Iterator[pa.Table]:
    for step, images in read_in_steps(root, rows, codec.encode, codec.rows_per_shard, threads):
        yield _with_images(step, images, None)


def _with_images(rows: pa.Table, new: Read[bytes], old: pa.ChunkedArray | None) -> pa.Table:
    """Add the new images and the `old` ones. Unreadable rows stay, with a `reason` instead."""
    kept, images, skipped = new
    positions = rows["position"].to_numpy()
    by_id = dict(zip(kept["id"].to_pylist(), images, strict=True))
    decoded = pa.array(
        map(by_id.get, rows["id"].filter(positions < 0).to_pylist()), pa.large_binary()
    )
    reasons = pa.array(map(dict(skipped).get, rows["id"].to_pylist()), pa.string())
    rows = rows.append_column("image", interleave(positions, old, decoded))
    return rows.append_column("reason", reasons)


def _by_split(table: pa.Table) -> list[pa.Table]:
    """Cut a table that is sorted by split."""
    counts = pc.value_counts(table["split"]).field("counts").to_numpy()
    return list(map(table.slice, np.cumsum(counts) - counts, counts))


def _span(rows: pa.Table) -> tuple[int, int]:
    return rows["row"][0].as_py(), rows["row"][-1].as_py() + 1


def _write(folder: Location, column: str, rows_per_shard: int, rows: pa.Table) -> list[Receipt]:
    receipts = []
    for part in pieces(rows, rows_per_shard):
        shards = write_shards(folder, part.filter(pc.field("reason").is_null()), column)
        failed = part.filter(pc.field("reason").is_valid()).select(["id", "reason"])
        unreadable = [Skipped(*row.values()) for row in failed.to_pylist()]
        by_file = {piece.file: checksum for piece, checksum in shards.items()}
        receipts.append(Receipt(*_span(part), list(shards), by_file, unreadable))
        receipts[-1].save(folder)
    return receipts
