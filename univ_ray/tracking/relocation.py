"""Pointing an output folder's MLflow database at the artifacts beside it, wherever it now lies.

MLflow records absolute URIs and has no call that changes them, so this edits its tables.
"""

import contextlib
import re
import sqlite3
from pathlib import Path

from univ_ray.storage import Location

ARTIFACTS = "mlartifacts"
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_ARTIFACT_URI = re.compile(rf".*/{ARTIFACTS}(/.+)?")


def artifact_root(out: Location) -> str:
    """Return the URI of an output folder's artifacts."""
    folder = out / ARTIFACTS
    return str(folder) if folder.scheme else Path(folder.path).as_uri()


def relocate_artifacts(database_file: Location, out: Location) -> None:
    """Make the URIs in a local database name `out`. If they all do, nothing is written."""
    with contextlib.closing(sqlite3.connect(database_file.path)) as database, database:
        for table, column in _URI_COLUMNS:
            for row, uri in database.execute(f"SELECT rowid, {column} FROM {table}").fetchall():
                if uri and (moved := _relocate(uri, out)) != uri:
                    update = f"UPDATE {table} SET {column} = ? WHERE rowid = ?"
                    database.execute(update, (moved, row))


def _relocate(uri: str, out: Location) -> str:
    if not (match := _ARTIFACT_URI.fullmatch(uri)):
        return uri
    moved = artifact_root(out) + (inside := match[1] or "")
    if moved != uri and inside and uri.startswith("file:"):
        # A job with another --out may have logged to this database, and kept its artifacts.
        is_here = (out / f"{ARTIFACTS}{inside}").exists()
        if not is_here and Location.of(uri).exists():
            return uri
    return moved
