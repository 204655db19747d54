"""Shards as Ray Data sets."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from univ_ray.data.shards import Batch, Piece, Shards
from univ_ray.runtime.plan import FEED_CPUS

if TYPE_CHECKING:
    from ray.data import Dataset


def piece_dataset(shards: Shards) -> Dataset:
    """A block for each piece, which holds only its name: the task that maps it does the reading.

    `ray.data.read_parquet` would list the files and start actors to read their footers, in every
    execution. That takes seconds, to learn what the ingest stage has already recorded.
    """
    import ray

    items = [piece._asdict() for piece in shards.pieces]
    return ray.data.from_items(items, override_num_blocks=len(items))


def pieces_in(block: dict[str, np.ndarray]) -> list[Piece]:
    return [
        Piece(*row) for row in zip(*(block[name].tolist() for name in Piece._fields), strict=True)
    ]


def for_each_piece(
    shards: Shards, function: Callable[..., Piece | None], *arguments: Any
) -> list[Piece]:
    """Call `function(shards, piece, *arguments)` in Ray Data's tasks, and list what it wrote."""

    def run(block: dict[str, np.ndarray], bare: Shards) -> dict[str, list[str]]:
        written = [function(bare, piece, *arguments) for piece in pieces_in(block)]
        return {"written": [json.dumps(list(filter(None, written)))]}

    done = piece_dataset(shards).map_batches(
        run, fn_args=(replace(shards, pieces=()),), batch_size=None
    )
    return [Piece(*piece) for row in done.iter_rows() for piece in json.loads(row["written"])]


def stream_batches(shards: Shards, label: Callable[[pa.Table], np.ndarray]) -> Iterator[Batch]:
    """Contents and labels, in the order of the pieces, read ahead by Ray Data's tasks."""
    decoded = piece_dataset(shards).map_batches(
        _decode, fn_args=(replace(shards, pieces=()), label), batch_size=None, num_cpus=FEED_CPUS
    )
    return ((block["content"], block["label"]) for block in decoded.iter_batches(batch_size=None))


def read_batches(shards: Shards, label: Callable[[pa.Table], np.ndarray]) -> Iterator[Batch]:
    """The same, read here and now."""
    return ((content, label(rows)) for rows, content in map(shards.read, shards.pieces))


def _decode(
    block: dict[str, np.ndarray], shards: Shards, label: Callable[[pa.Table], np.ndarray]
) -> Iterator[dict[str, np.ndarray]]:
    for content, labels in read_batches(replace(shards, pieces=tuple(pieces_in(block))), label):
        yield {"content": content, "label": labels}
