"""Opening Parquet files, with the class names that Hugging Face's `datasets` keeps in them."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.errors import InputError
from univ_ray.storage import Location

PARQUET_NAME = r"[^/]*\.parquet"


def open_parquet(file: Location, buffer: int = 2**20) -> pq.ParquetFile:
    """Open a file with a small buffer, so that a huge row group is never held whole."""
    try:
        return pq.ParquetFile(file.open(), buffer_size=buffer, pre_buffer=False)
    except pa.ArrowException as error:
        raise InputError(f"{file}: not a Parquet file ({error}).") from None


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Give the names of each column that is a ClassLabel, or a list of them."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {column: names for column in schema.names if (names := _names(features.get(column)))}


class Name(str):
    """A class's name that is known to be one, whatever it looks like."""


def with_names(cells: list[Any], names: list[str] | None, file: Location) -> list[Any]:
    """Replace the numbers by their classes' names. -1 stands for none."""
    known = {number: Name(name) for number, name in enumerate(names or [])}

    def named(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(named, cell))
        if isinstance(cell, int) and cell != -1 and cell not in known:
            raise InputError(f"{file}: label {cell} has no name in the metadata.")
        return known.get(cell) if isinstance(cell, int) else cell

    return list(map(named, cells)) if names else cells


def _names(feature: Any) -> list[str] | None:
    if isinstance(feature, list) and feature:
        return _names(feature[0])
    if isinstance(feature, dict):
        return feature.get("names") or _names(feature.get("feature"))
    return None
