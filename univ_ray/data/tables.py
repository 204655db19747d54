"""The one reader and writer of tables: manifests, class tables, corrections and scores."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from univ_ray.data.workbooks import is_workbook, parse_workbook
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

MAX_TEXT_BYTES = 2**30
# A comma comes last: it also appears inside names and numbers.
_SEPARATORS = "\t;,|"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_WIDE_GAP = r"\s{2,}"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(file: Location) -> str:
    """Read a UTF-8 file. A workbook gives its table, with tabs between the cells."""
    if is_workbook(file.name):
        return "\n".join("\t".join(row.cells) for row in _read_only_table(file))
    try:
        text = _read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file}: not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{file}: it holds a NUL character, so it is no text. Save it as UTF-8.")
    return text


def read_lines(file: Location) -> list[Row]:
    """Read each line that is not blank, split at white space."""
    lines = enumerate(read_text(file).splitlines(), start=1)
    return [Row(number, line.split()) for number, line in lines if line.strip()]


def read_rows(file: Location, max_space_columns: int | None = None) -> list[Row]:
    """Read the rows that hold anything, with trimmed cells, whatever separates them.

    Rows are not padded and titles are kept: which row is the header depends on the table's kind.
    Where spaces separate, the last of `max_space_columns` takes the rest of the line.
    """
    if is_workbook(file.name):
        return _read_only_table(file)
    text = read_text(file)
    try:
        separator = _find_separator(text)
        rows = list(_split(text, separator))
    except csv.Error as error:
        raise InputError(f"{file}: not a valid table ({error}). Check its quotes.") from None
    if not rows:
        raise InputError(f"{file}: the file is empty.")
    if separator == " " and not _have_one_width(rows):
        aligned = split_aligned(text)
        rows = aligned if aligned and _have_one_width(aligned) else rows
    if separator == " " and max_space_columns:
        last = max_space_columns - 1
        rows = [Row(line, [*cells[:last], " ".join(cells[last:]).strip()]) for line, cells in rows]
    return _without_empty_columns(rows)


def read_sheets(file: Location) -> dict[str, list[Row]]:
    """Read each sheet of a workbook that holds anything, by its name."""
    sheets = {}
    for name, lines in parse_workbook(_read_bytes(file), file).items():
        rows = [
            Row(n, list(map(unescape_cell, cells)))
            for n, cells in enumerate(lines, 1)
            if any(cells)
        ]
        if rows:
            sheets[name] = _without_empty_columns(rows)
    if not sheets:
        raise InputError(f"{file}: the file is empty.")
    return sheets


def split_aligned(text: str, gap: str = _WIDE_GAP) -> list[Row] | None:
    """Split columns that are lined up with spaces. Return None if the text has no such columns.

    Cells are separated by `gap`, so they may hold single spaces.
    """
    lines = {n: line for n, line in enumerate(text.splitlines(), start=1) if line.strip()}
    padded_lines = sum(bool(re.search(r"\S  +\S", line)) for line in lines.values())
    if '"' in text or padded_lines < max(1, len(lines) / 4):
        return None
    rows = [Row(n, re.split(gap, line.strip())) for n, line in lines.items()]
    width = max(len(row.cells) for row in rows)
    full = [_cell_starts(lines[n], cells) for n, cells in rows if len(cells) == width]
    starts = [min(places) for places in zip(*full, strict=True)]
    # In a short row, a cell is empty, or is so long that only one space follows it.
    for number, cells in rows:
        line = lines[number]
        if len(cells) == width:
            continue
        if not any(line[start - 1 : start].strip() for start in starts[1:]):
            cells[:] = [line[a:b].strip() for a, b in pairwise([0, *starts[1:], len(line)])]
        elif len(line.split()) == width:
            cells[:] = line.split()
    return rows


def column_name(cell: str) -> str:
    """Drop a header cell's letter case and punctuation: `File Name` is `filename`."""
    return re.sub(r"[\W_]+", "", cell).casefold()


def named_columns(
    rows: Sequence[Row], titles: Mapping[str, Set[str]], file: Location
) -> list[tuple[int, dict[str, str]]]:
    """Find a header and return each row below it, as its line and its cells by column.

    `titles` gives the headers that each column may have. The first two columns must be there.
    """
    for index, header_row in enumerate(rows[:10]):
        header = [column_name(cell) for cell in header_row.cells]
        matches = {name: [i for i, h in enumerate(header) if h in t] for name, t in titles.items()}
        if not all(list(matches.values())[:2]):
            continue
        for places in matches.values():  # Beside a file's name, an id is only a row's number.
            places[:] = [i for i in places if not header[i].endswith("id")] or places
        if twice := [name for name, places in matches.items() if len(places) > 1]:
            raise InputError(f"{file}: several columns could be its {twice[0]}. Keep one.")
        body = ((row.line, pad_row(row, len(header), file)) for row in rows[index + 1 :])
        return [
            (line, {name: cells[places[0]] for name, places in matches.items() if places})
            for line, cells in body
            if cells != header_row.cells  # Joined files repeat their header.
        ]
    return []


