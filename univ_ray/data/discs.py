"""Proposing altered copies: sketches that show the same disc, turned, mirrored, moved or scaled.

Each image is indexed by the disc at its centre. A query tries discs at many places and sizes.
A disc is described by Fourier-Bessel coefficients, of which a turn changes only the phases.
"""

import functools
from dataclasses import dataclass

import numpy as np

from univ_ray.data.sketches import ASPECT_STEPS, BATCH, SIDE, Sketches

_GRID = 22  # pixels along the short side, to which a sketch is resampled
_RADIUS = 0.365  # of the central disc, as a share of the short side; it avoids filled corners
_SCALES = np.array([0.8, 0.89, 1, 1.12, 1.25])
_MAX_SHIFT = 4  # pixels of the grid
_WINDOW = 20  # pixels of the grid, which hold the largest disc
_MAX_FREQUENCY = 16.5  # radians along the radius
_INDEXED_FREQUENCY = 13.5  # Higher ones only rank the candidates.
_ANGLES = 72
_CELL_SIZE = 256  # images
_MAX_CELLS = 2048
_PROBES = 6  # cells that each disc of a query is compared with
_CANDIDATES = 24  # for each query; the best few become proposals
_PROPOSALS = 5
_MIN_CORRELATION = 0.8
# A smaller image has too little detail to confirm a crop or a turn, so it tries its centre alone.
_SMALL_SIDE = 48
_MIN_SMALL_CORRELATION = 0.99
_QUERIES_AT_ONCE = 128
_SHIFTS = np.array(
    [(x, y) for y in range(-_MAX_SHIFT, _MAX_SHIFT + 1) for x in range(-_MAX_SHIFT, _MAX_SHIFT + 1)]
)

# `pose` takes the second image's coordinates to the first's. Both run from the centre, in units of
# the short side.
PROPOSAL = np.dtype(
    [("first", np.int64), ("second", np.int64), ("pose", np.float32, (2, 3)), ("score", np.float32)]
)


