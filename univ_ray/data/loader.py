"""Batches for a training worker: read once and kept if they fit, streamed in each epoch if not."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from univ_ray.data.shards import Batch, Piece, Shards, mixed_batches
from univ_ray.threads import ahead

Labeller = Callable[[pa.Table], np.ndarray]
_READERS = 4


@dataclass
class Loader:
    """Deals out batches. Each worker derives its own share from the seed and the epoch.

    Ray Data's streaming split would deal the blocks out by timing, which a resumed run could not
    repeat, and its tasks kept a stand-in GPU only 63 to 77% busy. So the worker's threads read.
    """

    shards: Shards
    label: Labeller
    batch_size: int  # for all workers together
    held: bool
    seed: int
    window_bytes: int  # that are shuffled together while streaming
    _held: dict[str, Batch] = field(default_factory=dict)

    @property
    def steps_per_epoch(self) -> int:
        return self.shards.of("train").rows // self.batch_size

    def training(self, epoch: int, rank: int, workers: int) -> Iterator[Batch]:
        """Yield this worker's batches of an epoch."""
        rng = np.random.default_rng([self.seed, epoch])
        size = self.batch_size // workers
        rows = self.steps_per_epoch * size
        if not self.held:
            share = self.shards.of("train").share(rank, rows, rng)
            window = self.window_bytes // share.row_bytes
            return mixed_batches(self._stream(share, window), size, window, rng)
        contents, labels = self._whole("train")
        share_of_rows = rng.permutation(len(labels))[rank * rows :][:rows]
        return ((contents[batch], labels[batch]) for batch in share_of_rows.reshape(-1, size))

    def rest_of_epoch(self, epoch: int, taken: int, rank: int, workers: int) -> Iterator[Batch]:
        """Yield this worker's batches of an epoch, after the first `taken`."""
        return itertools.islice(self.training(epoch, rank, workers), taken, None)

    def every_row(self, split: str, size: int, rank: int = 0, workers: int = 1) -> Iterator[Batch]:
        """Yield this worker's run of the split's rows. Together the workers see each row once."""
        shards = self.shards.of(split)
        first, end = (shards.rows * worker // workers for worker in (rank, rank + 1))
        chunks: Iterable[Batch]
        if self.held:
            contents, labels = self._whole(split)
            chunks = [(contents[first:end], labels[first:end])]
        else:
            chunks = self._stream(shards.span(first, end - first) if workers > 1 else shards)
        for contents, labels in chunks:
            for start in range(0, len(labels), size):
                yield contents[start : start + size], labels[start : start + size]

    def _stream(self, shards: Shards, window: int = 0) -> Iterator[Batch]:
        """Read so far ahead that the next `window` of rows is there when this one is used up."""
        depth = _READERS + window * len(shards.pieces) // max(1, shards.rows)
        return ahead(partial(_read, shards, self.label), shards.pieces, _READERS, depth)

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


class ElasticLoader(Loader):
    """Deals out every row in each epoch, in full batches, among any number of workers.

    An epoch is one order of the rows, whatever the workers, which they use up from its start. So a
    training that is resized goes on with the rows that it has not seen. When streaming, that holds
    but for the window that was being shuffled. The last batch is filled from the first rows.
    """

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.shards.of("train").rows // self.batch_size)

    def training(self, epoch: int, rank: int, workers: int) -> Iterator[Batch]:
        return self.rest_of_epoch(epoch, 0, rank, workers)

    def rest_of_epoch(self, epoch: int, taken: int, rank: int, workers: int) -> Iterator[Batch]:
        rng = np.random.default_rng([self.seed, epoch])
        first, end = (self.batch_size * worker // workers for worker in (rank, rank + 1))
        if not self.held:
            return self._stream_windows(rng, taken, first, end - first, workers)
        contents, labels = self._whole("train")
        order = np.resize(rng.permutation(len(labels)), (self.steps_per_epoch, self.batch_size))
        return ((contents[rows], labels[rows]) for rows in order[taken:, first:end])

    def _stream_windows(
        self, rng: np.random.Generator, taken: int, first: int, size: int, workers: int
    ) -> Iterator[Batch]:
        """Cut the shuffled shards into windows of whole steps, and read our part of each."""
        train, steps = self.shards.of("train"), self.steps_per_epoch
        pieces = tuple(train.pieces[index] for index in rng.permutation(len(train.pieces)))
        order = replace(train, pieces=2 * pieces)
        rows_a_window = self.window_bytes // train.row_bytes
        length = max(1, rows_a_window * workers // self.batch_size)
        parts = {}
        for start in range(taken - taken % length, steps, length):
            count = min(length, steps - start)
            parts[start] = order.span(start * self.batch_size + count * first, count * size).pieces
        needed = replace(train, pieces=tuple(itertools.chain(*parts.values())))
        chunks, seed = self._stream(needed, rows_a_window), int(rng.integers(2**63))
        for start, part in parts.items():
            contents, labels = map(
                np.concatenate, zip(*itertools.islice(chunks, len(part)), strict=True)
            )
            shuffled = np.random.default_rng([seed, start, first]).permutation(len(labels))
            for rows in shuffled.reshape(-1, size)[max(0, taken - start) :]:
                yield contents[rows], labels[rows]


def read_batches(shards: Shards, label: Labeller) -> Iterator[Batch]:
    """Yield each piece's contents and labels."""
    return (_read(shards, label, piece) for piece in shards.pieces)


def _read(shards: Shards, label: Labeller, piece: Piece) -> Batch:
    rows, content = shards.read(piece)
    return content, label(rows)
