"""Choosing the column of a table that groups its images, as patients or videos do."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from univ_ray.data.group_names import could_be_groups, divide_classes
from univ_ray.data.layouts.columns import is_label_header, is_numeric
from univ_ray.data.layouts.labels import cell_text
from univ_ray.data.layouts.table import Column, Table
from univ_ray.data.layouts.words import GROUP_COLUMN, SUBJECT, SUBJECT_HEADER, are_ids, split_words
from univ_ray.data.options import NONE, Options
from univ_ray.data.samples import Listing
from univ_ray.data.tables import column_name, is_number

_UNKNOWN = re.compile(
    r"[\W_]*(n[/.]?a|nan|nat|null|nil|none|unk|unknown|missing|undefined|unspecified|"
    r"not.?(known|available|applicable)|#\w+[!?]|\\n)?[\W_]*|-1",
    re.IGNORECASE,
)
_ID_WORDS = {"id", "uid", "uuid", "guid", "identifier"}
_ATTRIBUTE = re.compile(
    r"age|width|height|[wh]|[xy]_?(min|max|\d)?|left|top|right|bottom|size|area|resolution|bytes|"
    r"weight|year|month|hour|k?fold|frame|slice|count|score|confidence|licen[cs]e|caption|text"
)
_MIN_GROUPED_SHARE = 0.25  # of the rows; a column below it is nearly unique
_ID_BY_HEADER, _ID_BY_VALUES, _OTHER = range(3)


def is_id_header(header: str) -> bool:
    key = column_name(header)
    is_usual = GROUP_COLUMN.fullmatch(key) or key.endswith("id")
    return bool(is_usual) or not _ID_WORDS.isdisjoint(split_words(header))


def list_candidates(tables: Sequence[Table]) -> list[tuple[Table, Column]]:
    """List the columns that may hold groups: the one that an option names, or else spare ones."""
    options = tables[0].options
    if wanted := options["group"] or options.group_column:
        named = [(t, column) for t in tables if wanted != NONE and (column := t.find(wanted))]
        if not named and options["group"] not in (None, NONE):
            tables[0].require(wanted)
        return named
    return [
        (table, column)
        for table in tables
        if sum(not c.name and is_numeric(c) for c in table.spare) < 2  # not the corners of a box
        for column in table.spare
        if not is_label_header(column.name)
        if is_id_header(column.name) or not any(map(_ATTRIBUTE.fullmatch, split_words(column.name)))
    ]


def add_groups(listing: Listing, tables: Sequence[Table]) -> None:
    """Join the tables' spare columns by their headers, and take the groups from one of them."""
    cells: dict[str, dict[str, Any]] = defaultdict(dict)
    for table, column in list_candidates(tables) if tables else ():
        cells[column.title].update(zip(table.ids, column.cells, strict=True))
    if not cells:
        return
    samples = listing.samples
    columns = {header: [by_id.get(s.id) for s in samples] for header, by_id in cells.items()}
    labels, splits = [tuple(s.labels) for s in samples], [s.split for s in samples]
    names, notes = choose_groups(columns, labels, splits, tables[0].options)
    if names:
        pairs = zip(samples, names, strict=True)
        listing.samples = [sample._replace(group=sample.group or name) for sample, name in pairs]
    listing.notes += notes


def choose_groups(
    columns: Mapping[str, Sequence[Any]],
    labels: Sequence[Hashable],
    splits: Sequence[str],
    options: Options,
) -> tuple[list[str], list[str]]:
    """Return each row's group ("" for none) and the notes on them. Both are empty without groups.

    The column is the one that an option names, else one with a usual name such as `patient`, else
    the most id-like one whose values recur. A coarser id that contains it then replaces it.
    """
    values = {header: _read_names(cells) for header, cells in columns.items()}
    values = {header: names for header, names in values.items() if any(names)}
    if options["group"] or options.group_column:
        return next(iter(values.values()), []), []
    usual = [header for header in values if GROUP_COLUMN.fullmatch(column_name(header))]
    ranks = {
        header: rank
        for header, names in values.items()
        if any(labels) and (could_be_groups(names, labels) or _are_subjects(header, names, labels))
        if (rank := _rank(header, names, splits)) is not None
    }
    finest_first = sorted(ranks, key=lambda header: -len(set(values[header]) - {""}))
    # A usual name may also head kinds of class, such as `bird`, in which each class lies whole.
    real = [h for h in usual if len({*zip(labels, values[h], strict=True)}) > len({*labels})]
    if real:
        header, coarser = real[0], [h for h in finest_first if h in usual]
    elif ranks:
        header = min(finest_first, key=lambda h: (_is_nearly_unique(values[h]), ranks[h]))
        coarser = [h for h in finest_first if ranks[h] != _OTHER]
    else:
        return values[usual[0]] if usual else [], []
    names = values[header]
    for other in coarser:
        if other != header and (merged := _merge_into(names, values[other], header)):
            header, names = other, merged
    return names, [
        f"Its column {header!r} is taken for groups, each of which stays on one side of a split. "
        "To turn that off, add :group=none to the path, or set group_column=none."
    ]


def _read_names(cells: Sequence[Any]) -> list[str]:
    """Return the cells as text, with "" for a value that is not known, such as `n/a`."""
    texts = [str(cell) if isinstance(cell, str | int | float) else "" for cell in cells]
    names = {text: "" if _UNKNOWN.fullmatch(text) else cell_text(text) for text in set(texts)}
    return [names[text] for text in texts]


def _are_subjects(header: str, names: list[str], labels: Sequence[Hashable]) -> bool:
    """Return whether a column says that it holds patients or the like, however few they are."""
    distinct = set(names) - {""}
    is_headed = SUBJECT_HEADER.fullmatch(column_name(header)) and (
        is_id_header(header) or are_ids(distinct)
    )
    return bool(is_headed or all(map(SUBJECT.fullmatch, distinct))) and divide_classes(
        names, labels
    )


def _rank(header: str, names: list[str], splits: Sequence[str]) -> int | None:
    """Return how much a column looks like an id, the most first, or None if it is an attribute."""
    if is_id_header(header):
        return _ID_BY_HEADER
    distinct = set(names) - {""}
    if not all(map(is_number, distinct)):
        if are_ids(distinct):
            return _ID_BY_VALUES
    elif not all(map(str.isdecimal, distinct)):  # measurements
        return None
    # Whoever made the splits would have kept real groups apart.
    crosses_splits = len({*zip(names, splits, strict=True)}) > 1.5 * len({*names})
    return None if crosses_splits else _OTHER


def _is_nearly_unique(names: list[str]) -> bool:
    grouped = sum(size for name, size in Counter(names).items() if name and size > 1)
    return grouped < _MIN_GROUPED_SHARE * len(names)


def _merge_into(fine: list[str], coarse: list[str], header: str) -> list[str] | None:
    """Return the coarse names if they keep the fine groups whole, and else None.

    A row with no coarse name, such as a lesion of an unknown patient, stays with its fine group.
    """
    parents = defaultdict(set)
    for child, parent in zip(fine, coarse, strict=True):
        if child and parent:
            parents[child].add(parent)
    if any(len(names) > 1 for names in parents.values()):
        return None
    merged = [
        parent or min(parents.get(child) or [child and f"{header} {child}"])
        for child, parent in zip(fine, coarse, strict=True)
    ]
    after, before = (len(set(names) - {""}) + names.count("") for names in (merged, fine))
    return merged if after < before else None
