"""Choosing the columns that hold a table's labels, and giving its samples those labels."""

import re
from collections.abc import Collection, Sequence

from univ_ray.data.layouts import labels, words
from univ_ray.data.layouts.labels import LABEL_COLUMNS, Labels
from univ_ray.data.layouts.table import FLAGS, Column, Table
from univ_ray.data.options import NONE
from univ_ray.data.samples import Listing, Sample, Skipped, split_within
from univ_ray.data.tables import column_name, is_number
from univ_ray.errors import InputError, some

_SUBJECTS = (
    *("species", "breed", "diagnosis", "dx", "disease", "choice", "choices"),
    *("classid", "categoryid", "labelid", "categoryname", "y"),
)
_EMPTY = "empty"
_FEWEST_ROWS = 4  # that can show whether values recur


class UnclearLabels(InputError):
    """Several of a table's columns could hold the labels."""


def choose_labels(table: Table, classes: Collection[str] = ()) -> InputError | None:
    """Set the table's `label_columns`, or return the reason why it has none.

    They are the first of: those that `label=` names, one with a usual header, columns of 0 and 1,
    and the only one that holds the known `classes`, names a subject, is left, or recurs.
    """
    options = table.options
    if wanted := table.list_wanted_labels():
        table.label_columns, table.labels_are_stated = list(map(table.require, wanted)), True
        return None
    columns = [column for column in table.spare if not _is_group(column, table)]
    named = [column for key in LABEL_COLUMNS for column in columns if column.key == key]
    if named[1:] and named[0].key == named[1].key:
        raise InputError(f"{table.file}: two columns are named {named[0].name!r}. Rename one.")
    has_header = any(column.name for column in table.columns)
    if has_header:
        rest = [c for c in columns if c.key and not words.NO_LABEL.fullmatch(c.key)]
        rest = [c for c in rest if c.key not in ("id", "index") or len({*c.texts}) < len(c.texts)]
    else:
        rest = [column for column in columns if not (columns[1:] and counts_rows(column.texts))]
    flags = [column for column in rest if has_header and column.holds_flags]
    as_flags = ["label=" + "+".join(column.name for column in flags)] if len(flags) > 1 else []
    # Only remarks, which are neither numbers nor recur, may stand beside columns of 0 and 1.
    others = (column for column in rest if column not in flags)
    are_flags = as_flags and not any(c in named or recurs(c.texts) or is_numeric(c) for c in others)
    if named and are_flags and not named[0].key.startswith("label"):
        raise InputError(
            f"{table.file}: {named[0].name!r} could be the label, or one 0/1 column among others. "
            + options.choices([f"label={named[0].name}", *as_flags])
        )
    subjects = [column for column in rest if is_label_header(column.name)]
    if named or (are_flags and not subjects):
        table.label_columns, table.labels_are_stated = named[:1] or flags, True
        return None

    holding = [c for c in rest if 2 * sum(text in classes for text in c.texts) > len(c.texts)]
    recurring = [column for column in rest if recurs(column.texts)]
    in_words = recurring if len(recurring) == 1 and not is_numeric(recurring[0]) else []
    for likely in (holding, subjects, rest, in_words):
        if len(likely) == 1:
            table.label_columns = likely
            table.labels_are_stated = not has_header and len(columns) == 1
            return None
    lines = [f"label={column.title}" for column in (subjects or recurring or columns)[:6]]
    is_line = not has_header and table.file.name.endswith(".txt") and columns == table.columns[1:]
    if is_line and not all(map(is_numeric, columns)):
        lines.append(f"separator={NONE}")  # all the words as one label
    remedy = options.choices(lines + as_flags) if lines else "Add one that is named `label`."
    error = UnclearLabels if recurring else InputError
    return error(f"{table.file}: cannot tell which column holds the labels. {remedy}")


def is_label_header(header: str) -> bool:
    key = column_name(header)
    return key in (*LABEL_COLUMNS, *_SUBJECTS) or key.endswith(("label", "labels"))


def has_named_labels(table: Table) -> bool:
    header = table.label_columns[0].name
    return bool(header) and (table.labels_are_stated or is_label_header(header))


def has_doubtful_labels(table: Table) -> bool:
    """Return whether a column that nothing names looks like a group, a split, a size or a date."""
    if table.options["label"] or has_named_labels(table):
        return False
    column = table.label_columns[0]
    header, values = words.split_words(column.name), set(column.texts) - {""}
    # In a table such as train.csv, `landmark_id` is a class.
    is_id = "id" in header and not re.search("(?i)train|val|test|label", table.file.name)
    group = words.GROUP_HEADER.fullmatch(column.key)
    is_group = group and (group["id"] or (words.are_ids(values) and not column.holds_flags))
    splits = set(map(split_within, values))
    return (
        bool(is_id or is_group)
        or (len(splits) > 1 and None not in splits)
        or any(map(words.CIRCUMSTANCE_WORD.fullmatch, header))
        or (len(values) > 1 and all(map(words.CIRCUMSTANCE.fullmatch, values)))
    )


