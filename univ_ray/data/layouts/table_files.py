"""Finding the files that hold tables of images, and reading them into columns."""

import json
import re

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.json_tables import read_json_table
from univ_ray.data.layouts.line_tables import read_line_table
from univ_ray.data.layouts.parquet_files import open_parquet, read_parquet_table
from univ_ray.data.layouts.table import Column, Table
from univ_ray.data.layouts.tree import TABLE_NAME
from univ_ray.data.layouts.words import PATH_COLUMNS, PREDICTIONS, PROSE, SUFFIX
from univ_ray.data.samples import split_named, split_within, stem
from univ_ray.data.tables import Row, column_name, is_number, pad_row, read_rows, read_sheets
from univ_ray.data.workbooks import is_workbook
from univ_ray.errors import InputError, suggest
from univ_ray.storage import Location

_HEAD_BYTES, _HEAD_LINES = 2**16, 200
_MOST_TABLES = 2000
_FEWEST_NUMBERS = 10  # A few may be settings that happen to equal an image's name.
_TABLE_WORDS = {"manifest", "metadata", "labels", "data"}
_UP_TO_SUFFIX = re.compile(rf".*?(?:{SUFFIX})\b", re.IGNORECASE)
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"')
_MOST_FOOTER_ROWS = 3  # of totals and footnotes, below the last image


def find_manifests(finder: Finder) -> list[str]:
    tree = finder.tree
    stems = set(map(stem, tree.images))  # Each image may have a file of its own.
    paths = [path for path in tree.find(TABLE_NAME) if stem(path) not in stems]
    passed = {p for p in paths if PREDICTIONS.fullmatch(stem(p)) or PROSE.fullmatch(stem(p))}
    tree.explained |= passed
    nearest = sorted(set(paths) - passed, key=lambda path: (path.count("/"), path))[:_MOST_TABLES]
    return [path for path in sorted(nearest) if _is_manifest(finder, path)]


def has_usual_name(path: str) -> bool:
    """Return whether a table has a manifest's usual name and place."""
    name = stem(path).casefold()
    has_word = _TABLE_WORDS.intersection(re.findall("[a-z]+", name)) or split_within(name)
    is_near = path.count("/") <= 1 and not path.endswith(".json")
    return is_near and bool(has_word or name == "annotations")


def _list_image_sheets(
    sheets: dict[str, list[Row]], finder: Finder, may_be_missing: bool
) -> list[str]:
    lines = {name: ["\t".join(row.cells) for row in rows] for name, rows in sheets.items()}
    names = (name for name in sheets if len(sheets) == 1 or not PREDICTIONS.fullmatch(name))
    return [name for name in names if _name_images(lines[name], finder, may_be_missing)]


def _name_images(lines: list[str], finder: Finder, may_be_missing: bool) -> bool:
    """Return whether most of the first lines name an image each, and not all the same few."""
    named = [_named_in(line, finder, may_be_missing) for line in lines[:_HEAD_LINES]]
    naming = sum(map(bool, named))
    return 2 * naming >= max(1, len(named) - 3) and 10 * len(set().union(*named)) >= naming