@dataclass(frozen=True)
class DiscIndex:
    """The central discs of some rows, sorted into cells of similar ones (an inverted file)."""

    rows: np.ndarray
    discs: np.ndarray  # int8; real and imaginary parts alternate
    centres: np.ndarray
    starts: np.ndarray  # of the cells

    @classmethod
    def build(cls, sketches: Sketches, rows: np.ndarray) -> "DiscIndex":
        """Index the rows, which must come in a random order: the first are the cells' centres."""
        discs = np.empty((len(rows), 2 * len(_modes()[0])), np.int8)
        for start in range(0, len(rows), BATCH):
            central = _describe(sketches[rows[start : start + BATCH]], central=True)[:, 0]
            parts = central.view(np.float32)
            largest = np.abs(parts).max(1, keepdims=True) + 1e-9
            discs[start : start + BATCH] = np.rint(127 * parts / largest)
        centres = _invariants(_unpack(discs[: min(-(-len(rows) // _CELL_SIZE), _MAX_CELLS)]))
        batches = np.split(discs, range(BATCH, len(rows), BATCH))
        cells = np.concatenate([(_invariants(_unpack(b)) @ centres.T).argmax(1) for b in batches])
        order = np.argsort(cells, kind="stable")
        starts = np.searchsorted(cells[order], np.arange(len(centres) + 1))
        return cls(rows[order], discs[order], centres, starts)

    def propose(self, queries: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Return a few `PROPOSAL`s at most for each query. Queries are rows and their sketches."""
        rows, sketches = queries
        cells = [_invariants(_unpack(cell)) for cell in np.split(self.discs, self.starts[1:-1])]
        is_small = sketches["short_side"] < _SMALL_SIDE
        kept = []
        for central, least in ((False, _MIN_CORRELATION), (True, _MIN_SMALL_CORRELATION)):
            chosen = np.flatnonzero(is_small == central)
            for start in range(0, len(chosen), _QUERIES_AT_ONCE):
                batch = chosen[start : start + _QUERIES_AT_ONCE]
                discs = _describe(sketches[batch], central)
                candidates, tried = self._search(cells, rows[batch], _invariants(discs))
                proposals = self._rank(rows[batch], discs, candidates, tried)
                kept.append(proposals[proposals["score"] >= least])
        return np.concatenate(kept)

    def _search(
        self, cells: list[np.ndarray], rows: np.ndarray, invariants: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's candidates, as places in the index, and the disc that found each."""
        count, discs_each, width = invariants.shape
        vectors = invariants.reshape(-1, width)
        probes = min(_PROBES, len(cells))
        probed = np.concatenate(
            [
                np.argpartition(-(batch @ self.centres.T), probes - 1, axis=1)[:, :probes].ravel()
                for batch in np.split(vectors, range(BATCH, len(vectors), BATCH))
            ]
        ).astype(np.int16)
        order = np.argsort(probed, kind="stable")
        bounds = np.searchsorted(probed[order], np.arange(len(cells) + 1))
        cosines: np.ndarray = np.full(len(probed), -1, np.float32)
        nearest: np.ndarray = np.zeros(len(probed), np.int64)
        for number, cell in enumerate(cells):
            if not len(cell):
                continue
            start, visits = self.starts[number], order[bounds[number] : bounds[number + 1]]
            is_itself = rows[:, None] == self.rows[start : start + len(cell)]
            itself = np.where(is_itself.any(1), is_itself.argmax(1), -1)
            step = max(1, 2**18 // len(cell))
            for batch in np.split(visits, range(step, len(visits), step)):
                scores = vectors[batch // probes] @ cell.T
                skipped = itself[batch // probes // discs_each]
                scores[skipped >= 0, skipped[skipped >= 0]] = -1
                best = scores.argmax(1)
                cosines[batch], nearest[batch] = scores[np.arange(len(batch)), best], start + best
        cosines, nearest = cosines.reshape(count, -1), nearest.reshape(count, -1)
        picks = np.empty((count, _CANDIDATES), np.int64)
        for query, ranked in enumerate(np.argsort(-cosines, axis=1)[:, : 16 * _CANDIDATES]):
            firsts = np.sort(np.unique(nearest[query, ranked], return_index=True)[1])
            picks[query] = ranked[np.resize(firsts, _CANDIDATES)]
        return np.take_along_axis(nearest, picks, 1), picks // probes

    def _rank(
        self, rows: np.ndarray, discs: np.ndarray, candidates: np.ndarray, tried: np.ndarray
    ) -> np.ndarray:
        """Find each candidate's best turn, mirroring and disc, and keep the best candidates."""
        orders = _modes()[0]
        angles = np.arange(_ANGLES) * 2 * np.pi / _ANGLES
        turns = np.exp(1j * np.outer(angles, orders)).astype(np.complex64)
        central = _unpack(self.discs[candidates])
        for _ in range(2):
            chosen = np.take_along_axis(discs, tried[:, :, None], 1)
            products = np.stack([chosen * central.conj(), chosen * central], 2)
            by_turn = products.view(np.float32) @ turns.view(np.float32).T
            mirrored, turn = np.divmod(by_turn.reshape(*tried.shape, -1).argmax(2), _ANGLES)
            turned = np.where(mirrored[:, :, None], central.conj(), central) * turns[turn]
            by_disc = turned.view(np.float32) @ discs.view(np.float32).transpose(0, 2, 1)
            tried, scores = by_disc.argmax(2), by_disc.max(2)
        scales, shifts = _placements(central=discs.shape[1] == 1)
        cos, sin = scales[tried] * np.cos(angles[turn]), scales[tried] * np.sin(angles[turn])
        flip, (x, y) = 1 - 2 * mirrored, np.moveaxis(shifts[tried], 2, 0) / _GRID
        proposals = np.empty(candidates.shape, PROPOSAL)
        proposals["first"], proposals["second"] = rows[:, None], self.rows[candidates]
        pose = np.stack([cos, sin * flip, x, -sin, cos * flip, y], 2)
        proposals["pose"] = pose.reshape(*tried.shape, 2, 3)
        proposals["score"] = np.where(proposals["first"] == proposals["second"], -1, scores)
        best = np.argsort(-proposals["score"], axis=1, kind="stable")[:, :_PROPOSALS]
        return np.take_along_axis(proposals, best, 1).ravel()


@functools.cache
def _modes() -> tuple[np.ndarray, np.ndarray]:
    """Return each coefficient's angular order and radial frequency."""
    from scipy.special import jn_zeros

    modes = [(m, k) for m in range(16) for k in jn_zeros(m, 8) if k <= _MAX_FREQUENCY]
    orders, frequencies = zip(*modes, strict=True)
    return np.array(orders), np.array(frequencies)


@functools.cache
def _filters() -> np.ndarray:
    """Return pixels of a window x scales x coefficients, with real and imaginary parts in turn."""
    from scipy.special import jv

    orders, frequencies = _modes()
    x, y = np.meshgrid(*[np.arange(_WINDOW) - (_WINDOW - 1) / 2] * 2)
    distances, ring = np.unique(np.hypot(x, y), return_inverse=True)
    phases = np.exp(-1j * np.arctan2(y, x).reshape(-1, 1) * orders)
    filters = []
    for scale in _SCALES:
        radii = distances[:, None] / (_RADIUS * _GRID * scale)
        window = np.clip(2.5 * (1 - radii), 0, 1)[ring.ravel()]
        waves = jv(orders, radii * frequencies)[ring.ravel()] * phases * window
        waves -= window * waves.sum(0) / window.sum()  # Brightness counts for nothing.
        # A photograph's amplitudes fall as 1 / frequency.
        filters.append(waves / np.linalg.norm(waves, axis=0) * frequencies**1.25)
    return np.ascontiguousarray(np.stack(filters, 1), np.complex64).view(np.float32)


@functools.cache
def _placements(central: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the shift of each disc of a query."""
    if central:
        return np.ones(1), np.zeros((1, 2))
    return np.tile(_SCALES, len(_SHIFTS)), np.repeat(_SHIFTS, len(_SCALES), axis=0)


@functools.cache
def _resampling(stretch: int) -> np.ndarray:
    """Return the Lanczos weights from one side of a sketch to the middle of the grid."""
    size = _WINDOW + 2 * _MAX_SHIFT
    step = SIDE / _GRID / 2 ** (stretch / ASPECT_STEPS)
    places = np.clip((np.arange(size) - (size - 1) / 2) * step + (SIDE - 1) / 2, 0, SIDE - 1)
    gaps = places[:, None] - np.arange(SIDE)
    weights = np.sinc(gaps) * np.sinc(gaps / 3) * (np.abs(gaps) < 3)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _describe(sketches: np.ndarray, central: bool = False) -> np.ndarray:
    """Return sketches x discs x complex coefficients, of unit length for each disc."""
    aspects = sketches["aspect"].tolist()
    down = np.stack([_resampling(max(-aspect, 0)) for aspect in aspects])
    across = np.stack([_resampling(max(aspect, 0)) for aspect in aspects])
    grey = sketches["grey"].astype(np.float32)
    grids = down @ (grey - grey.mean((1, 2), keepdims=True)) @ across.transpose(0, 2, 1)
    windows = np.lib.stride_tricks.sliding_window_view(grids, (_WINDOW, _WINDOW), (1, 2))
    filters = _filters()
    if central:
        windows, filters = windows[:, _MAX_SHIFT, _MAX_SHIFT], filters[:, _SCALES == 1]
    parts = windows.reshape(-1, _WINDOW**2) @ filters.reshape(_WINDOW**2, -1)
    return _normalise(parts.reshape(len(sketches), -1, filters.shape[2])).view(np.complex64)


def _unpack(discs: np.ndarray) -> np.ndarray:
    return _normalise(discs.astype(np.float32)).view(np.complex64)


def _invariants(discs: np.ndarray) -> np.ndarray:
    """Return unit vectors that no turn or mirroring changes: products within each angular order."""
    orders, frequencies = _modes()
    flat = discs.reshape(-1, len(orders)).T
    real, imaginary = np.ascontiguousarray(flat.real), np.ascontiguousarray(flat.imag)
    indexed = frequencies <= _INDEXED_FREQUENCY
    parts = list(real[indexed & (orders == 0)])
    for order in range(1, orders[indexed].max() + 1):
        modes = np.flatnonzero(indexed & (orders == order))
        x, y = real[modes], imaginary[modes]
        length = np.sqrt((x * x + y * y).sum(0)) + 1e-9
        for i, j in zip(*np.triu_indices(len(modes)), strict=True):
            parts.append((x[i] * x[j] + y[i] * y[j]) * (1 if i == j else 2**0.5) / length)
    return _normalise(np.stack(parts).T.copy()).reshape(*discs.shape[:-1], len(parts))


def _normalise(vectors: np.ndarray) -> np.ndarray:
    vectors /= np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None] + 1e-9
    return vectors