def describe_labels(table: Table) -> str:
    first, *others = table.label_columns
    if others:
        return f"its {len(table.label_columns):,} columns of 0 and 1"
    return f"the column {first.name!r}" if first.name else f"its column {first.number}"


def read_labels(table: Table) -> Labels:
    first, *others = table.label_columns
    if not others:
        return labels.read_labels(first.name, first.cells, table.splits, table.file, table.options)
    rows: list[list[str]] = [[] for _ in table.lines]
    ignored: list[list[str]] = [[] for _ in table.lines]
    for column in table.label_columns:
        for row, unknown, flag in zip(rows, ignored, _read_flags(column, table), strict=True):
            if flag is not False:
                (row if flag else unknown).append(column.title)
    labels.check_spelling(rows, table.file)
    return Labels(list(rows), any(ignored) or any(len(row) != 1 for row in rows), ignored)


def check_labels(table: Table) -> None:
    if has_doubtful_labels(table):
        raise InputError(
            f"{table.file}: {describe_labels(table)} looks like a group, a split, a size or a "
            "date. Add a column named `label`, unless those are the classes. "
            + table.options.choices([f"label={table.label_columns[0].title}"])
        )


def label_samples(table: Table, samples: Sequence[Sample], how: str) -> Listing:
    """Give each row's sample its labels, and skip those that have none."""
    check_labels(table)
    rows, several, ignored = read_labels(table)
    listing = Listing(how, task="multi-label" if several else "single-label")
    for sample, names, unknown in zip(samples, rows, ignored or [()] * len(rows), strict=True):
        if names is None or not (names or several):
            listing.skipped.append(Skipped(sample.id, "it has no class"))
        else:
            listing.samples.append(sample._replace(labels=names, ignored=unknown))
    table.spare = [column for column in table.spare if column not in table.label_columns]
    if len(table.label_columns) > 1 and _EMPTY not in table.options.listed("missing"):
        # An empty cell among written zeros may mean that nobody looked.
        texts = {c.title: set(map(str.casefold, c.texts)) for c in table.label_columns}
        zeros = {"0", "false", "no"}
        if mixed := [name for name, cells in texts.items() if "" in cells and cells & zeros]:
            listing.warnings.append(
                f"Empty cells under {some(mixed, 3)} count as 0; missing=empty makes them unknown."
            )
    return listing


def is_numeric(column: Column) -> bool:
    return all(map(is_number, filter(None, column.texts)))


def recurs(texts: Sequence[str]) -> bool:
    """Return whether a column's values are few enough to be classes."""
    values = list(filter(None, texts))
    are_enough = len(values) >= max(_FEWEST_ROWS, len(texts) / 2)
    return are_enough and 2 <= len(set(values)) <= len(values) / 2


def counts_rows(texts: list[str]) -> bool:
    runs = (list(map(str, range(start, start + len(texts)))) for start in (0, 1))
    return len(texts) > 2 and texts in runs


def _is_group(column: Column, table: Table) -> bool:
    """Tell a column of groups. A lone `subject`, or a `video` of 0 and 1, may be the label."""
    if wanted := table.options.values.get("group") or table.options.group_column:
        return column is table.find(wanted)
    is_usual = bool(words.GROUP_COLUMN.fullmatch(column.key))
    may_label = is_usual and (len(table.spare) == 1 or column.holds_flags)
    return is_usual and (column.key.startswith("patient") or not may_label)


def _read_flags(column: Column, table: Table) -> list[bool | None]:
    """Read true or false, and None for a cell that `missing=` names."""
    texts = list(map(str.casefold, column.texts))
    unknown = {"" if t == _EMPTY else t.casefold() for t in table.options.listed("missing")}
    meanings: dict[str, bool | None] = {**FLAGS, **dict.fromkeys(unknown)}
    if set(texts) - unknown <= {"-1", "1"}:
        meanings.setdefault("-1", False)
    for line, text in zip(table.lines, column.texts, strict=True):
        if text.casefold() not in meanings:
            doubtful = ["-1", "0"] if set(texts) == {"-1", "0", "1"} else [text]
            raise InputError(
                f"{table.file}, line {line}: {text!r} under {column.title!r}. Write 0 or 1. Or a "
                f"value means unknown. {table.options.choices(f'missing={v}' for v in doubtful)}"
            )
    return [meanings[text] for text in texts]
