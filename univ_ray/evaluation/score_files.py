"""Reading anyone's table of results: wide, with a row per method, or long, as scores.csv is."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from univ_ray.data.tables import Row, column_name, padded, read_rows
from univ_ray.errors import InputError, some
from univ_ray.evaluation.universality import AGGREGATES, ScoreTable
from univ_ray.storage import Location

_METHOD = ("method", "model", "representation", "name")
_TARGET = ("target", "dataset", "task")
_SCORE = ("score", "value", "accuracy", "acc", "result")
_SUMMARIES = {*AGGREGATES, "average", "mean", "median", "total", "bc"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


class _Cell(NamedTuple):
    line: int
    method: str
    target: str
    text: str


def read_scores(file: Location, reference: str, maximum: float | None = None) -> ScoreTable:
    """`maximum` is the best possible score: 100 unless it is given."""
    header, rows = _header_and_rows(file)
    names = [column_name(name) for name in header]
    is_long = all(set(kind) & set(names) for kind in (_TARGET, _SCORE))
    cells = (_long_cells if is_long else _wide_cells)(header, rows, file)

    scores: dict[tuple[str, str], float] = {}
    spellings: dict[tuple[bool, str], str] = {}
    for line, method, target, text in cells:
        if not method or not target:
            raise InputError(f"{file}, line {line}: a score without its method's or target's name.")
        method = spellings.setdefault((True, method.casefold()), method)
        target = spellings.setdefault((False, target.casefold()), target)
        where = f"{file}, line {line}: {method!r} on {target!r}"
        if (method, target) in scores:
            raise InputError(f"{where} has a second score. Keep one for each method and target.")
        scores[method, target] = _number(text, where, maximum or 100)

    methods = list(dict.fromkeys(method for method, _ in scores))
    targets = list(dict.fromkeys(target for _, target in scores))
    if missing := [f"{m} on {t}" for m in methods for t in targets if (m, t) not in scores]:
        raise InputError(f"{file}: no score for {some(missing)}. Every method needs every target.")
    if not scores:
        raise InputError(f"{file}: no scores found. Give a row per method, a column per target.")
    values = np.array([[scores[method, target] for target in targets] for method in methods])
    fractions = [t for t, column in zip(targets, values.T, strict=True) if 0 < column.max() <= 1]
    if maximum is None and fractions:
        raise InputError(
            f"{file}: no score on {some(fractions, 3)} is above 1. If all scores are fractions, "
            "add --maximum 1; if they are in percent, --maximum 100."
        )
    reference = spellings.get((True, reference.strip().casefold()), reference)
    return ScoreTable(methods, targets, values * (100 / (maximum or 100)), reference)


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.removesuffix("%").strip()) is not None


def _number(text: str, where: str, maximum: float) -> float:
    if not _is_number(text):
        raise InputError(f"{where} is {text!r}, which is not a number. Give a plain score.")
    value = float(text.removesuffix("%").replace(",", "."))
    if not 0 <= value <= maximum:
        raise InputError(f"{where} is {text}, outside 0 to {maximum:g}. Correct it, or --maximum.")
    return value


def _header_and_rows(file: Location) -> tuple[list[str], list[Row]]:
    """Titles above the table and remarks below it fill few of its columns."""
    rows = read_rows(file)
    filled = [sum(map(bool, row.cells)) for row in rows]
    width = max(Counter(filled).items(), key=lambda item: (item[0] > 1, item[1], item[0]))[0]
    named = [i for i, row in enumerate(rows[:20]) if set(map(column_name, row.cells)) & {*_METHOD}]
    start = next(
        (i for i in named if filled[i] >= max(2, width - 1)),
        next(i for i, row in enumerate(rows) if filled[i] + (not row.cells[0]) >= width),
    )
    header = rows[start].cells
    if any(_is_number(cell) and re.search("[.,]", cell) for cell in header):
        raise InputError(f"{file}: it has no header. Add a row that names the targets.")
    end = max(index for index, count in enumerate(filled) if count > 1 or index == start) + 1
    # With no gap above it, a name followed by empty cells is a method that lacks its scores.
    if rows[end:] and len(rows[end].cells) > 1 and rows[end].line == rows[end - 1].line + 1:
        end += 1
    body = [row for row in rows[start + 1 : end] if row.cells != header]
    return header, [Row(row.line, padded(row, len(header), file)) for row in body]


def _column(header: list[str], kind: tuple[str, ...]) -> int | None:
    names = [column_name(name) for name in header]
    return next((names.index(name) for name in kind if name in names), None)


def _long_cells(header: list[str], rows: list[Row], file: Location) -> list[_Cell]:
    method, target, score = (_column(header, kind) for kind in (_METHOD, _TARGET, _SCORE))
    if method is None or target is None or score is None:
        raise InputError(f"{file}: none of its columns ({some(header)}) is `method`. Name one so.")
    return [_Cell(line, cells[method], cells[target], cells[score]) for line, cells in rows]


def _wide_cells(header: list[str], rows: list[Row], file: Location) -> list[_Cell]:
    if _column(header[:1], _TARGET) is not None:  # a row per target
        turned = _wide_cells(["method", *header[1:]], rows, file)
        return [cell._replace(method=cell.target, target=cell.method) for cell in turned]
    method = _column(header, _METHOD) or 0
    # Row numbers and summaries are neither targets nor methods.
    targets = [
        index
        for index, name in enumerate(header)
        if index != method and column_name(name) not in _SUMMARIES
        if index > method or column_name(name) not in ("", "id", "index", "no", "rank")
    ]
    return [
        _Cell(line, cells[method], header[index], cells[index])
        for line, cells in rows
        if column_name(cells[method]) not in _SUMMARIES
        for index in targets
    ]
