"""Ingest: Ray Data decodes a data set once, into shuffled Parquet shards."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.reading import check_unreadable, in_storage_order, pieces, read_images
from univ_ray.data.samples import Samples, Skipped
from univ_ray.data.shards import Codec, Piece, Shards, shuffled, write_shards
from univ_ray.errors import InputError
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

if TYPE_CHECKING:
    from ray.data import Dataset


class Ingest(Stage):
    kind = "ingest"

    def __init__(self, store: Location, name: str, samples: Samples, codec: Codec, seed: int):
        inputs = {"data": samples.fingerprint(), "codec": asdict(codec), "seed": seed}
        super().__init__(store, name, inputs, cost=len(samples))
        self.samples, self.codec, self.seed = samples, codec, seed

    def run(self, plan: Plan) -> dict[str, Any]:
        import ray

        table, root = shuffled(self.samples, self.seed), self.samples.root
        size = self.codec.rows_per_shard
        if self.samples.packed:
            # These are read in their own order, so the pixels have to move to theirs.
            dataset = ray.data.from_arrow(in_storage_order(table, size))
            dataset = _map(dataset, _decode, root, self.codec).sort("row")
        else:
            by_split = [table.filter(pc.field("split") == s) for s in pc.unique(table["split"])]
            parts = [part for rows in by_split for part in pieces(rows, size)]
            dataset = _map(ray.data.from_arrow(parts), _decode, root, self.codec)

        shards, unreadable = [], []
        for row in _map(dataset, _write, self.folder, size).iter_rows():
            summary = json.loads(row["summary"])
            shards += summary["shards"]
            unreadable += summary["unreadable"]
            self.fraction = sum(Piece(*shard).stop for shard in shards) / len(table)
        return {"shards": sorted(shards), "unreadable": sorted(unreadable)}

    def unreadable(self) -> list[Skipped]:
        return [Skipped(*pair) for pair in self.result["unreadable"]]

    def check(self, max_unreadable: float) -> None:
        check_unreadable(self.samples.root, self.unreadable(), len(self.samples), max_unreadable)
        for split in set(self.samples.splits().tolist()):
            if self.rows(split) < (2 if split == "train" else 1):
                raise InputError(f"{self.samples.root}: too few readable {split} images. Add some.")

    @property
    def shards(self) -> Shards:
        return Shards(self.folder, self.codec, tuple(Piece(*p) for p in self.result["shards"]))

    def rows(self, split: str | None = None) -> int:
        return self.shards.of(split).rows


def _map(dataset: Dataset, function: Callable[..., Any], *arguments: Any) -> Dataset:
    return dataset.map_batches(function, batch_size=None, batch_format="pyarrow", fn_args=arguments)


def _decode(rows: pa.Table, root: Location, codec: Codec) -> pa.Table:
    """Unreadable rows stay, with their `reason` in place of an `image`."""
    kept, images, skipped = read_images(root, rows, codec.encode)
    by_id, reasons = dict(zip(kept["id"].to_pylist(), images, strict=True)), dict(skipped)
    ids = rows["id"].to_pylist()
    rows = rows.append_column("image", pa.array(map(by_id.get, ids), pa.large_binary()))
    return rows.append_column("reason", pa.array(map(reasons.get, ids), pa.string()))


def _write(rows: pa.Table, folder: Location, rows_per_shard: int) -> Iterator[dict[str, list[str]]]:
    failed = rows.filter(pc.field("reason").is_valid())
    readable = pieces(rows.filter(pc.field("reason").is_null()), rows_per_shard)
    summary = {
        "shards": [shard for piece in readable for shard in write_shards(folder, piece)],
        "unreadable": list(
            zip(failed["id"].to_pylist(), failed["reason"].to_pylist(), strict=True)
        ),
    }
    yield {"summary": [json.dumps(summary)]}
