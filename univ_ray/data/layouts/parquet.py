"""Parquet as Hugging Face's `datasets` writes it: an image struct, and labels with their names."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import (
    SPLIT_COLUMNS,
    Sample,
    Samples,
    Skipped,
    Task,
    collect,
    group_column,
    parse_split,
    split_of_file,
)
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

PARQUET_NAME = r"[^/]*\.parquet"
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")


def read_parquet(tree: Tree, files: list[str], labelled: bool = True) -> Samples:
    samples: list[Sample] = []
    skipped: list[Skipped] = []
    task: Task = "single-label"
    for file in tree.stat(files):
        where = tree.root / file.path
        parquet = open_parquet(where)
        _image_column(parquet.schema_arrow, where)
        values: list[Any] = [[]] * parquet.metadata.num_rows
        names = None
        if labelled:
            column, names = label_column(parquet.schema_arrow, where)
            values = parquet.read([column])[column].to_pylist()
        splits = row_splits(parquet, where, file.path)
        groups = group_names(parquet, tree.group_column).to_pylist()
        for row, value in enumerate(values):
            name = f"{file.path}#{row}"
            if isinstance(value, list):
                task = "multi-label"
            elif value is None or value == -1:
                skipped.append(Skipped(name, "it has no class"))
                continue
            labels = value if isinstance(value, list) else [value]
            numbered = names if all(isinstance(label, int) for label in labels) else None
            if numbered and not all(0 <= label < len(numbered) for label in labels):
                raise InputError(f"{where}, row {row}: label {value} has no name in the metadata.")
            labels = [numbered[label] if numbered else str(label) for label in labels]
            samples.append(Sample(name, file, labels, splits[row], part=row, group=groups[row]))
    return collect(tree.root, samples, task, skipped)


def open_parquet(file: Location) -> pq.ParquetFile:
    """Open a file with a small buffer, so that a huge row group is never held whole."""
    try:
        return pq.ParquetFile(file.open(), buffer_size=2**20, pre_buffer=False)
    except pa.ArrowException as error:
        raise InputError(f"{file}: not a Parquet file ({error}).") from None


def parquet_images(file: Location, rows: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the encoded images of these rows, reading only the row groups that hold them."""
    parquet = open_parquet(file)
    column = _image_column(parquet.schema_arrow, file)
    first, last = min(rows), max(rows)
    end = 0
    for group in range(parquet.num_row_groups):
        start, end = end, end + parquet.metadata.row_group(group).num_rows
        if end <= first or start > last:
            continue
        for batch in parquet.iter_batches(64, [group], [column]):
            for row in sorted(rows.intersection(range(start, start + len(batch)))):
                value = batch[column][row - start].as_py()
                yield row, (value["bytes"] if isinstance(value, dict) else value) or b""
            start += len(batch)
            if start > last:
                return


def holds_images(file: Location) -> bool:
    try:
        return bool(_image_column(pq.read_schema(file.open()), file))
    except (InputError, pa.ArrowException):
        return False


def row_splits(parquet: pq.ParquetFile, file: Location, path: str) -> list[str]:
    for column in parquet.schema_arrow.names:
        if column.casefold() in SPLIT_COLUMNS:
            cells = parquet.read([column])[column].to_pylist()
            where = f"{file}, column {column!r}"
            split_of = {cell: parse_split(cell, where) for cell in dict.fromkeys(cells)}
            return [split_of[cell] for cell in cells]
    return [split_of_file(path)] * parquet.metadata.num_rows


def group_names(parquet: pq.ParquetFile, wanted: str | None) -> pa.Array:
    """Read the name of each row's group, which is empty where it has none."""
    names = parquet.schema_arrow.names
    index = group_column(names, wanted)
    if index is None or pa.types.is_nested(parquet.schema_arrow.types[index]):
        return pa.repeat("", parquet.metadata.num_rows)
    return parquet.read([names[index]])[0].combine_chunks().cast(pa.string()).fill_null("")


def _image_column(schema: pa.Schema, file: Location) -> str:
    columns = [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if "image" in columns:
        return "image"
    if len(columns) != 1:
        raise InputError(
            f"{file}: one column of encoded images is needed, and its columns are "
            f"{some(schema.names)}. Name that column `image`."
        )
    return columns[0]


def label_column(schema: pa.Schema, file: Location) -> tuple[str, list[str] | None]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    named = {column: names for column in schema.names if (names := _names(features.get(column)))}
    usual = [c for name in _LABEL_COLUMNS for c in schema.names if c.casefold() == name]
    if not usual and len(named) != 1:
        raise InputError(
            f"{file}: cannot tell which of {some(schema.names)} is the label. Name it `label`."
        )
    column = (usual or list(named))[0]
    return column, named.get(column)


def _names(feature: Any) -> list[str] | None:
    """The names of a ClassLabel, alone or in a list."""
    if isinstance(feature, list) and feature:
        return _names(feature[0])
    if isinstance(feature, dict):
        return feature.get("names") or _names(feature.get("feature"))
    return None
