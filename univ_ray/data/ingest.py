"""Ingest: Ray Data turns a data set, once, into shuffled Parquet shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.feature_files import by_row_group, feature_width, with_features
from univ_ray.data.reading import check_unreadable, in_storage_order, pieces, read_images
from univ_ray.data.samples import Samples, Skipped
from univ_ray.data.shards import Codec, Piece, Shards, VectorCodec, shuffled, write_shards
from univ_ray.errors import InputError
from univ_ray.runtime.datasets import Dataset, from_tables, map_tables, results_of
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location


@dataclass(frozen=True)
class Written:
    shards: list[Piece]
    unreadable: list[Skipped] = field(default_factory=list)


class DataStage(Stage[Written]):
    """A stage whose folder holds shards of `samples`, and whose result lists them."""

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
    """The stage that stores images as shards; with no `codec`, ready features."""

    kind = "ingest"

    def __init__(
        self, store: Location, name: str, samples: Samples, codec: Codec | None, seed: int
    ):
        stored = codec or VectorCodec(feature_width(samples))
        inputs = {"data": samples.fingerprint, "codec": stored, "seed": seed}
        super().__init__(store, name, samples, stored, inputs)
        self.seed = seed

    @property
    def reads(self) -> Sequence[Location]:
        return [self.samples.root]

    def run(self, plan: Plan) -> Written:
        shards: list[Piece] = []
        unreadable: list[Skipped] = []
        write = partial(_write, self.folder, self.codec.column, self.codec.rows_per_shard)
        for written in results_of(self._rows(), write):
            shards += written.shards
            unreadable += written.unreadable
            self.fraction = sum(shard.stop for shard in shards) / len(self.samples)
        return Written(sorted(shards), sorted(unreadable))

    def _rows(self) -> Dataset:
        """In their shuffled order. Rows that must be read in their own are sorted into it."""
        table = shuffled(self.samples, self.seed)
        root = self.samples.root
        codec = self.codec
        # Ray would sample its own cuts, and the order of SGD's batches follows from them.
        cuts = list(range(0, len(table), codec.rows_per_shard))[1:] or [len(table)]
        if isinstance(codec, VectorCodec):
            parts = by_row_group(self.samples, table)
            read = map_tables(from_tables(parts), with_features, root, codec)
            return read.sort("row", boundaries=cuts)
        if self.samples.packed:
            parts = in_storage_order(table, codec.rows_per_shard)
            read = map_tables(from_tables(parts), _decode, root, codec)
            return read.sort("row", boundaries=cuts)
        by_split = [table.filter(pc.field("split") == s) for s in pc.unique(table["split"])]
        parts = [part for rows in by_split for part in pieces(rows, codec.rows_per_shard)]
        return map_tables(from_tables(parts), _decode, root, codec)

    def check(self, max_unreadable: float) -> None:
        root = self.samples.root
        check_unreadable(root, self.result.unreadable, len(self.samples), max_unreadable)
        for split in pc.unique(self.samples.table["split"]).to_pylist():
            if self.rows(split) < (2 if split == "train" else 1):
                raise InputError(f"{root}: too few readable {split} images. Add some.")


def _decode(rows: pa.Table, root: Location, codec: Codec) -> pa.Table:
    """Unreadable rows stay, with their `reason` in place of an `image`."""
    kept, images, skipped = read_images(root, rows, codec.encode)
    by_id = dict(zip(kept["id"].to_pylist(), images, strict=True))
    reasons = dict(skipped)
    ids = rows["id"].to_pylist()
    rows = rows.append_column("image", pa.array(map(by_id.get, ids), pa.large_binary()))
    return rows.append_column("reason", pa.array(map(reasons.get, ids), pa.string()))


def _write(folder: Location, column: str, rows_per_shard: int, rows: pa.Table) -> Written:
    shards = []
    for start in range(0, len(rows), rows_per_shard):
        piece = rows.slice(start, rows_per_shard).filter(pc.field("reason").is_null())
        shards += write_shards(folder, piece, column)
    failed = rows.filter(pc.field("reason").is_valid()).select(["id", "reason"])
    return Written(shards, [Skipped(*row.values()) for row in failed.to_pylist()])
