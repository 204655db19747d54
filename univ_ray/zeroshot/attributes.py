"""Reading tables of attributes and lists of classes, as they are distributed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from univ_ray.data.matlab import read_matlab
from univ_ray.data.tables import (
    Row,
    column_name,
    is_number,
    number_in,
    pad_row,
    plain_name,
    read_lines,
    read_rows,
)
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

_AWA = "predicate-matrix-continuous.txt"
_MATRICES = (_AWA, "predicate-matrix-binary.txt", "class_attribute_labels_continuous.txt")
_IN_A_FOLDER = (_AWA, f"attributes/{_MATRICES[2]}", *_MATRICES[1:], "att_splits.mat")
_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_CLASS_COLUMNS = ("class", "classname", "name", "label")
_ID_COLUMNS = {"id", "index", "classid", "unnamed0"}


@dataclass(frozen=True)
class Attributes:
    file: Location
    classes: list[str]
    names: list[str]
    values: np.ndarray  # classes x names

    def of(self, classes: Sequence[str]) -> np.ndarray:
        return self.values[match_names(classes, self.classes, f"{self.file}: it has no row for")]


def match_names(wanted: Sequence[str], known: Sequence[str], missing: str) -> list[int]:
    """Find each name among `known`: as it is spelt or, failing that, in any spelling."""
    places: dict[tuple[bool, str], list[int]] = {}
    for index, name in enumerate(known):
        for key in ((True, name), (False, plain_name(name))):
            places.setdefault(key, []).append(index)
    candidates = [
        places.get((True, name)) or places.get((False, plain_name(name)), []) for name in wanted
    ]
    if lacking := [name for name, fits in zip(wanted, candidates, strict=True) if not fits]:
        raise InputError(f"{missing} {some(lacking)}. Names must match; their order is not used.")
    if twice := [name for name, fits in zip(wanted, candidates, strict=True) if len(fits) > 1]:
        raise InputError(f"{missing.partition(': ')[0]}: {some(twice)} is there twice. Keep one.")
    return [fits[0] for fits in candidates]


def read_attributes(where: Location) -> Attributes:
    """Read AwA's or CUB's folder or matrix, att_splits.mat, or a table with a row per class."""
    if where.is_dir():
        files = [where / name for name in _IN_A_FOLDER if (where / name).exists()]
        if not files:
            raise InputError(f"{where}: it has none of {some(_IN_A_FOLDER)}. Name the file itself.")
        where = files[0]
    if where.name.lower().endswith(".mat"):
        return _from_matlab(where)
    return _from_matrix(where) if where.name in _MATRICES else _from_table(where)


def read_class_list(file: Location, classes: Sequence[str]) -> list[int]:
    """Read a class a line, perhaps after its number, and return their places among `classes`."""
    known = {plain_name(name) for name in classes}
    names = []
    for _, words in read_lines(file):
        whole = " ".join(words).strip('",;')
        numbered = plain_name(whole) not in known and words[0].isdecimal() and len(words) > 1
        names.append(" ".join(words[1:]) if numbered else whole)
    if names and column_name(names[0]) in {"class", "classes", "name", "label"} - known:
        del names[0]
    return match_names(names, classes, f"{file}: the data has no class")


def beside(file: Location, name: str) -> Location | None:
    """Find `name` beside a file. CUB keeps its lists one or two folders above its matrix."""
    folder = file if file.is_dir() else file.parent
    ups = (".", "..", "../..") if folder.name == "attributes" else (".",)
    places = (folder / up / name for up in ups)
    return next((place for place in places if place.exists()), None)


def _from_matrix(file: Location) -> Attributes:
    listed, named = beside(file, "classes.txt"), beside(file, "predicates.txt")
    if not listed:
        raise InputError(f"{file}: there is no classes.txt beside it to name its rows. Add it.")
    classes = _read_names(listed)
    rows = read_rows(file)
    if len(rows) != len(classes):
        raise InputError(f"{file}: {len(rows)} rows, and {listed} has {len(classes)} classes.")
    named = named or beside(file, "attributes.txt")
    names = _read_names(named) if named else [str(n + 1) for n in range(len(rows[0].cells))]
    values = _numbers(rows, names, range(len(names)), file)
    if file.name == _AWA:  # There, -1 marks a value that is missing.
        known = np.ma.masked_equal(values, -1)
        values = np.where(known.mask, known.mean(0).filled(0), values)
    return Attributes(file, classes, names, values)


def _read_names(file: Location) -> list[str]:
    """Read a name from each line. Where the lines are numbered, sort by those numbers."""
    lines = [row.cells for row in read_lines(file)]
    numbered = {int(w[0]): " ".join(w[1:]) for w in lines if w[0].isdecimal() and len(w) > 1}
    if not numbered:
        return [" ".join(words) for words in lines]
    if sorted(numbered) != list(range(min(numbered), min(numbered) + len(lines))):
        raise InputError(f"{file}: each line needs a number of its own and a name, with no gaps.")
    return [numbered[number] for number in sorted(numbered)]


def _from_matlab(file: Location) -> Attributes:
    content = read_matlab(file, "allclasses_names", "att")
    values = np.asarray(content.get("original_att", content["att"]), np.float64).T
    classes = [str(name) for name in content["allclasses_names"]]
    return Attributes(file, classes, [str(n + 1) for n in range(values.shape[1])], values)


def _from_table(file: Location) -> Attributes:
    rows = read_rows(file)
    width = max(sum(map(bool, row.cells)) for row in rows)
    while len(rows) > 1 and 2 * sum(map(bool, rows[0].cells)) <= width:  # a title
        del rows[0]
    titles = [column_name(cell) for cell in rows[0].cells]
    named = [titles.index(title) for title in _CLASS_COLUMNS if title in titles]
    texts = (index for index, cell in enumerate(rows[-1].cells) if not _is_value(cell))
    label = named[0] if named else next(texts, 0)
    # A header may itself be numbers, as in `class,1,2,3`.
    if named or not titles[0] or not any(map(_is_value, rows[0].cells)):
        header = rows.pop(0).cells
    else:
        header = [str(n - label) if n > label else "id" for n in range(len(titles))]
    ids = [i for i, t in enumerate(header) if column_name(t) in _ID_COLUMNS or not (i or t)]
    columns = [i for i in range(len(header)) if i not in (label, *ids)]
    if not rows or not columns:
        raise InputError(f"{file}: it needs a row for each class: its name, and then numbers.")
    values = _numbers(rows, header, columns, file)
    classes = [row.cells[label] for row in rows]
    return Attributes(file, classes, [header[i] for i in columns], values)


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.casefold() in _WORDS


def _numbers(
    rows: list[Row], header: list[str], columns: Sequence[int], file: Location
) -> np.ndarray:
    values = np.empty((len(rows), len(columns)))
    for numbers, row in zip(values, rows, strict=True):
        cells = pad_row(row, len(header), file)
        for place, column in enumerate(columns):
            if not _is_value(cell := cells[column]):
                raise InputError(
                    f"{file}, line {row.line}: {header[column]!r} is {cell!r}. Write a number."
                )
            numbers[place] = number_in(_WORDS.get(cell.casefold(), cell))
    return values
