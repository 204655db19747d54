"""Shards as Ray Data sets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.data.samples import single_labels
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


def stream_batches(shards: Shards) -> Iterator[Batch]:
    """Images and their classes, in the order of the pieces, decoded ahead by Ray Data's tasks."""
    decoded = piece_dataset(shards).map_batches(
        _decode, fn_args=(replace(shards, pieces=()),), batch_size=None, num_cpus=FEED_CPUS
    )
    return ((block["image"], block["label"]) for block in decoded.iter_batches(batch_size=None))


def _decode(block: dict[str, np.ndarray], shards: Shards) -> Iterator[dict[str, np.ndarray]]:
    for rows, images in map(shards.read, pieces_in(block)):
        yield {"image": images, "label": single_labels(rows)}
