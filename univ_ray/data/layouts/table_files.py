"""Reading a table of images into columns, from text, JSON or Parquet."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.json_tables import read_json_lines, read_json_table
from univ_ray.data.layouts.parquet_files import class_names, open_parquet, with_names
from univ_ray.data.layouts.words import PATH_COLUMNS, STORAGE, SUFFIX
from univ_ray.data.options import NONE, Options
from univ_ray.data.samples import split_named
from univ_ray.data.tables import (
    Row,
    column_name,
    is_number,
    padded,
    read_lines,
    read_rows,
    read_text,
)
from univ_ray.errors import InputError
from univ_ray.storage import Location

TABLE_NAME = r"[^/]*\.(csv|tsv|txt|jsonl?|ndjson|lst|parquet)"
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
    by_columns = given.get("image", "1") != "1" or given.get("label", "")[:1].isdecimal()
    as_lines = None if by_columns else _path_label_lines(file, finder) or _path_lines(file, finder)
    rows = as_lines or (not by_columns and _id_label_lines(file, finder)) or read_rows(file)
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
    rows = _labels_joined(rows[first:])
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


def _path_lines(file: Location, finder: Finder) -> list[Row] | None:
    """Read a bare list of paths, of which some hold spaces. None for any other table."""
    lines = enumerate(map(str.strip, read_text(file).splitlines()), start=1)
    rows = [Row(number, [line]) for number, line in lines if line]
    spaced = [line for _, (line,) in rows if " " in line][:50]
    is_bare = spaced and not re.search("[,;|\t]", spaced[-1])
    return rows if is_bare and 2 * sum(map(finder.is_path, spaced)) > len(spaced) else None


def _path_label_lines(file: Location, finder: Finder) -> list[Row] | None:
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
    paths = [path for _, (path, _) in rows[:50]]
    follow_columns = (
        all(" " in path for path in paths)
        and not any(map(finder.is_path, paths))
        and any(finder.names_image(path.split()[-1]) for path in paths)
    )
    return None if follow_columns else _labels_cut(rows, above, file, finder.tree.options)


def _id_label_lines(file: Location, finder: Finder) -> list[Row] | None:
    """Read such lines without suffixes, if the labels' words are too uneven to be columns."""
    if re.search(f'[,;|\t"]|{SUFFIX}', read_text(file), re.IGNORECASE):
        return None
    lines = read_lines(file)
    is_whole = finder.tree.options.values.get("separator") == NONE
    if len({len(cells) for _, cells in lines} - {1}) < 2 and not is_whole:
        return None
    named = [finder.names_image(cells[0]) for _, cells in lines]
    if 2 * sum(named) <= len(named):
        return None
    first = named.index(True)
    above = lines[first - 1] if first else Row(0, [])
    widths = {len(cells) for _, cells in lines[first:]} - {1}
    if not is_whole and (len(widths) < 2 or len(above.cells) == max(widths)):
        return None
    rows = [Row(n, [name, " ".join(words)]) for n, (name, *words) in lines[first:]]
    return _labels_cut(rows, above, file, finder.tree.options)


def _labels_cut(rows: list[Row], above: Row, file: Location, options: Options) -> list[Row]:
    """Cut further columns off the labels' ends, as the line above or the splits' names tell."""
    values = [label.split() for _, (_, label) in rows]
    are_numbers = all(len(words) > 1 and all(map(is_number, words)) for words in values)
    has_header = len(above.cells) > 1 and column_name(above.cells[0]) in PATH_COLUMNS
    has_header |= are_numbers and all(len(words) + 1 == len(above.cells) for words in values)
    if has_header or (are_numbers and all(len(words) == len(above.cells) for words in values)):
        header = [above if has_header else Row(above.line, ["path", *above.cells])]
        cuts = len(header[0].cells) - 2
    elif are_numbers:
        raise InputError(
            f"{file}: several numbers a line. Add a header that names each column, or give the "
            "label's place, as in label=2."
        )
    elif _end_in_a_field(values) and options.values.get("separator") != NONE:
        lines = options.choices(["label=2", f"separator={NONE}"])
        raise InputError(f"{file}: {rows[0].cells[1]!r} could be one label, or columns. {lines}")
    else:
        splits = list(filter(None, (split_named(words[-1]) for words in values if words[1:])))
        header = []
        # `steam train` is a class, so one split's name alone does not make a column.
        cuts = int(len(splits) > len(rows) / 2 and len(set(splits)) > 1)
    return header + [Row(n, [path, *label.rsplit(maxsplit=cuts)]) for n, (path, label) in rows]


def _end_in_a_field(labels: list[list[str]]) -> bool:
    """Say whether the last word is a score, an id or a camera, which cuts across the classes."""
    if not all(
        words[1:] and (is_number(words[-1]) or STORAGE.fullmatch(words[-1])) for words in labels
    ):
        return False
    pairs = {(" ".join(words[:-1]), words[-1]) for words in labels}
    heads, tails = map(set, zip(*pairs, strict=True))
    is_shared = len(pairs) >= 2 * len(tails) or 2 * len(pairs) > len(labels)
    return len(heads) > 1 and len(pairs) >= 2 * len(heads) and is_shared
