"""A target without its test split, for runs that choose settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from univ_ray.data.draws import stratified_choice
from univ_ray.data.samples import Task, truth_of, with_column
from univ_ray.data.shards import Piece, Shards
from univ_ray.data.splits import VALIDATION_SHARE


@dataclass(frozen=True)
class Resplit(Shards):
    """A view of stored shards in which the rows are assigned to other splits."""

    stored: Shards
    selected: Mapping[tuple[str, str], np.ndarray]  # the rows, by file and new split

    def read(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        positions = self.selected[piece.file, piece.split][piece.start : piece.stop]
        rows, content = self.stored.read(piece._replace(start=0, stop=int(positions[-1]) + 1))
        splits = pa.array([piece.split] * len(positions))
        rows = rows.take(positions).drop_columns("split").append_column("split", splits)
        return rows, content[positions]

    def listing(self) -> pa.Table:
        tables = []
        for piece in self.pieces:
            positions = self.selected[piece.file, piece.split][piece.start : piece.stop]
            whole = piece._replace(start=0, stop=int(positions[-1]) + 1)
            rows = replace(self.stored, pieces=(whole,)).listing().take(positions)
            tables.append(with_column(rows, "split", pa.repeat(piece.split, len(positions))))
        return pa.concat_tables(tables)


def without_test(
    shards: Shards, classes: int, task: Task, groups: np.ndarray | None = None
) -> Resplit:
    """Put the validation split in the test split's place, and draw a new one from train."""
    train = shards.of("train").pieces
    truths = (truth_of(replace(shards, pieces=(p,)).listing(), classes, task) for p in train)
    strata = np.concatenate([truth.argmax(1) if truth.ndim == 2 else truth for truth in truths])
    if groups is not None:
        groups = groups[shards.of("train").listing()["row"].to_numpy()]
    drawn = stratified_choice(strata, VALIDATION_SHARE, np.random.default_rng(0), groups)
    selected = {(piece.file, "test"): np.arange(piece.stop) for piece in shards.of("val").pieces}
    for piece, is_val in zip(
        train, np.split(drawn, np.cumsum([p.stop for p in train])), strict=False
    ):
        selected[piece.file, "train"] = np.flatnonzero(~is_val)
        selected[piece.file, "val"] = np.flatnonzero(is_val)
    pieces = tuple(Piece(*where, 0, len(rows)) for where, rows in selected.items() if len(rows))
    return Resplit(shards.folder, shards.codec, pieces, shards, selected)
