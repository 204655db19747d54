"""Arrays that a text tower has computed, kept in the user's cache so that it need not run again."""

import contextlib
import io
import sqlite3
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from univ_ray.storage import digest, user_cache

_FORMAT = 1
_LOCK_SECONDS = 30


class TextCache:
    """Maps texts to arrays, in one SQLite file for each model.

    A cache that cannot be read or written, as in a read-only home, only costs time.
    """

    def __init__(self, identity: object) -> None:
        """`identity` is a JSON value that holds all that the arrays depend on."""
        self.file = user_cache() / "texts" / f"{digest([_FORMAT, identity])}.sqlite"

    def read(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the arrays of those texts that it has."""
        arrays = {}
        with contextlib.suppress(OSError, sqlite3.Error), self._connect() as database:
            for text in texts:
                row = database.execute("SELECT npy FROM arrays WHERE text = ?", [text]).fetchone()
                if row:
                    arrays[text] = np.load(io.BytesIO(row[0]))
        return arrays

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        rows = [(text, _to_npy(array)) for text, array in arrays.items()]
        with contextlib.suppress(OSError, sqlite3.Error), self._connect() as database:
            database.executemany("INSERT OR IGNORE INTO arrays VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(self.file, _LOCK_SECONDS)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS arrays (text TEXT PRIMARY KEY, npy BLOB)")
            yield database


def _to_npy(array: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()
