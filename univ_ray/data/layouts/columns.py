"""Which of a table's columns hold the labels, the splits and the groups, in any format."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from univ_ray.data.layouts.labels import (
    ONE_NAME,
    PLURAL,
    Labels,
    cell_text,
    check_spelling,
    read_labels,
)
from univ_ray.data.layouts.table_files import Column, Table
from univ_ray.data.layouts.words import NO_LABEL
from univ_ray.data.options import NONE, Options
from univ_ray.data.samples import SPLIT_COLUMNS, SPLITS, group_column, split_named
from univ_ray.data.tables import column_name, is_number
from univ_ray.errors import InputError, some, suggest
from univ_ray.storage import Location

LABEL_COLUMNS = (*ONE_NAME, "label", "category", "target", "tag", *PLURAL)
_SUBJECTS = (
    *("species", "breed", "diagnosis", "dx", "disease", "choice", "choices"),
    *("classid", "categoryid", "labelid", "categoryname", "y"),
)
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "false", "no", ""), False),
}
# Columns of true or false: the split of a true row, and that of a false one.
SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
    "istest": ("test", "train"),
}
EMPTY = "empty"
_FEWEST_ROWS = 4  # that can show whether values recur


class NoLabelColumn(InputError):
    """`candidates` names the columns that could hold labels."""

    candidates: Sequence[str] = ()


@dataclass(frozen=True)
class LabelColumns:
    columns: Sequence[Column]  # one of names, or one of 0 and 1 for each class
    is_stated: bool  # whether the header or an option says that they are the labels

    def __str__(self) -> str:
        if len(self.columns) > 1:
            return f"its {len(self.columns):,} columns of 0 and 1"
        return f"the column {self.columns[0].name!r}" if self.columns[0].name else "a column"

    def warnings(self, options: Options) -> list[str]:
        """Warn of empty cells among written zeros, which may mean that nobody looked."""
        if len(self.columns) == 1 or EMPTY in options.listed("missing"):
            return []
        texts = {c.name: {cell_text(cell).casefold() for cell in c.cells} for c in self.columns}
        mixed = [name for name, own in texts.items() if "" in own and own & {"0", "false", "no"}]
        text = f"Empty cells under {some(mixed, 3)} count as 0; missing={EMPTY} makes them unknown."
        return [text] if mixed else []

    def read(self, table: Table, splits: Sequence[str], options: Options) -> Labels:
        if len(self.columns) == 1:
            return read_labels(*self.columns[0], splits, table.file, options)
        rows: list[list[str]] = [[] for _ in table.lines]
        ignored: list[list[str]] = [[] for _ in table.lines]
        for column in self.columns:
            flags = _flags(column, table, options)
            for row, unknown, flag in zip(rows, ignored, flags, strict=True):
                row += [column.name] * (flag is True)
                unknown += [column.name] * (flag is None)
        check_spelling(rows, table.file)
        return Labels(list(rows), any(ignored) or any(len(row) != 1 for row in rows), ignored)


def column_named(names: Sequence[str], wanted: str, file: Location) -> int:
    """Find the column that an option names, by its header or its number from 1."""
    plain = list(map(column_name, names))
    if column_name(wanted) in plain:
        return names.index(wanted) if wanted in names else plain.index(column_name(wanted))
    if wanted.isdecimal() and 0 < int(wanted) <= len(names):
        return int(wanted) - 1
    raise InputError(f"{file}: it has no column {wanted!r}. {suggest(wanted, names)}")


def label_columns(
    table: Table, columns: Sequence[Column], options: Options, classes: Collection[str] = ()
) -> LabelColumns:
    """Choose among `columns`. If `classes` are known, a column that holds them is the one."""
    if options["label"]:
        stated = {index: table.columns[index] for index in stated_labels(table, options)}
        if len(stated) > 1:  # Each is a class, and needs a name.
            stated = {i: c._replace(name=c.name or str(i + 1)) for i, c in stated.items()}
        return LabelColumns(list(stated.values()), True)
    names = [column_name(column.name) for column in columns]
    known = [columns[names.index(name)] for name in LABEL_COLUMNS if name in names][:1]
    if known and names.count(column_name(known[0].name)) > 1:
        raise InputError(f"{table.file}: two columns are named {known[0].name!r}. Rename one.")
    has_header = any(column.name for column in table.columns)
    rest = [
        c
        for c in columns
        if (_may_label(c) if has_header else len(columns) == 1 or not counts_rows(c.cells))
    ]
    rest = rest if has_header or len(rest) < 2 else _without_numberings(rest)
    flags = [column for column in rest if has_header and _mostly_flags(column.cells)]
    are_flags = len(flags) > 1 and all(
        _is_remark(c) and c not in known for c in rest if c not in flags
    )
    as_flags = ["label=" + "+".join(column.name for column in flags)] * (len(flags) > 1)
    if known and are_flags and not column_name(known[0].name).startswith("label"):
        raise InputError(
            f"{table.file}: {known[0].name!r} could be the label, or one 0/1 column among others. "
            + options.choices([f"label={known[0].name}", *as_flags])
        )
    subjects = [column for column in rest if is_subject(column.name)]
    if known or (are_flags and not subjects):
        return LabelColumns(known or flags, is_stated=True)

    holding = [column for column in rest if classes and _holds(column.cells, classes)]
    recurring = [column for column in rest if recurs(column.cells)]
    in_words = [column for column in recurring if not _is_numeric(column)] * (len(recurring) == 1)
    for likely in (holding, subjects, rest, in_words):
        if len(likely) == 1:
            return LabelColumns(likely, is_stated=not has_header and len(columns) == 1)
    words = [c.name or str(table.columns.index(c) + 1) for c in subjects or recurring or columns]
    lines = [*(f"label={word}" for word in words[:6]), *as_flags]
    if not has_header and table.file.name.endswith(".txt") and columns == table.columns[1:]:
        lines += [f"separator={NONE}"] * (not all(map(_is_numeric, columns)))  # all as one label
    remedy = options.choices(lines) if lines else "Add one that is named `label`."
    error = NoLabelColumn(f"{table.file}: cannot tell which column holds the labels. {remedy}")
    error.candidates = [column.name for column in recurring]
    raise error


def is_subject(header: str) -> bool:
    name = column_name(header)
    return name in _SUBJECTS or name.endswith(("label", "labels"))


def _may_label(column: Column) -> bool:
    name = column_name(column.name)
    is_numbering = not name or (
        name in ("id", "index") and len({*map(str, column.cells)}) == len(column.cells)
    )
    return not (is_numbering or NO_LABEL.fullmatch(name))


def _without_numberings(columns: list[Column]) -> list[Column]:
    """Leave out the nameless columns that only give a number to each class of another."""
    worded = [column for column in columns if not _is_numeric(column)]
    names = [list(map(cell_text, column.cells)) for column in worded]

    def is_numbering(column: Column) -> bool:
        numbers = list(map(cell_text, column.cells))
        pairs = ((len({*zip(numbers, own, strict=True)}), len({*own})) for own in names)
        return any(joint == count == len({*numbers}) for joint, count in pairs)

    return [column for column in columns if column in worded or not is_numbering(column)]


def _is_numeric(column: Column) -> bool:
    return all(map(is_number, filter(None, map(cell_text, column.cells))))


def _is_remark(column: Column) -> bool:
    return not (recurs(column.cells) or _is_numeric(column))


def stated_labels(table: Table, options: Options) -> list[int]:
    names = [column.name for column in table.columns]
    wanted = [options["label"] or ""] if options["label"] in names else options.listed("label")
    return [column_named(names, name, table.file) for name in wanted]


def split_column(table: Table, columns: Sequence[Column], options: Options) -> Column | None:
    """Find the column that is named as the split or, failing that, one that mostly holds splits."""
    if wanted := options["split"]:
        headers = [column.name for column in table.columns]
        return None if wanted == NONE else table.columns[column_named(headers, wanted, table.file)]
    named = [c for c in columns if column_name(c.name) in (*SPLIT_COLUMNS, *SPLIT_FLAGS)] or [
        column
        for column in columns
        if len(columns) > 1 or len(set(map(split_named, map(str, column.cells))) - {None}) > 1
        if column_name(column.name) not in LABEL_COLUMNS or _only_splits(column.cells)
        if 2 * sum(bool(split_named(str(cell))) for cell in column.cells) >= len(column.cells)
    ]
    if not named and any(column_name(column.name) in LABEL_COLUMNS for column in columns):
        flags = [
            c
            for c in columns
            if _mostly_flags(c.cells) and column_name(c.name) not in LABEL_COLUMNS
        ]
        named = [c for c in flags if len(flags) == 1 and f"is{column_name(c.name)}" in SPLIT_FLAGS]
    return named[-1] if named else None


def _only_splits(cells: Sequence[Any]) -> bool:
    splits = set(map(split_named, map(str, cells)))
    return len(splits) > 1 and None not in splits


def read_splits(column: Column, table: Table, options: Options) -> list[str] | None:
    """Read each row's split. Once options name some values, the others are `train`."""
    texts = {cell: cell_text(cell) for cell in dict.fromkeys(column.cells)}
    if not any(texts.values()):
        return None
    renamed = options.renamed_splits()
    for value in renamed.keys() - map(str.casefold, texts.values()):
        raise InputError(
            f"{table.file}: {column.name!r} is never {value!r}. {suggest(value, {*texts.values()})}"
        )
    meanings = SPLIT_FLAGS.get("is" + column_name(column.name).removeprefix("is"))
    if meanings and not renamed:
        return [meanings[not flag] for flag in _flags(column, table)]
    unnamed = not any(map(split_named, texts.values()))
    rest = "train" if renamed and unnamed and "train" not in renamed.values() else None
    splits = {c: renamed.get(t.casefold()) or split_named(t) or rest for c, t in texts.items()}
    for line, cell in zip(table.lines, column.cells, strict=True):
        if not splits[cell]:
            lines = [f"{split}={texts[cell]}" for split in SPLITS if texts[cell]]
            raise InputError(
                f"{table.file}, line {line}: {texts[cell]!r} is not a split. Write train, val or "
                f"test. {options.choices([*lines, f'split={NONE}'])}"
            )
    return [str(splits[cell]) for cell in column.cells]


