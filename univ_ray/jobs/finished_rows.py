"""The rows that a long `embed` or `predict` has finished, from which the next run goes on."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.storage import Location, digest, replacing

_FORMAT = 1
_SAVE_SECONDS = 20


class FinishedRows:
    """Parquet files in a hidden folder beside the result. They serve only a run of the same `key`.

    Each row has an image's `id`, and the `stamp` that its file had, so a changed image is redone.
    """

    def __init__(self, result: Location, key: object) -> None:
        self._folder = result.parent / f".{result.name}.unfinished"
        self._prefix = digest([_FORMAT, key])
        self._unsaved: list[pa.Table] = []
        self._saved_at = time.monotonic()

    def read(self) -> Iterator[pa.Table]:
        """Yield what earlier runs saved, in order. A damaged file's images are simply redone."""
        for file in self._folder.children():
            if file.name.startswith(self._prefix):
                try:
                    rows = pq.read_table(file.open(), page_checksum_verification=True)
                except (pa.ArrowException, OSError):
                    continue
                yield rows

    def add(self, rows: pa.Table) -> None:
        self._unsaved.append(rows)
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._save()

    @contextlib.contextmanager
    def keeping(self) -> Iterator[FinishedRows]:
        """Save the latest rows if the block fails, and delete all if it succeeds."""
        try:
            yield self
        except BaseException:
            with contextlib.suppress(OSError):  # The first error says more.
                self._save()
            raise
        self._folder.remove_dir()

    def _save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        if unsaved:
            file = self._folder / f"{self._prefix}-{time.time_ns()}.parquet"
            with replacing(file.uri) as partial:
                pq.write_table(pa.concat_tables(unsaved), partial, write_page_checksum=True)
        self._saved_at = time.monotonic()
