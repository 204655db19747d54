"""Reading a table of images into columns, from text, JSON or Parquet."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.json_tables import read_json_lines, read_json_table
from univ_ray.data.layouts.line_tables import read_line_table
from univ_ray.data.layouts.parquet_files import class_names, open_parquet, with_names
from univ_ray.data.layouts.words import PATH_COLUMNS
from univ_ray.data.tables import (
    Row,
    column_name,
    is_number,
    padded,
    read_rows,
)
from univ_ray.errors import InputError
from univ_ray.storage import Location

TABLE_NAME = r"[^/]*\.(csv|tsv|txt|jsonl?|ndjson|lst|parquet)"


class Column(NamedTuple):
    name: str  # empty if the table has no header
    cells: list[Any]


@dataclass
class Table:
    file: Location
    lines: list[int]
    columns: list[Column]


def read_table(file: Location, finder: Finder) -> Table:
    """Read it without any title."""
    suffix = file.name.lower().rpartition(".")[2]
    if suffix == "parquet":
        return _parquet(file)
    if suffix == "json":
        header, rows = read_json_table(file, finder)
    elif suffix in ("jsonl", "ndjson"):
        header, rows = read_json_lines(file)
    else:
        header, rows = _text_rows(file, finder)
    cells = [padded(row, len(header), file) for row in rows]
    columns = [Column(name, [row[index] for row in cells]) for index, name in enumerate(header)]
    return Table(file, [row.line for row in rows], columns)


def _parquet(file: Location) -> Table:
    table = open_parquet(file).read()
    if not len(table):
        raise InputError(f"{file}: the file is empty.")
    names = class_names(table.schema)
    columns = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_struct(cells.type) and cells.type.get_field_index("path") >= 0:
            cells = cells.combine_chunks().field("path")
        columns.append(Column(name, with_names(cells.to_pylist(), names.get(name), file)))
    return Table(file, list(range(1, len(table) + 1)), columns)


def _text_rows(file: Location, finder: Finder) -> tuple[list[str], list[Row]]:
    """Find the header (empty names if there is none) and the rows below it."""
    given = finder.tree.options.values
    as_lines = read_line_table(file, finder) if given.get("image", "1") == "1" else None
    rows = as_lines or read_rows(file)
    first = len(rows)
    for is_image, among in ((is_image_name, rows), (finder.names_image, rows[:200])):
        if first == len(rows):
            first = next((i for i, row in enumerate(among) if any(map(is_image, row.cells))), first)
    comments = [row for row in rows[:first] if row.cells[0].startswith("#")]
    if len(comments) > 1:  # One alone may be the header.
        rows, first = [row for row in rows if row not in comments], first - len(comments)
    for index in reversed(range(min(first, len(rows) - 1))):
        header = rows[index].cells
        if len(header) > 1 and not set(map(column_name, header)).isdisjoint(PATH_COLUMNS):
            return header, [row for row in rows[index + 1 :] if row.cells != header]
    if first == len(rows):
        raise InputError(f"{file}: no image paths found. A manifest has a path and a label a row.")
    if first and sum(map(bool, rows[first - 1].cells)) >= max(2, len(rows[first].cells) - 1):
        return rows[first - 1].cells, [
            row for row in rows[first:] if row.cells != rows[first - 1].cells
        ]
    rows = rows[first:] if "label" in given else _labels_joined(rows[first:])
    return [""] * len(rows[0].cells), rows


def _labels_joined(rows: list[Row]) -> list[Row]:
    """Put the labels in one cell where rows without a header end in as many as each image has."""
    ends = ((max(i for i, cell in enumerate(cells) if cell), cells) for _, cells in rows)
    last = min((end for end, cells in ends if end and not is_image_name(cells[end])), default=0)
    firsts = {row.cells[last] for row in rows if row.cells[last:]}
    further = [cell for row in rows for cell in row.cells[last + 1 :] if cell]
    if 2 * sum(cell in firsts for cell in further) <= len(further) or all(map(is_number, further)):
        return rows
    return [Row(n, [*cells[:last], ";".join(filter(None, cells[last:]))]) for n, cells in rows]