def normalize_unicode(text: str) -> str:
    """Put text in one Unicode form: macOS writes an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)


def plain_name(name: str) -> str:
    """Normalise a class name's spelling: `001.Grizzly+Bear` is `grizzly bear`."""
    words = re.sub(
        r"^\d+\.(?=[^\W\d])|_|(?<=[^\W\d])[+-](?=[^\W\d])", " ", normalize_unicode(name).strip()
    )
    return " ".join(words.casefold().split())


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.removesuffix("%").strip()) is not None


def number_in(cell: str) -> float:
    return float(cell.removesuffix("%").replace(",", "."))


def pad_row(row: Row, width: int, file: Location) -> list[str]:
    if any(row.cells[width:]):
        raise InputError(
            f"{file}, line {row.line}: {len(row.cells)} cells where the table has {width} columns. "
            "Put quotes around a cell that contains the separator."
        )
    return row.cells[:width] + [""] * (width - len(row.cells))


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV in which no text is taken for a formula by a spreadsheet."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape, row) for row in rows)
    return buffer.getvalue()


def _escape(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _is_like_formula(value) else value
    if isinstance(value, float):
        return "" if value != value else round(value, 4) + 0.0
    return value


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `to_csv` puts before text that looks like a formula."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _is_like_formula(cell) else cell


def _is_like_formula(text: str) -> bool:
    # Text that begins with apostrophes gets another, so that reading it back keeps its own.
    return text.lstrip("'").startswith(_FORMULA_STARTS)


def _read_bytes(file: Location) -> bytes:
    if file.required().is_dir():
        raise InputError(f"{file}: this is a folder, and a file is needed here.")
    if file.info().size > MAX_TEXT_BYTES:
        raise InputError(f"{file}: larger than the limit of 1 GiB for a table. Split it.")
    return file.read_bytes()


def _read_only_table(file: Location) -> list[Row]:
    """Read a workbook's one table. A sheet of notes, with a single column, may stand beside it."""
    sheets = read_sheets(file)
    tables = {name: rows for name, rows in sheets.items() if len(rows[0].cells) > 1} or sheets
    if len(tables) > 1:
        raise InputError(
            f"{file}: its sheets {some(tables)} each hold a table. Hide or delete all but one."
        )
    return next(iter(tables.values()))


def _have_one_width(rows: Sequence[Row]) -> bool:
    """Return whether all rows have as many cells. The first may be a title."""
    return len({len(row.cells) for row in rows[1:]}) <= 1


def _cell_starts(line: str, cells: Sequence[str]) -> list[int]:
    starts, end = [], 0
    for cell in cells:
        starts.append(line.index(cell, end))
        end = starts[-1] + len(cell)
    return starts


def _split(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        text = text.replace("\t", " ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any("\n" in cell.strip() and cell.count(separator) > 1 for cell in cells):
            raise csv.Error(f"a quote before line {reader.line_num} swallows whole rows")
        cells = [unescape_cell(cell) for cell in cells]
        if any(cells):
            yield Row(reader.line_num, cells)


def _find_separator(text: str) -> str:
    """Return the separator that gives the most rows the same width, or else a space.

    `csv.Sniffer` is misled by title rows and decimal commas.
    """
    best, best_share = " ", 0.5
    lines = [line[: 2**16] for line in text[: 2**22].splitlines()[:200]]
    for separator in _SEPARATORS:
        # Line by line, so that a stray quote cannot hide the rest.
        rows = [row for line in lines for row in _split(line, separator)]
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        share = max(widths.values()) / len(rows) if widths else 0
        if share > best_share:
            best, best_share = separator, share
    if best != " ":
        return best
    # Rows may be of any width, as when each lists its labels. Then the first mark tells.
    marks = Counter(mark[0] for line in lines if (mark := re.search(f"[ {_SEPARATORS}]", line)))
    return next((mark for mark in ";," if marks[mark] > 0.7 * sum(map(bool, lines))), " ")


def _without_empty_columns(rows: list[Row]) -> list[Row]:
    filled = sorted({index for row in rows for index, cell in enumerate(row.cells) if cell})
    if len(filled) == max(len(row.cells) for row in rows):
        return rows
    return [Row(line, [cells[i] for i in filled if i < len(cells)]) for line, cells in rows]
