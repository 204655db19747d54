"""Finding the copies of a picture, also where it was resized or saved again.

A perceptual hash proposes pairs, and their sketches decide. The cost grows as n log n.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image

from univ_ray.runtime.memory import release_unused

Pairs = tuple[np.ndarray, np.ndarray]  # row numbers

_SIDE = 16
_BYTES = _SIDE**2 + 3
_ORDERS = 24  # of the hash's bits; rows that sort side by side in one of them are compared
_REACH = 3
_MOST_BITS = 16
_MOST_GREY = 6.0  # the root of the mean squared difference, and the difference in mean colour
_MOST_DETAIL = 0.7  # the difference of the gradients, as a share of the gradients
_AT_ONCE = 2**14


def sketch_of(image: Image.Image) -> bytes:
    """Shrink an RGB image to 16 x 16 grey levels, followed by its mean colour."""
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return small.convert("L").tobytes() + small.reduce(_SIDE).tobytes()


def copy_sets(table: pa.Table) -> np.ndarray:
    """Number the rows of a scanned table, so that copies of one picture have one number."""
    release_unused()
    drawn = np.flatnonzero(table["sketch"].is_valid())
    # Sorted, so that the pairs do not depend on the files' names.
    order = np.argsort(table["content"].to_numpy()[drawn], kind="stable")
    pairs = _near_pairs(_Sketches(table["sketch"]), order)
    near = [(drawn[one], drawn[other]) for one, other in pairs]
    return components(len(table), [equal_pairs(table["content"].to_numpy()), *near])


def equal_pairs(values: np.ndarray) -> Pairs:
    """Pair each row with the first that has its value."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.arange(len(values)), firsts[inverse]


def components(rows: int, pairs: list[Pairs]) -> np.ndarray:
    """Number the sets of rows that the pairs connect."""
    from scipy.sparse import coo_array, csgraph

    ends = tuple(np.concatenate(side) for side in zip(*pairs, strict=True))
    graph = coo_array((np.ones(len(ends[0]), bool), ends), (rows, rows))
    return csgraph.connected_components(graph, directed=False)[1]


class _Sketches:
    """A column's sketches, without its nulls, as views of Arrow's memory."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.blocks = []
        for chunk in column.chunks:
            if count := len(chunk) - chunk.null_count:
                _, offsets, values = chunk.buffers()
                first = np.frombuffer(offsets, np.int32)[chunk.offset]
                own = np.frombuffer(values, np.uint8, count * _BYTES, first).reshape(count, _BYTES)
                self.blocks += np.split(own, range(_AT_ONCE, count, _AT_ONCE))
        self.starts = np.cumsum([0, *map(len, self.blocks)])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), _BYTES), np.uint8)
        order = np.argsort(rows)
        runs = np.split(order, np.searchsorted(rows[order], self.starts[1:-1]))
        for block, start, own in zip(self.blocks, self.starts, runs, strict=False):
            found[own] = block[rows[own] - start]
        return found


def _near_pairs(sketches: _Sketches, rows: np.ndarray) -> Iterator[Pairs]:
    if len(rows) < 2:
        return
    starts = range(0, len(rows), _AT_ONCE)
    packed = [
        np.packbits(_hash_bits(sketches[rows[start : start + _AT_ONCE]]), axis=1)
        for start in starts
    ]
    rng = np.random.default_rng(0)
    proposed = []
    for _ in range(_ORDERS):  # Charikar (2002)
        places = rng.permutation(64)
        shuffled = (np.unpackbits(block, axis=1).take(places, axis=1) for block in packed)
        hashes = np.concatenate([np.packbits(bits).view(np.uint64) for bits in shuffled])
        order = np.argsort(hashes, kind="stable")
        for step in range(1, _REACH + 1):
            low, high = np.sort([order[:-step], order[step:]], axis=0)
            close = np.bitwise_count(hashes[low] ^ hashes[high]) <= _MOST_BITS
            proposed.append(low[close] * len(rows) + high[close])
    numbers = np.unique(np.concatenate(proposed))
    for start in range(0, len(numbers), _AT_ONCE):
        one, other = (rows[n] for n in np.divmod(numbers[start : start + _AT_ONCE], len(rows)))
        alike = _alike(sketches[one], sketches[other])
        yield one[alike], other[alike]


def _hash_bits(sketches: np.ndarray) -> np.ndarray:
    """The signs of the 8 x 8 lowest frequencies, as in pHash."""
    waves = np.cos(np.outer(np.arange(8), np.arange(_SIDE) + 0.5) * np.pi / _SIDE)
    return sketches[:, :-3] @ np.kron(waves, waves).T > 1e-6


def _alike(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Flat pictures are all close, so their detail must agree too."""

    def detail(sketches: np.ndarray) -> np.ndarray:
        grey = sketches[:, :-3].reshape(-1, _SIDE, _SIDE).astype(np.float32)
        return np.sqrt(sum(np.square(np.diff(grey, axis=axis)).sum((1, 2)) for axis in (1, 2)))

    gaps = one.astype(np.float32) - other
    close = np.square(gaps[:, :-3]).mean(1) <= _MOST_GREY**2
    close &= np.abs(gaps[:, -3:]).max(1) <= _MOST_GREY
    return close & (detail(gaps) <= _MOST_DETAIL * np.minimum(detail(one), detail(other)))
