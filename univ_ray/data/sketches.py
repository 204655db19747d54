"""Sketches, the thumbnails by which copies are proposed, and their perceptual hashes."""

import functools
import hashlib
import math

import numpy as np
import pyarrow as pa
from PIL import Image

Pairs = tuple[np.ndarray, np.ndarray]  # row numbers

SKETCH_FORMAT = 3  # Raise it when `sketch_of` changes, so that remembered sketches are made anew.
SKETCHED_SIDE = 64  # the least side at which an image is decoded for `sketch_of`
SIDE = 20
SKETCH = np.dtype(
    [
        ("grey", np.uint8, (SIDE, SIDE)),
        ("colour", np.uint8, 3),
        ("aspect", np.int8),
        ("short_side", np.uint8),  # of the image, up to SKETCHED_SIDE
    ]
)
ASPECT_STEPS = 16  # in a doubling of width over height
HASH_BYTES = 16
ORIENTATIONS = 8  # four quarter turns, each also mirrored
BATCH = 2**13  # sketches that are worked on at once
_HASHED_FREQUENCIES = 12  # along each side
_SORT_ORDERS = 24
_SORT_REACH = 3
_MAX_GREY_GAP = 7.0  # the root of the mean squared difference
_MAX_COLOUR_GAP = 6
_MAX_DETAIL_GAP = 0.7  # the difference of the gradients, as a share of the gradients


def sketch_of(image: Image.Image) -> bytes:
    """Shrink an RGB image to one `SKETCH`: its grey levels, mean colour and shape."""
    small = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    aspect = np.clip(round(ASPECT_STEPS * math.log2(image.width / image.height)), -127, 127)
    shape = np.array([aspect, min(*image.size, SKETCHED_SIDE)], np.int8)
    return small.convert("L").tobytes() + small.reduce(SIDE).tobytes() + shape.tobytes()


class Sketches:
    """The sketches of a column, indexed by arrays of row numbers, without copying the column."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.chunks = [chunk for chunk in column.chunks if len(chunk)]
        self.starts = np.cumsum([0, *map(len, self.chunks)])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        sketches = np.empty(len(rows), SKETCH)
        order = np.argsort(rows)
        by_chunk = np.split(order, np.searchsorted(rows[order], self.starts[1:-1]))
        for chunk, start, places in zip(self.chunks, self.starts, by_chunk, strict=False):
            if len(places):
                values = chunk.take(rows[places] - start).buffers()[2]
                sketches[places] = np.frombuffer(values, SKETCH, len(places))
        return sketches

    def hashes(self, rows: np.ndarray, orientation: int = 0) -> np.ndarray:
        """Return the rows' perceptual hashes, `HASH_BYTES` each, in one of the `ORIENTATIONS`."""
        mirrored, quarter_turns = divmod(orientation, 4)
        hashes = np.empty((len(rows), HASH_BYTES), np.uint8)
        for start in range(0, len(rows), BATCH):
            grey = self[rows[start : start + BATCH]]["grey"]
            grey = np.rot90(grey[..., ::-1] if mirrored else grey, quarter_turns, (1, 2))
            projections = grey.reshape(-1, SIDE**2) @ _hash_planes()
            hashes[start : start + BATCH] = np.packbits(projections > 1e-6, axis=1)
        return hashes


@functools.cache
def _hash_planes() -> np.ndarray:
    """Return random mixtures of the low frequencies. Their signs are the hash's bits (SimHash).

    Saved models hold such hashes, so the mixtures come from SHAKE, which no release changes.
    """
    frequencies = np.arange(_HASHED_FREQUENCIES)
    waves = np.cos(np.outer(frequencies, np.arange(SIDE) + 0.5) * np.pi / SIDE)
    # A photograph's amplitudes fall as 1 / frequency.
    weights = np.hypot(*np.meshgrid(frequencies, frequencies)).reshape(-1, 1)
    noise = hashlib.shake_128(b"univ_ray").digest(len(weights) * HASH_BYTES * 8)
    mixtures = np.frombuffer(noise, np.uint8).reshape(len(weights), -1) - 127.5
    return np.kron(waves, waves).T @ (weights * mixtures)


def close_pairs(hashes: np.ndarray, max_bits: int) -> Pairs:
    """Find pairs of hashes that differ in at most `max_bits`, in n log n time.

    Hashes are compared if they sort side by side under some order of their bits (Charikar, 2002).
    """
    count = len(hashes)
    words = np.ascontiguousarray(hashes).view(np.uint64)
    rng = np.random.default_rng(0)
    codes = np.empty(0, np.int64)
    keys = np.empty(count, np.uint64)
    for _ in range(_SORT_ORDERS):
        bits = rng.permutation(8 * HASH_BYTES)[:64]
        for start in range(0, count, BATCH):
            chosen = np.unpackbits(hashes[start : start + BATCH], axis=1).take(bits, axis=1)
            keys[start : start + BATCH] = np.packbits(chosen).view(np.uint64)
        order = np.argsort(keys, kind="stable")
        in_order = words[order]
        for step in range(1, _SORT_REACH + 1):
            close = np.bitwise_count(in_order[:-step] ^ in_order[step:]).sum(1) <= max_bits
            low, high = np.sort([order[:-step][close], order[step:][close]], axis=0)
            codes = np.append(codes, low * count + high)
        codes = np.unique(codes)
    return np.divmod(codes, max(count, 1))


def sketch_gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return how far each pair's grey levels differ, or infinity unless they are near-identical.

    Flat pictures all have close grey levels, so their detail must agree too.
    """

    def detail(grey: np.ndarray) -> np.ndarray:
        return np.sqrt(sum(np.square(np.diff(grey, axis=axis)).sum((1, 2)) for axis in (1, 2)))

    grey, other_grey = first["grey"].astype(np.float32), second["grey"].astype(np.float32)
    gaps = np.sqrt(np.square(grey - other_grey).mean((1, 2)))
    alike = (gaps <= _MAX_GREY_GAP) & have_same_colour(first["colour"], second["colour"])
    least_detail = np.minimum(detail(grey), detail(other_grey))
    alike &= detail(grey - other_grey) <= _MAX_DETAIL_GAP * least_detail
    return np.where(alike, gaps, np.inf)


def have_same_colour(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first.astype(np.int16) - second).max(1) <= _MAX_COLOUR_GAP
