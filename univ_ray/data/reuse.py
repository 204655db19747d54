"""Taking rows over from the shards of an earlier version of a data set."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.shards import Piece
from univ_ray.storage import Location


@dataclass(frozen=True)
class Earlier:
    """A finished stage's shards. A position counts through their rows; -1 stands for a new row."""

    folder: Location
    pieces: tuple[Piece, ...]

    def cells(self, column: str, positions: np.ndarray) -> pa.ChunkedArray | None:
        """Read a column's cells at these positions, in order. Positions of -1 are skipped."""
        positions = positions[positions >= 0]
        if not len(positions):
            return None
        ends = np.cumsum([piece.stop for piece in self.pieces])
        homes = np.searchsorted(ends, positions, side="right")
        parts = []
        for home in np.unique(homes):
            piece = self.pieces[home]
            stored = pq.ParquetFile((self.folder / piece.file).open()).read([column])
            parts.append(stored.take(positions[homes == home] - ends[home] + piece.stop))
        return pa.concat_tables(parts)[column].take(np.argsort(np.argsort(homes, kind="stable")))


def interleave(positions: np.ndarray, old: pa.ChunkedArray | None, new: pa.Array) -> pa.Array:
    """Put the cells that were taken over and the new ones in the order of `positions`."""
    if old is None:
        return new
    both = pa.concat_arrays([*old.chunks, new.cast(old.type)])
    return both.take(np.argsort(np.argsort(positions < 0, kind="stable")))
