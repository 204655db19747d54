"""What a column of labels says, in any format: one class, several, or none."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from univ_ray.data.options import NONE, Options
from univ_ray.data.tables import column_name, is_number, normalize_unicode
from univ_ray.errors import InputError, some

ONE_NAME = ("classname", "labelname", "class")
PLURAL = ("labels", "classes", "categories", "tags")
LABEL_COLUMNS = (*ONE_NAME, "label", "category", "target", "tag", *PLURAL)
# Exactly as R, pandas, spreadsheets and databases write them: `na` is a syllable.
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_SEPARATORS = {"space": " ", "comma": ",", "semicolon": ";"}
_BOXES = re.compile(r"([^\W\d]\S*( \d+){4} ?)+")  # as ImageNet's solutions on Kaggle have them


class Labels(NamedTuple):
    rows: list[list[str] | None]  # None where the label is missing
    several: bool
    ignored: Sequence[Sequence[str]] = ()  # each row's classes that count neither way, if any do


class Name(str):
    """A class's name that is known to be one, whatever it looks like."""


def name_classes(cells: list[Any], names: list[str] | None, where: object) -> list[Any]:
    """Replace the numbers by their classes' names, if there are any. -1 stands for none."""
    known = {-1: None, **dict(enumerate(map(Name, names or ())))}

    def replace(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(replace, cell))
        if isinstance(cell, int) and cell not in known:
            raise InputError(f"{where}: the label {cell} has no class name.")
        return known[cell] if isinstance(cell, int) else cell

    return list(map(replace, cells)) if names else cells


def read_labels(
    header: str, cells: Sequence[Any], splits: Sequence[str], where: object, options: Options
) -> Labels:
    """Read each cell's class names. `splits` tell a withheld label from a class."""
    cells = list(map(_unwrap_choices, cells))
    texts = [cell if isinstance(cell, list | Name) else cell_text(cell) for cell in cells]
    plain = ((text, split) for text, split in zip(texts, splits, strict=True) if type(text) is str)
    missing = missing_labels(plain, where, options)
    known = [None if type(text) is str and text in missing else text for text in texts]
    names: list[Any]
    if any(isinstance(cell, list) for cell in known):
        names, several = [c if isinstance(c, list) else c and [c] for c in known], True
    elif any(isinstance(cell, Name) for cell in known):
        return Labels([[str(cell)] if cell else None for cell in known], False)
    else:
        names, several = _split_cells(header, known, where, options)
    # Among several labels, an empty cell means that no class is present.
    rows = [
        [] if several and cell == "" else row and list(filter(None, map(cell_text, row)))
        for row, cell in zip(names, cells, strict=True)
    ]
    given = [row for row in rows if row is not None]
    are_vectors = several and len(lengths := {*map(len, given)}) == 1 and max(lengths) > 1
    if are_vectors and {name for row in given for name in row} <= {"0", "1"}:
        raise InputError(f"{where}: its labels are vectors of 0 and 1. List the classes' names.")
    fractions = {name for row in given for name in row if re.fullmatch(r"-?\d*[.,]\d+", name)}
    if len(fractions) > max(10, len(given) / 2):
        raise InputError(
            f"{where}: its labels are measurements, such as {min(fractions)}. Give classes."
        )
    check_spelling(given, where)
    return Labels(rows, several)


def missing_labels(pairs: Iterable[tuple[str, str]], where: object, options: Options) -> set[str]:
    """Find the texts that stand for no label, among pairs of a cell and its split."""
    if given := options.listed("missing"):
        return {"", *given} - {NONE}
    by_split = defaultdict(set)
    for text, split in pairs:
        by_split[split].add(text)
    every = set().union(*by_split.values())
    others = every - _MISSING - {"-1", "None"}

    def is_withheld(text: str) -> bool:
        """Return whether the text is the only label in the splits that have it."""
        return all(texts - _MISSING <= {text} for texts in by_split.values() if text in texts)

    doubtful = {
        "-1": others == {"0", "1"},
        "NA": bool(others) and all(re.fullmatch("[A-Z]{2}", text) for text in others),
    }
    for text, is_doubtful in doubtful.items():
        if is_doubtful and text in every and not is_withheld(text):
            lines = options.choices([f"missing={text}", f"missing={NONE}"])
            raise InputError(f"{where}: {text} could be a missing label, or a class. {lines}")
    missing = set(_MISSING)
    if others != {"1"} or is_withheld("-1"):
        missing.add("-1")
    # Python writes `None` among numbers. Among words, it is the class with nothing to see.
    if all(map(is_number, others)) or is_withheld("None"):
        missing.add("None")
    return missing


