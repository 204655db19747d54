"""Shards as Ray Data sets."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from univ_ray.data.shards import Batch, Piece, Shards
from univ_ray.runtime.plan import FEED_CPUS

if TYPE_CHECKING:
    from ray.data import Dataset

_WINDOW_BYTES, _WINDOW_PIECES = 2**26, 4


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
    """Contents and labels, in the order of the pieces, read ahead by Ray Data's tasks.

    Each window of pieces is an execution of its own, taken whole. Ray Data's scheduler spins while
    its consumer is behind, and took half of the training process's time.
    """
    piece_bytes = shards.row_bytes * shards.rows // len(shards.pieces)
    step = max(_WINDOW_PIECES, _WINDOW_BYTES // piece_bytes)

    def fetch(start: int) -> deque[Batch]:
        decoded = piece_dataset(
            replace(shards, pieces=shards.pieces[start : start + step])
        ).map_batches(
            _decode,
            fn_args=(replace(shards, pieces=()), label),
            batch_size=None,
            num_cpus=FEED_CPUS,
        )
        blocks = decoded.iter_batches(batch_size=None)
        return deque((block["content"].copy(), block["label"].copy()) for block in blocks)

    with ThreadPoolExecutor(1) as ahead:
        coming = ahead.submit(fetch, 0)
        for start in range(step, len(shards.pieces) + step, step):
            window = coming.result()
            if start < len(shards.pieces):
                coming = ahead.submit(fetch, start)
            while window:
                yield window.popleft()


def read_batches(shards: Shards, label: Callable[[pa.Table], np.ndarray]) -> Iterator[Batch]:
    """The same, read here and now."""
    return ((content, label(rows)) for rows, content in map(shards.read, shards.pieces))


def _decode(
    block: dict[str, np.ndarray], shards: Shards, label: Callable[[pa.Table], np.ndarray]
) -> Iterator[dict[str, np.ndarray]]:
    for content, labels in read_batches(replace(shards, pieces=tuple(pieces_in(block))), label):
        yield {"content": content, "label": labels}