def groups_column(table: Table, columns: Sequence[Column], options: Options) -> Column | None:
    """Find the column of groups. Unasked, leave one that may be the label or a class."""
    if wanted := options["group"]:
        headers = [column.name for column in table.columns]
        return None if wanted == NONE else table.columns[column_named(headers, wanted, table.file)]
    names = [column.name for column in columns]
    if (index := group_column(names, options.group_column)) is None:
        return None
    has_label = options["label"] or any(column_name(name) in LABEL_COLUMNS for name in names)
    may_be_label = len(names) == 1 or set(map(cell_text, columns[index].cells)) <= {"0", "1", ""}
    return columns[index] if options.group_column or has_label or not may_be_label else None


def recurs(cells: Sequence[Any]) -> bool:
    """Say whether a column's values are few enough to be classes."""
    values = [text for text in map(cell_text, cells) if text]
    return (
        len(values) >= max(_FEWEST_ROWS, len(cells) / 2)
        and 2 <= len(set(values)) <= len(values) / 2
    )


def counts_rows(cells: Sequence[Any], starts: Collection[int] = (0, 1)) -> bool:
    numbers = list(map(cell_text, cells))
    is_run = any(numbers == list(map(str, range(start, start + len(cells)))) for start in starts)
    return len(cells) > 2 and is_run


