"""Reading Parquet files as a table, with the class names that Hugging Face keeps in them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.layouts.columns import is_label_header
from univ_ray.data.layouts.labels import name_classes
from univ_ray.data.layouts.table import Column, Table
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import split_of_file
from univ_ray.errors import InputError
from univ_ray.storage import Location

PARQUET_NAME = r"[^/]*\.parquet"
BINARY = (pa.binary(), pa.large_binary())


def open_parquet(file: Location, buffer: int = 2**20) -> pq.ParquetFile:
    """Open a file with a small buffer, so that a huge row group is never held whole."""
    try:
        return pq.ParquetFile(file.open(), buffer_size=buffer, pre_buffer=False)
    except pa.ArrowException as error:
        raise InputError(f"{file}: not a Parquet file ({error}).") from None


def read_parquet_table(tree: Tree, paths: Sequence[str]) -> Table:
    """Join the files' rows. Only columns of single values are spare."""
    footers = [open_parquet(tree.root / path).metadata for path in paths]
    rows = sum(footer.num_rows for footer in footers)
    types = {f.name: f.type for footer in footers for f in footer.schema.to_arrow_schema()}
    columns = [Column(n, name, _read_cells(tree, paths, name)) for n, name in enumerate(types, 1)]
    table = Table(tree.root / paths[0], tree.options, range(1, rows + 1), columns)
    table.spare = [c for c in columns if not (types[c.name].num_fields or types[c.name] in BINARY)]
    return table


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Give the names of each column that is a ClassLabel, or a list of them."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {column: names for column in schema.names if (names := _names(features.get(column)))}


def _read_cells(tree: Tree, paths: Sequence[str], name: str) -> Iterator[Any]:
    for path in paths:
        parquet = open_parquet(file := tree.root / path)
        if name in parquet.schema_arrow.names:
            cells = parquet.read([name])[name].to_pylist()
            cells = [cell.get("path", cell) if isinstance(cell, dict) else cell for cell in cells]
            yield from name_classes(cells, class_names(parquet.schema_arrow).get(name), file)
        elif is_label_header(name) and split_of_file(path) != "test":
            raise InputError(f"{file}: it has no column {name!r}, as the other files do. Add it.")
        else:
            yield from [None] * parquet.metadata.num_rows


def _names(feature: Any) -> list[str] | None:
    if isinstance(feature, list) and feature:
        return _names(feature[0])
    if isinstance(feature, dict):
        return feature.get("names") or _names(feature.get("feature"))
    return None
