"""Reading anyone's table of results: wide, with a row per method, or long, as scores.csv is."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from univ_ray.data.tables import Row, column_name, is_number, number_in, pad_row, read_rows
from univ_ray.errors import InputError, some
from univ_ray.evaluation.universality import AGGREGATES, ScoreTable
from univ_ray.storage import Location

_METHOD = ("method", "model", "representation", "name")
_TARGET = ("target", "dataset", "task")
_SCORE = ("score", "value", "accuracy", "acc", "result")
_SUMMARIES = {"avg", "average", "mean", "median", "total", "overall"}
_DETAILS = {"", "id", "index", "no", "rank", "year", "epochs", "width", "dim"}
_NOT_TARGETS = {*AGGREGATES, "bc", *_DETAILS}
_COSTS = {"params", "parameters", "flops", "gflops", "time"}


class _Cell(NamedTuple):
    line: int
    method: str
    target: str
    text: str
    metric: str = ""


def read_scores(file: Location, reference: str, maximum: float | None = None) -> ScoreTable:
    """Read a table of scores. `maximum` is the best possible one: 100 unless it is given."""
    header, rows = _header_and_rows(file)
    names = [column_name(name) for name in header]
    is_long = all(set(kind) & set(names) for kind in (_TARGET, _SCORE))
    cells = (_long_cells if is_long else _wide_cells)(header, rows, file)

    scores: dict[tuple[str, str], float] = {}
    spellings: dict[tuple[bool, str], str] = {}
    metrics: dict[str, str] = {}
    for line, method, target, text, metric in cells:
        if not method or not target:
            raise InputError(f"{file}, line {line}: a score without its method's or target's name.")
        method = spellings.setdefault((True, method.casefold()), method)
        target = spellings.setdefault((False, target.casefold()), target)
        where = f"{file}, line {line}: {method!r} on {target!r}"
        if (method, target) in scores:
            raise InputError(f"{where} has a second score. Keep one for each method and target.")
        if metrics.setdefault(target, metric.casefold()) != metric.casefold():
            raise InputError(
                f"{where} is in {metric!r}, others in {metrics[target]!r}. Use one metric."
            )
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


def _number(text: str, where: str, maximum: float) -> float:
    if not is_number(text):
        raise InputError(f"{where} is {text!r}, which is not a number. Give a plain score.")
    if "%" in text and maximum != 100:
        raise InputError(f"{where} is {text}, in percent. Leave out --maximum.")
    value = number_in(text)
    if not 0 <= value <= maximum:
        raise InputError(f"{where} is {text}, outside 0 to {maximum:g}. Correct it, or --maximum.")
    return value


def _header_and_rows(file: Location) -> tuple[list[str], list[Row]]:
    """Find the table. Titles above it and remarks below it fill few of its columns."""
    rows = read_rows(file)
    filled = [sum(map(bool, row.cells)) for row in rows]
    width = max(Counter(filled).items(), key=lambda item: (item[0] > 1, item[1], item[0]))[0]
    named = [i for i, row in enumerate(rows[:20]) if set(map(column_name, row.cells)) & {*_METHOD}]
    start = next(
        (i for i in named if filled[i] >= max(2, width - 1)),
        next(i for i, row in enumerate(rows) if filled[i] + (not row.cells[0]) >= width),
    )
    # A title as wide as the table has the header, with no number in it, below it.
    if start not in named and rows[start + 2 :]:
        has_number = any(map(is_number, rows[start + 1].cells))
        if not has_number and filled[start + 1] >= width:
            start += 1
    header = rows[start].cells
    if any(is_number(cell) and re.search("[.,]", cell) for cell in header):
        raise InputError(f"{file}: it has no header. Add a row that names the targets.")
    end = max(index for index, count in enumerate(filled) if count > 1 or index == start) + 1
    # With no gap above it, a name followed by empty cells is a method that lacks its scores.
    if rows[end:] and len(rows[end].cells) > 1 and rows[end].line == rows[end - 1].line + 1:
        end += 1
    body = [row for row in rows[start + 1 : end] if row.cells != header]
    return header, [Row(row.line, pad_row(row, len(header), file)) for row in body]


def _column(header: list[str], kind: tuple[str, ...]) -> int | None:
    names = [column_name(name) for name in header]
    return next((names.index(name) for name in kind if name in names), None)


def _long_cells(header: list[str], rows: list[Row], file: Location) -> list[_Cell]:
    method, target, score = (_column(header, kind) for kind in (_METHOD, _TARGET, _SCORE))
    if method is None or target is None or score is None:
        raise InputError(f"{file}: none of its columns ({some(header)}) is `method`. Name one so.")
    metric = _column(header, ("metric",))
    return [
        _Cell(line, row[method], row[target], row[score], "" if metric is None else row[metric])
        for line, row in rows
    ]


def _wide_cells(header: list[str], rows: list[Row], file: Location) -> list[_Cell]:
    if _column(header[:1], _TARGET) is not None:  # a row per target
        return [
            _Cell(line, name, cells[0], text)
            for line, cells in rows
            if _is_target(cells[0]) or not cells[0]
            for name, text in zip(header[1:], cells[1:], strict=True)
        ]
    method = _column(header, _METHOD) or 0
    targets = [
        index
        for index, name in enumerate(header)
        if index != method and (_is_target(name) or (not name and index > method))
        if any(is_number(row.cells[index]) for row in rows)  # not a column of remarks
    ]
    # Higher up, `mean` is a method: a kind of pooling, say.
    ends_in_summary = len(rows) > 2 and column_name(rows[-1].cells[method]) in _SUMMARIES
    if ends_in_summary and _sums_up(rows, targets):
        rows = rows[:-1]
    return [_Cell(line, row[method], header[i], row[i]) for line, row in rows for i in targets]


def _is_target(name: str) -> bool:
    words = set(re.findall("[a-z]+", name.casefold()))
    return column_name(name) not in _NOT_TARGETS and words.isdisjoint(_SUMMARIES | _COSTS)


def _sums_up(rows: list[Row], columns: list[int]) -> bool:
    """Say whether the last row is the mean, median or sum of the others, up to rounding."""
    if not all(is_number(row.cells[column]) for row in rows for column in columns):
        return True
    values = np.array([[number_in(row.cells[column]) for column in columns] for row in rows])
    summaries = (summary(values[:-1], axis=0) for summary in (np.mean, np.median, np.sum))
    return any(np.allclose(values[-1], summary, rtol=0.005) for summary in summaries)