def _holds(cells: Sequence[Any], classes: Collection[str]) -> bool:
    return 2 * sum(cell_text(cell) in classes for cell in cells) > len(cells)


def _mostly_flags(cells: Sequence[Any]) -> bool:
    texts = [cell_text(cell).casefold() for cell in cells]
    # Remarks are mostly empty too.
    marks = [text in _FLAGS or text == "-1" for text in texts if text]
    return not marks or 2 * sum(marks) >= len(marks)


def _flags(column: Column, table: Table, options: Options | None = None) -> list[bool | None]:
    """Read true or false. With `options`, a cell that they name as missing is None."""
    texts = [cell_text(cell).casefold() for cell in column.cells]
    meanings: dict[str, bool | None] = dict(_FLAGS)
    unknown = (
        {"" if one == EMPTY else one.casefold() for one in options.listed("missing")}
        if options
        else set()
    )
    if set(texts) - unknown <= {"-1", "1"}:
        meanings["-1"] = False
    meanings |= dict.fromkeys(unknown)
    for line, cell, text in zip(table.lines, column.cells, texts, strict=True):
        if text not in meanings:
            remedy = "Write 0 or 1."
            if options:
                doubtful = [cell_text(cell), *["0"] * (set(texts) == {"-1", "0", "1"})]
                lines = options.choices(f"missing={one}" for one in doubtful)
                remedy += f" Or a value means unknown. {lines}"
            raise InputError(f"{table.file}, line {line}: {cell!r} under {column.name!r}. {remedy}")
    return [meanings[text] for text in texts]


def unknown_image_column(table: Table, options: Options) -> InputError:
    names = [column.name for column in table.columns]
    lines = options.choices(["image=COLUMN:root=FOLDER"])
    return InputError(f"{table.file}: none of its columns ({some(names)}) names images. {lines}")