def cell_text(cell: object) -> str:
    """Return a cell as text. Spreadsheets and data frames write the label 3 as 3.0 or 3,0."""
    text = "" if cell is None else " ".join(str(cell).split())
    if re.fullmatch(r"-?\d\.\d+[eE]\+\d\d", text):  # as NumPy's savetxt writes it
        text = str(float(text))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def check_spelling(labels: Iterable[Iterable[str]], where: object) -> None:
    """Refuse two labels that may be one class, typed in two ways."""
    spellings: dict[str, str] = {}
    for name in sorted(
        {normalize_unicode(name) for row in labels for name in row if len(name) > 1}
    ):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".。")
        if (other := spellings.setdefault(plain, name)) != name:
            raise InputError(
                f"{where}: the labels {some([other, name])} differ only in letter case, "
                "the form of their letters or a closing full stop. "
                "Spell them the same if they are one class, or rename one."
            )


def _unwrap_choices(cell: Any) -> Any:
    """Take the list out of Label Studio's `{"choices": [...]}`."""
    if isinstance(cell, str) and re.fullmatch(r'\{\s*"choices"\s*:\s*\[.*\]\s*\}', cell):
        try:
            cell = json.loads(cell)
        except ValueError:
            return cell
    return cell.get("choices", cell) if isinstance(cell, dict) else cell


def _split_cells(
    header: str, cells: list[Any], where: object, options: Options
) -> tuple[list[Any], bool]:
    texts = {cell: cell.strip(";| ") for cell in cells if cell}
    parts: dict[str, list[str]]
    if texts and all(re.fullmatch(r"\[.*\]", text) for text in texts.values()):
        # A list as Python or JSON prints it.
        item = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s,\[\]][^,\]]*)")
        parts, several = {c: list(map("".join, item.findall(t))) for c, t in texts.items()}, True
    elif texts and all(map(_BOXES.fullmatch, texts.values())):
        parts = {cell: sorted(set(text.split()[::5])) for cell, text in texts.items()}
        several = any(len(names) > 1 for names in parts.values())
    else:
        between = _find_separator(header, set(texts.values()), where, options)
        parts = {c: re.split(between, text) if between else [text] for c, text in texts.items()}
        several = bool(between)
    return [parts.get(cell) for cell in cells], several


def _find_separator(header: str, cells: set[str], where: object, options: Options) -> str | None:
    """Find the pattern between classes. Commas and spaces count only where the parts recur."""
    if given := options["separator"]:
        return None if given == NONE else re.escape(_SEPARATORS.get(given, given))
    name = column_name(header)
    if name in ONE_NAME:
        return None
    if any(re.search("[;|]", cell) for cell in cells):
        return "[;|]"
    numbers = all(re.fullmatch(r"\d+( \d+)*", cell) for cell in cells)
    if numbers and any(" " in cell for cell in cells):
        return " "
    for word in ("comma", "space"):
        between = _SEPARATORS[word]
        if not (joined := sorted(cell for cell in cells if between in cell)):
            continue
        parts = {cell: [part.strip() for part in cell.split(between)] for cell in cells}
        counts = Counter(part for cell in cells for part in set(parts[cell]))
        within = {part for cell in joined for part in parts[cell]}
        recurring = sum(counts[part] > 1 for part in within)
        mostly_recur = recurring > len(within) / 2
        stand_alone = within <= cells
        if name not in PLURAL:
            several = not name and stand_alone
            paired = sum(len(cells.intersection(parts[cell])) > 1 for cell in joined)
            doubtful = 2 * paired > len(joined) or (word == "comma" and mostly_recur)
        elif word == "comma":
            several, doubtful = recurring > 0, True
        else:
            # In `black bear` and `black swan`, the word that never stands alone comes first.
            qualifies = not stand_alone and all(
                parts[cell][-1] in cells and len(parts[cell]) == 2 for cell in joined
            )
            several = mostly_recur and not (within.isdisjoint(cells) or qualifies)
            several |= name == "tags" and recurring > 0
            doubtful = mostly_recur
        if several:
            return between
        if doubtful:
            lines = options.choices([f"separator={NONE}", f"separator={word}"])
            raise InputError(f"{where}: {joined[0]!r} could be one class or several. {lines}")
    return None