def _is_manifest(finder: Finder, path: str) -> bool:
    """Look at a file's start. Bad text is let through, so that its reader can refuse it."""
    file = finder.tree.root / path
    is_usual = has_usual_name(path)
    if is_workbook(path):
        try:
            return bool(_list_image_sheets(read_sheets(file), finder, is_usual))
        except InputError:
            return True
    if path.lower().endswith(".parquet"):
        first = next(open_parquet(file).iter_batches(_HEAD_LINES // 4), None)
        return _name_images(list(map(str, first.to_pylist() if first else [])), finder, is_usual)
    with file.open() as stream:
        text = stream.read(_HEAD_BYTES).decode(errors="ignore").replace("\0", "")
    if not path.lower().endswith((".json", ".jsonl", ".ndjson")):
        return _name_images(list(filter(str.strip, text.splitlines())), finder, is_usual)
    strings = list(map(json.loads, set(_JSON_STRING.findall(text))))
    has_ids = (
        any(column_name(string) in PATH_COLUMNS for string in strings)
        or any(map(split_named, re.findall(r'"(\w+)"\s*:\s*\[', text)))
        or "label" in stem(path).casefold()
    )
    numbers = set(re.findall(r"(?<![\w.])\d+(?![\w.])", text) if has_ids else ())
    by_name, by_number = (sum(map(finder.names_image, cells)) for cells in (strings, numbers))
    return by_name > 1 or by_number >= _FEWEST_NUMBERS


def _named_in(line: str, finder: Finder, may_be_missing: bool) -> set[str]:
    pieces = re.split('[,;|\t"]', line)
    with_suffix = [match[0] for match in map(_UP_TO_SUFFIX.match, pieces) if match]
    if with_suffix and may_be_missing:
        return set(with_suffix)
    cells = with_suffix or [*pieces, *line.split("'"), *line.split()]
    cells += [re.split("[ ']", cell)[-1] for cell in cells]
    return set(filter(finder.names_image, map(str.strip, cells)))


def read_tables(finder: Finder, path: str) -> dict[str, Table]:
    """Read a file's table, or those of a workbook's sheets by their names if it has several."""
    file, options = finder.tree.root / path, finder.tree.options
    if is_workbook(path):
        sheets = read_sheets(file)
        names = options.listed("sheet") or _list_image_sheets(sheets, finder, True) or [*sheets][:1]
        if unknown := [name for name in names if name not in sheets]:
            remedy = suggest(unknown[0], sheets)
            raise InputError(f"{file}: it has no sheet {unknown[0]!r}. {remedy}")
        return {n if len(sheets) > 1 else "": _to_table(sheets[n], file, finder) for n in names}
    if path.lower().endswith(".parquet"):
        table = read_parquet_table(finder.tree, [path])
    elif path.lower().endswith((".json", ".jsonl", ".ndjson")):
        table = read_json_table(file, finder)
    else:
        lines = read_line_table(file, finder) if options.values.get("image", "1") == "1" else None
        table = _to_table(lines or read_rows(file), file, finder)
    if not (table.lines and table.columns):
        raise InputError(f"{file}: the file is empty.")
    return {"": table}


def _to_table(rows: list[Row], file: Location, finder: Finder) -> Table:
    """Make columns of the rows, without any title, footer or repeated header."""
    with_suffix = [index for index, row in enumerate(rows) if any(map(is_image_name, row.cells))]
    by_name = (i for i, row in enumerate(rows[:200]) if any(map(finder.names_image, row.cells)))
    first = with_suffix[0] if with_suffix else next(by_name, len(rows))
    footer = rows[with_suffix[-1] + 1 :] if with_suffix and with_suffix[-1] else []
    words = (cell for row in footer for cell in row.cells if not is_number(cell))
    if len(footer) <= _MOST_FOOTER_ROWS and not any(map(finder.names_image, words)):
        rows = rows[: len(rows) - len(footer)]

    if header := _find_header(rows, first):
        names = header.cells
        rows = [row for row in rows if row.line > header.line and row.cells != names]
    elif first == len(rows):
        raise InputError(f"{file}: no image paths found. A manifest has a path and a label a row.")
    else:
        rows = rows[first:] if "label" in finder.tree.options.values else _join_labels(rows[first:])
        names = [""] * len(rows[0].cells)
    cells = [pad_row(row, len(names), file) for row in rows]
    columns = [Column(i + 1, name, [row[i] for row in cells]) for i, name in enumerate(names)]
    return Table(file, finder.tree.options, [row.line for row in rows], columns)


def _find_header(rows: list[Row], first: int) -> Row | None:
    """Find the row above the `first` image that names a path column, or else is as wide."""
    above = rows[: min(first, len(rows) - 1)]
    if sum(row.cells[0].startswith("#") for row in above) > 1:  # One alone may be the header.
        above = [row for row in above if not row.cells[0].startswith("#")]
    for row in reversed(above):
        if len(row.cells) > 1 and any(column_name(cell) in PATH_COLUMNS for cell in row.cells):
            return row
    if not above or first == len(rows):
        return None
    is_as_wide = sum(map(bool, above[-1].cells)) >= max(2, len(rows[first].cells) - 1)
    return above[-1] if is_as_wide else None


def _join_labels(rows: list[Row]) -> list[Row]:
    """Put the labels in one cell where rows without a header end in as many as each image has."""
    ends = ((max(i for i, cell in enumerate(cells) if cell), cells) for _, cells in rows)
    last = min((end for end, cells in ends if end and not is_image_name(cells[end])), default=0)
    firsts = {row.cells[last] for row in rows if row.cells[last:]}
    further = [cell for row in rows for cell in row.cells[last + 1 :] if cell]
    if 2 * sum(cell in firsts for cell in further) <= len(further) or all(map(is_number, further)):
        return rows
    return [Row(n, [*cells[:last], ";".join(filter(None, cells[last:]))]) for n, cells in rows]
