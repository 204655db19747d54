"""Batches for a training worker: read once and kept if they fit, streamed in each epoch if not."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from univ_ray.data.shards import Batch, Shards, mixed_batches
from univ_ray.runtime.datasets import read_batches, stream_batches


@dataclass
class Feed:
    """Each worker derives its own share from the seed and the epoch.

    Ray Train's splitting would deal the blocks out by timing, which a resumed run could not repeat.
    """

    shards: Shards
    label: Callable[[pa.Table], np.ndarray]
    batch_size: int  # for all workers together
    held: bool
    seed: int
    window_bytes: int  # that are shuffled together while streaming
    read_here: bool = False  # and not through Ray Data, which takes a second to start
    _held: dict[str, Batch] = field(default_factory=dict)

    @property
    def steps_per_epoch(self) -> int:
        return self.shards.of("train").rows // self.batch_size

    def training(self, epoch: int, rank: int, workers: int) -> Iterator[Batch]:
        rng, size = np.random.default_rng([self.seed, epoch]), self.batch_size // workers
        rows = self.steps_per_epoch * size
        if not self.held:
            share = self.shards.of("train").share(rank, rows, rng)
            return mixed_batches(
                self._stream(share), size, self.window_bytes // share.row_bytes, rng
            )
        contents, labels = self._whole("train")
        own = rng.permutation(len(labels))[rank * rows :][:rows]
        return ((contents[batch], labels[batch]) for batch in own.reshape(-1, size))

    def every_row(self, split: str, size: int) -> Iterator[Batch]:
        chunks = [self._whole(split)] if self.held else self._stream(self.shards.of(split))
        for contents, labels in chunks:
            for start in range(0, len(labels), size):
                yield contents[start : start + size], labels[start : start + size]

    def _stream(self, shards: Shards) -> Iterator[Batch]:
        read = read_batches if self.read_here else stream_batches
        return read(shards, self.label) if shards.pieces else iter(())

    def _whole(self, split: str) -> Batch:
        if split not in self._held:
            shards, end = self.shards.of(split), 0
            whole: Batch = np.empty(0), np.empty(0)
            for chunk in self._stream(shards):
                if not end:  # Filled in place: joining the chunks would take twice the memory.
                    contents, labels = (
                        np.empty((shards.rows, *a.shape[1:]), a.dtype) for a in chunk
                    )
                    whole = contents, labels
                start, end = end, end + len(chunk[1])
                whole[0][start:end], whole[1][start:end] = chunk
            self._held[split] = whole
        return self._held[split]
