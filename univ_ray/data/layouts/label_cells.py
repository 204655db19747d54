"""What a manifest's columns say about each image's classes."""

import re
from collections import Counter

from univ_ray.data.tables import column_name
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

_ONE_NAME = ("classname", "labelname", "class")
_SINGULAR = ("label", "category", "target", "tag")
_PLURAL = ("labels", "classes", "categories", "tags")
LABEL_COLUMNS = (*_ONE_NAME, *_SINGULAR, *_PLURAL)
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "false", "no", ""), False),
}


class NoLabelColumn(InputError):
    pass


def parse_labels(
    columns: list[tuple[str, list]], lines: list[int], file: Location, guess_column: bool = True
) -> tuple[list[list[str]], bool]:
    """Return each row's class names, and whether the data set is multi-label."""
    names = [column_name(name) for name, _ in columns]
    known = [names.index(name) for name in LABEL_COLUMNS if name in names]
    if known and names.count(names[known[0]]) > 1:
        raise InputError(f"{file}: two columns are named {columns[known[0]][0]!r}. Rename one.")
    # An unnamed column, or one named `id`, is a row number.
    classes = [c for c, name in zip(columns, names, strict=True) if name not in ("", "id", "index")]
    all_flags = len(classes) > 1 and all(_mostly_flags(cells) for _, cells in classes)
    if known and all_flags and not names[known[0]].startswith("label"):
        raise InputError(
            f"{file}: {columns[known[0]][0]!r} could be the label, or one 0/1 column among others. "
            "Name it `label` if it is the label, or something else if it is a class."
        )
    if known:
        labels, several = _from_cells(*columns[known[0]], file)
    elif all_flags:
        labels = _from_flags(classes, lines, file)
        several = any(len(row) != 1 for row in labels)
    elif names == [""] or (len(classes) == 1 and guess_column):
        labels, several = _from_cells(*(classes or columns)[0], file)
    else:
        raise NoLabelColumn(
            f"{file}: cannot tell which column holds the labels. Add a header that names it "
            "`label`, or keep only the path, the split and one 0/1 column per class."
        )
    _check_spelling(labels, file)
    return labels, several


def cell_text(cell: object) -> str:
    """Spreadsheets and data frames write the label 3 as 3.0 or 3,0."""
    text = "" if cell is None else " ".join(str(cell).split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def _mostly_flags(cells: list) -> bool:
    return sum(cell_text(cell).casefold() in _FLAGS for cell in cells) > len(cells) / 2


def _from_flags(
    columns: list[tuple[str, list]], lines: list[int], file: Location
) -> list[list[str]]:
    labels: list[list[str]] = [[] for _ in lines]
    for name, cells in columns:
        for row, line, cell in zip(labels, lines, cells, strict=True):
            flag = _FLAGS.get(cell_text(cell).casefold())
            if flag is None:
                raise InputError(f"{file}, line {line}: {cell!r} under {name!r}. Write 0 or 1.")
            if flag:
                row.append(name)
    return labels


def _from_cells(header: str, cells: list, file: Location) -> tuple[list[list[str]], bool]:
    if any(isinstance(cell, list) for cell in cells):
        rows = [cell if isinstance(cell, list) else [cell] for cell in cells]
    else:
        texts = [cell_text(cell).strip(";| ") for cell in cells]
        if any(texts) and all(re.fullmatch(r"(\[.*\])?", text) for text in texts):
            # A list as Python or JSON prints it.
            items = [re.findall(r"'([^']*)'|\"([^\"]*)\"|([^\s,\[\]][^,\]]*)", t) for t in texts]
            rows = [["".join(item) for item in row] for row in items]
        elif delimiter := _find_delimiter(header, set(texts), file):
            rows = [re.split(delimiter, text) for text in texts]
        else:
            return [[text] if text else [] for text in texts], False
    labels = [list(filter(None, map(cell_text, row))) for row in rows]
    are_vectors = {*map(len, labels)} == {len(labels[0])} - {0, 1}
    if are_vectors and {name for row in labels for name in row} <= {"0", "1"}:
        raise InputError(f"{file}: its labels are vectors of 0 and 1. List the classes' names.")
    return labels, True


def _find_delimiter(header: str, cells: set[str], file: Location) -> str | None:
    """Commas and spaces also occur inside names, so they delimit only where the parts recur."""
    name = column_name(header)
    if name in _ONE_NAME:
        return None
    if any(re.search("[;|]", cell) for cell in cells):
        return "[;|]"
    for delimiter in (",", " "):
        joined = sorted(cell for cell in cells if delimiter in cell)
        parts = {cell: {part.strip() for part in cell.split(delimiter)} for cell in cells}
        counts = Counter(part for cell in cells for part in parts[cell])
        within = {part for cell in joined for part in parts[cell]}
        recurring = sum(counts[part] > 1 for part in within)
        mostly_recur = recurring > len(within) / 2
        stand_alone = within <= cells
        if not joined:
            continue
        if name not in _PLURAL:
            several = not name and stand_alone
            doubtful = stand_alone or (delimiter == "," and mostly_recur)
        elif delimiter == ",":
            several = recurring > 0
            doubtful = True
        else:
            several = mostly_recur and (name == "tags" or not within.isdisjoint(cells))
            doubtful = mostly_recur
        if several:
            return delimiter
        if doubtful:
            raise InputError(
                f"{file}: {joined[0]!r} could be one class or several. Put `;` between classes if "
                "it is several, or name the column `class` if it is one."
            )
    return None


def _check_spelling(labels: list[list[str]], file: Location) -> None:
    spellings: dict[str, str] = {}
    for name in sorted({name for row in labels for name in row if len(name) > 1}):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{file}: the labels {some([other, name])} differ only in letter case. "
                "Spell them the same if they are one class, or rename one."
            )
