"""The one reader and writer of text tables: manifests, class tables and scores."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from univ_ray.errors import InputError
from univ_ray.storage import Location

MAX_TEXT_BYTES = 2**30
# A comma comes last: it also appears inside names and numbers.
_SEPARATORS = "\t;,|"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(file: Location) -> str:
    if file.required().is_dir():
        raise InputError(f"{file}: this is a folder, and a text file is needed here.")
    if file.info().size > MAX_TEXT_BYTES:
        raise InputError(f"{file}: larger than the limit of 1 GiB for a text file. Split it.")
    try:
        text = file.read_bytes().decode("utf-8-sig")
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
    text = read_text(file)
    try:
        separator = _find_separator(text)
        rows = list(_split(text, separator))
    except csv.Error as error:
        raise InputError(f"{file}: not a valid table ({error}). Check its quotes.") from None
    if not rows:
        raise InputError(f"{file}: the file is empty.")
    if separator == " " and max_space_columns:
        last = max_space_columns - 1
        rows = [Row(line, [*cells[:last], " ".join(cells[last:]).strip()]) for line, cells in rows]
    return _without_empty_columns(rows)


def column_name(cell: str) -> str:
    """Drop a header cell's letter case and punctuation: `File Name` is `filename`."""
    return re.sub(r"[\W_]+", "", cell).casefold()


def named_columns(
    rows: Sequence[Row], titles: Mapping[str, Set[str]], file: Location
) -> list[tuple[int, dict[str, str]]]:
    """List each row's line and cells, below the first header with the first two of `titles`."""
    for index, row in enumerate(rows[:10]):
        header = [column_name(cell) for cell in row.cells]
        found = {name: [i for i, h in enumerate(header) if h in t] for name, t in titles.items()}
        if not all(list(found.values())[:2]):
            continue
        for places in found.values():  # Beside a file's name, an id is only a row's number.
            places[:] = [i for i in places if not header[i].endswith("id")] or places
        if twice := [name for name, places in found.items() if len(places) > 1]:
            raise InputError(f"{file}: several columns could be its {twice[0]}. Keep one.")
        body = ((one.line, padded(one, len(header), file)) for one in rows[index + 1 :])
        return [
            (line, {name: cells[places[0]] for name, places in found.items() if places})
            for line, cells in body
            if cells != row.cells  # Joined files repeat their header.
        ]
    return []


def composed(text: str) -> str:
    """Put text in one Unicode form: macOS writes an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)


def plain_name(name: str) -> str:
    """Normalise a class name's spelling: `001.Grizzly+Bear` is `grizzly bear`."""
    words = re.sub(r"^\d+\.(?=[^\W\d])|_|(?<=[^\W\d])[+-](?=[^\W\d])", " ", composed(name).strip())
    return " ".join(words.casefold().split())


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.removesuffix("%").strip()) is not None


def number_in(cell: str) -> float:
    return float(cell.removesuffix("%").replace(",", "."))


def padded(row: Row, width: int, file: Location) -> list[str]:
    if any(row.cells[width:]):
        raise InputError(
            f"{file}, line {row.line}: {len(row.cells)} cells where the table has {width} columns. "
            "Put quotes around a cell that contains the separator."
        )
    return row.cells[:width] + [""] * (width - len(row.cells))


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV in which no text is taken for a formula by a spreadsheet."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return buffer.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    if isinstance(value, float):
        return "" if value != value else round(value, 4) + 0.0
    return value


def _unguarded(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def _split(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        text = text.replace("\t", " ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any("\n" in cell.strip() and cell.count(separator) > 1 for cell in cells):
            raise csv.Error(f"a quote before line {reader.line_num} swallows whole rows")
        cells = [_unguarded(cell) for cell in cells]
        if any(cells):
            yield Row(reader.line_num, cells)


def _find_separator(text: str) -> str:
    """The separator that gives the most rows one and the same width; else mostly a space.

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
