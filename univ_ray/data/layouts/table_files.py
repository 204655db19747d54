"""Reading a table of images into columns, from text, JSON or Parquet."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from univ_ray.data.images import IMAGE_SUFFIXES, is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.parquet_files import class_names, open_parquet, with_names
from univ_ray.data.samples import split_named
from univ_ray.data.tables import Row, column_name, padded, read_rows, read_text
from univ_ray.errors import InputError
from univ_ray.storage import Location

TABLE_NAME = r"[^/]*\.(csv|tsv|txt|jsonl?|ndjson|lst|parquet)"
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file"),
    *("image", "img", "imagename", "imagefile", "imageid", "id", "dataimage"),
)
SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_LABEL_LINE = re.compile(rf'([^"\t]+?(?:{SUFFIX})) +([^,;|\t ].*)', re.IGNORECASE)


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
    if suffix in ("json", "jsonl", "ndjson"):
        header, rows = _from_records(_json(file) if suffix == "json" else _json_lines(file), file)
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


def _json(file: Location) -> dict[int, Any]:
    """Read a list of objects, or one object that gives each image its label."""
    try:
        content = json.loads(read_text(file))
    except ValueError as error:
        raise InputError(f"{file}: not valid JSON ({error}).") from None
    if isinstance(content, dict):
        pairs = ((k, v if isinstance(v, dict) else {"label": v}) for k, v in content.items())
        content = [{"path": name, **fields} for name, fields in pairs]
    return dict(enumerate(content if isinstance(content, list) else [content], start=1))


def _json_lines(file: Location) -> dict[int, Any]:
    records = {}
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        try:
            if line.strip():
                records[number] = json.loads(line)
        except ValueError:
            records[number] = None
            break
    return records


def _from_records(records: dict[int, Any], file: Location) -> tuple[list[str], list[Row]]:
    if not records:
        raise InputError(f"{file}: the file is empty.")
    flat = {}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{file}, record {number}: not a JSON object. Write one an image.")
        flat[number] = dict(_fields(record))
    header = list(dict.fromkeys(key for record in flat.values() for key in record))
    return header, [Row(n, [record.get(key, "") for key in header]) for n, record in flat.items()]


def _fields(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten a record. Label Studio has the image in `data`, and its choices in `annotations`."""
    for key, value in record.items():
        if (
            key == "annotations"
            and isinstance(value, list)
            and all(isinstance(v, dict) for v in value)
        ):
            results = (result for one in value for result in one.get("result", []))
            choices = sorted(
                {c for one in results for c in one.get("value", {}).get("choices", [])}
            )
            yield "label", choices if len(choices) > 1 else "".join(choices)
        elif isinstance(value, dict) and "choices" not in value:
            yield from ((f"{key}.{inner}", cell) for inner, cell in value.items())
        else:
            yield key.strip(), value


def _text_rows(file: Location, finder: Finder) -> tuple[list[str], list[Row]]:
    """Find the header (empty names if there is none) and the rows below it."""
    by_columns = finder.tree.options.values.get("image", "1") != "1"
    as_lines = None if by_columns else _path_label_lines(file) or _path_lines(file, finder)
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
    return [""] * len(rows[first].cells), rows[first:]


def _path_lines(file: Location, finder: Finder) -> list[Row] | None:
    """Read a bare list of paths, of which some hold spaces. None for any other table."""
    lines = enumerate(map(str.strip, read_text(file).splitlines()), start=1)
    rows = [Row(number, [line]) for number, line in lines if line]
    spaced = [line for _, (line,) in rows if " " in line][:50]
    is_bare = spaced and not re.search("[,;|\t]", spaced[-1])
    return rows if is_bare and 2 * sum(map(finder.is_path, spaced)) > len(spaced) else None


def _path_label_lines(file: Location) -> list[Row] | None:
    """Read `path label [split]` lines, in which both may hold spaces. None for any other table."""
    rows: list[Row] = []
    above = Row(0, [])
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if match := _PATH_LABEL_LINE.fullmatch(line.strip()):
            rows.append(Row(number, [match[1], match[2]]))
        elif is_image_name(line.strip()) and not re.search("[,;|\t]", line):
            rows.append(Row(number, [line.strip(), ""]))
        elif line.strip() and (rows or re.search(SUFFIX, line, re.IGNORECASE)):
            return None
        elif line.strip():
            above = Row(number, line.split())
    if not any(label for _, (_, label) in rows):
        return None

    if len(above.cells) > 1 and column_name(above.cells[0]) in PATH_COLUMNS:
        header = [above]
        cuts = len(above.cells) - 2
    else:
        endings = [split_named(label.rpartition(" ")[2]) for _, (_, label) in rows if " " in label]
        splits = list(filter(None, endings))
        header = []
        # `steam train` is a class, so one split's name alone does not make a column.
        cuts = int(len(splits) > len(rows) / 2 and len(set(splits)) > 1)
        if all(re.fullmatch(r"\d+( +\d+)+", label) for _, (_, label) in rows):
            raise InputError(
                f"{file}: several numbers a line. Add a header that names each column."
            )
    return header + [Row(n, [path, *label.rsplit(maxsplit=cuts)]) for n, (path, label) in rows]
