"""Batches for a training worker: read once and kept if they fit, streamed in each epoch if not."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from univ_ray.data.shards import Batch, Piece, Shards, mixed_batches
from univ_ray.runtime.datasets import map_items
from univ_ray.runtime.plan import LOADER_CPUS

Labeller = Callable[[pa.Table], np.ndarray]
_WINDOW_BYTES = 2**26
_WINDOW_PIECES = 4


@dataclass
class Loader:
    """Deals out batches. Each worker derives its own share from the seed and the epoch.

    Ray Train's splitting would deal the blocks out by timing, which a resumed run could not repeat.
    """

    shards: Shards
    label: Labeller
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
        rng = np.random.default_rng([self.seed, epoch])
        size = self.batch_size // workers
        rows = self.steps_per_epoch * size
        if not self.held:
            share = self.shards.of("train").share(rank, rows, rng)
            window = self.window_bytes // share.row_bytes
            return mixed_batches(self._stream(share), size, window, rng)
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
            shards = self.shards.of(split)
            end = 0
            whole: Batch = np.empty(0), np.empty(0)
            for chunk in self._stream(shards):
                if not end:  # Filled in place: joining the chunks would take twice the memory.
                    empty = [np.empty((shards.rows, *a.shape[1:]), a.dtype) for a in chunk]
                    whole = empty[0], empty[1]
                start, end = end, end + len(chunk[1])
                whole[0][start:end], whole[1][start:end] = chunk
            self._held[split] = whole
        return self._held[split]


def read_batches(shards: Shards, label: Labeller) -> Iterator[Batch]:
    """Yield each piece's contents and labels."""
    return (_read(shards, label, piece) for piece in shards.pieces)


def stream_batches(shards: Shards, label: Labeller) -> Iterator[Batch]:
    """Yield what `read_batches` does, read ahead by Ray Data's tasks.

    Each window of pieces is an execution of its own, taken whole. Ray Data's scheduler spins while
    its consumer is behind, and takes half of the training process's time.
    """
    piece_bytes = shards.row_bytes * shards.rows // len(shards.pieces)
    step = max(_WINDOW_PIECES, _WINDOW_BYTES // piece_bytes)
    read = partial(_read, replace(shards, pieces=()), label)

    def fetch(start: int) -> deque[Batch]:
        return deque(map_items(shards.pieces[start : start + step], read, LOADER_CPUS))

    with ThreadPoolExecutor(1) as ahead:
        coming = ahead.submit(fetch, 0)
        for start in range(step, len(shards.pieces) + step, step):
            window = coming.result()
            if start < len(shards.pieces):
                coming = ahead.submit(fetch, start)
            while window:
                yield window.popleft()


def _read(shards: Shards, label: Labeller, piece: Piece) -> Batch:
    rows, content = shards.read(piece)
    return content, label(rows)
