"""A table of any format as columns, and the column that gives its splits."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Any

from univ_ray.data.layouts.labels import LABEL_COLUMNS, cell_text
from univ_ray.data.options import NONE, Options
from univ_ray.data.samples import SPLIT_COLUMNS, SPLITS, split_named
from univ_ray.data.tables import column_name
from univ_ray.errors import InputError, suggest
from univ_ray.storage import Location

FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "false", "no", ""), False),
}
# Columns of true or false: the split of a true row, and that of a false one.
_SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
    "istest": ("test", "train"),
}
SPLIT_HEADERS = (*SPLIT_COLUMNS, *_SPLIT_FLAGS)


class Column:
    def __init__(self, number: int, name: str, cells: Iterable[Any]) -> None:
        self.number = number  # from 1
        self.name = name  # empty if the table has no header
        self.key = column_name(name)
        self.title = name or str(number)
        self._unread = cells  # A Parquet column is only read if it is needed.

    @cached_property
    def cells(self) -> list[Any]:
        return list(self._unread)

    @cached_property
    def texts(self) -> list[str]:
        to_text = cache(cell_text)
        return [to_text(str(cell)) if cell is not None else "" for cell in self.cells]

    @cached_property
    def holds_flags(self) -> bool:
        """Whether most cells that are not empty say true or false."""
        marks = [text.casefold() in FLAGS or text == "-1" for text in self.texts if text]
        return 2 * sum(marks) >= len(marks)


class Table:
    """Columns, with the roles that have been found for them so far."""

    def __init__(
        self, file: Location, options: Options, lines: Sequence[int], columns: list[Column]
    ) -> None:
        self.file, self.options, self.lines, self.columns = file, options, lines, columns
        self.spare = list(columns)  # those that may still be labels or groups
        self.ids: list[str] = []  # of each row's sample
        self.splits: list[str] = []
        self.label_columns: list[Column] = []  # one of names, or one of 0 and 1 for each class
        self.labels_are_stated = False  # by an option, a header or the table's form

    def find(self, wanted: str) -> Column | None:
        """Find the column that an option names, by its header or its number."""
        named = [column for column in self.columns if column.name == wanted]
        named += [column for column in self.columns if column.key == column_name(wanted)]
        named += [column for column in self.columns if str(column.number) == wanted]
        return next(iter(named), None)

    def require(self, wanted: str) -> Column:
        if column := self.find(wanted):
            return column
        remedy = suggest(wanted, [column.name for column in self.columns])
        raise InputError(f"{self.file}: it has no column {wanted!r}. {remedy}")

    def list_wanted_labels(self) -> list[str]:
        """List the columns that `label=` names. A header may have a plus sign of its own."""
        whole = [column.name for column in self.columns if column.name == self.options["label"]]
        return whole[:1] or self.options.listed("label")


def read_splits(table: Table, candidates: Sequence[Column], default: str) -> list[str]:
    """Read each row's split. Once options name some values, the others are `train`."""
    column = _find_split_column(table, candidates)
    table.spare = [other for other in table.spare if other is not column]
    if not column or not any(column.texts):
        return [default] * len(table.lines)
    texts = set(column.texts)
    renamed = table.options.renamed_splits()
    if absent := sorted(renamed.keys() - map(str.casefold, texts)):
        remedy = suggest(absent[0], texts)
        raise InputError(f"{table.file}: {column.name!r} is never {absent[0]!r}. {remedy}")
    is_unnamed = not any(map(split_named, texts))
    rest = "train" if renamed and is_unnamed and "train" not in renamed.values() else ""
    if not renamed and (meanings := _SPLIT_FLAGS.get("is" + column.key.removeprefix("is"))):
        flags = FLAGS | {"-1": False} if texts <= {"-1", "1"} else FLAGS
        renamed = {text: meanings[not flag] for text, flag in flags.items()}
    splits = {text: renamed.get(text.casefold()) or split_named(text) or rest for text in texts}
    for line, text in zip(table.lines, column.texts, strict=True):
        if not splits[text]:
            lines = [f"{split}={text}" for split in SPLITS if text]
            raise InputError(
                f"{table.file}, line {line}: {text!r} is not a split. Write train, val or test. "
                + table.options.choices([*lines, f"split={NONE}"])
            )
    return [splits[text] for text in column.texts]


def _find_split_column(table: Table, candidates: Sequence[Column]) -> Column | None:
    """Find the column by `split=`, by its header, or by its values."""
    if wanted := table.options["split"]:
        return None if wanted == NONE else table.require(wanted)

    def holds_splits(column: Column) -> bool:
        splits = list(map(split_named, column.texts))
        are_several = len(set(splits) - {None}) > 1
        if column.key in LABEL_COLUMNS:
            return are_several and None not in splits
        return 2 * splits.count(None) <= len(splits) and (are_several or len(candidates) > 1)

    named = [column for column in candidates if column.key in SPLIT_HEADERS]
    columns = named or list(filter(holds_splits, candidates))
    if not columns and any(column.key in LABEL_COLUMNS for column in candidates):
        # A lone column of 0 and 1 that is named `test` is no class, if another holds the labels.
        flags = [c for c in candidates if c.key not in LABEL_COLUMNS and c.holds_flags]
        columns = [c for c in flags if len(flags) == 1 and f"is{c.key}" in _SPLIT_FLAGS]
    return columns[-1] if columns else None
