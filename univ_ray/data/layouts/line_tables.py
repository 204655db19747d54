"""Tables of `path label` lines, in which a space may separate or belong to either."""

import re

from univ_ray.data.images import IMAGE_SUFFIXES
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.words import PATH_COLUMNS, SUFFIX
from univ_ray.data.options import NONE, Options
from univ_ray.data.samples import split_named
from univ_ray.data.tables import Row, column_name, is_number, read_text, split_aligned
from univ_ray.errors import InputError
from univ_ray.storage import Location

_PATH_LINE = re.compile(rf'([^"\t]+?(?:{SUFFIX}))(?: +([^,;|\t ].*))?', re.IGNORECASE)
_ID_LINE = re.compile(r'([^,;|\t" ]+) *([^,;|\t"]*)')
# Paths of one length need no padding, so a single space may follow them.
_COLUMN_GAP = "(?i)" + "|".join([r"\s{2,}", *(f"(?<={re.escape(s)}) " for s in IMAGE_SUFFIXES)])
_MOST_TITLE_LINES = 200


def read_line_table(file: Location, finder: Finder) -> list[Row] | None:
    """Return the rows, below their header if there is one. None for any other kind of table."""
    text = read_text(file)
    if rows := _split_aligned(text):
        return rows
    lines = {n: line.strip() for n, line in enumerate(text.splitlines(), start=1) if line.strip()}
    spaced = [line for line in lines.values() if " " in line][:50]
    is_bare = spaced and not re.search("[,;|\t]", spaced[-1])
    if is_bare and 2 * sum(map(finder.is_path, spaced)) > len(spaced):
        return [Row(number, [line]) for number, line in lines.items()]

    has_suffixes = re.search(SUFFIX, text, re.IGNORECASE)
    rows, above = [], Row(0, [])
    for number, line in lines.items():
        has_suffix = has_suffixes and re.search(SUFFIX, line, re.IGNORECASE)
        match = (_PATH_LINE if has_suffixes else _ID_LINE).fullmatch(line)
        if match and (rows or has_suffixes or finder.names_image(match[1])):
            rows.append(Row(number, [match[1], match[2] or ""]))
        elif rows or has_suffix or number > _MOST_TITLE_LINES:
            return None
        else:
            above = Row(number, line.split())
    widths = {len(label.split()) for _, (_, label) in rows} - {0}
    options = finder.tree.options
    if has_suffixes:  # Then there are columns only if one comes before the path.
        paths = [path for _, (path, _) in rows[:50]]
        are_columns = all(" " in path and not finder.is_path(path) for path in paths)
        are_columns = are_columns and any(finder.is_path(path.split()[-1]) for path in paths)
    else:
        are_columns = len(widths) < 2 or len(above.cells) == max(widths) + 1
        are_columns &= options.values.get("separator") != NONE
    return None if are_columns or not widths else _cut_columns(rows, above, file, options)


def _split_aligned(text: str) -> list[Row] | None:
    """Read three or more columns that are lined up with spaces. None for any other table."""
    is_delimited = re.search(f"\t|(?:{SUFFIX}) *[,;|]|^[^ \n]+[,;|].*\n*\\Z", text, re.I | re.M)
    rows = None if is_delimited else split_aligned(text, _COLUMN_GAP)
    if not rows or max(len(row.cells) for row in rows) < 3:
        return None
    # Signs and digits pad numbers unevenly, and a number holds no space.
    words = (word for row in rows[-20:] for cell in row.cells[1:] for word in cell.split())
    return None if all(map(is_number, words)) else rows


def _cut_columns(rows: list[Row], above: Row, file: Location, options: Options) -> list[Row]:
    """Cut further columns off the labels' ends, as the line above or the splits' names tell."""
    values = [label.split() for _, (_, label) in rows]
    are_numbers = all(len(words) > 1 and all(map(is_number, words)) for words in values)
    has_header = len(above.cells) > 1 and column_name(above.cells[0]) in PATH_COLUMNS
    has_header |= are_numbers and all(len(words) + 1 == len(above.cells) for words in values)
    is_place_given = options.values.get("label", "")[:1].isdecimal()
    if has_header or (are_numbers and all(len(words) == len(above.cells) for words in values)):
        header = [above if has_header else Row(above.line, ["path", *above.cells])]
        cuts = len(header[0].cells) - 2
    elif are_numbers or (is_place_given and len({*map(len, values)}) == 1):
        header, cuts = [], -1  # Each word is a column.
    elif _end_in_a_field(values) and options.values.get("separator") != NONE:
        lines = options.choices(["label=2", f"separator={NONE}"])
        raise InputError(f"{file}: {rows[0].cells[1]!r} could be one label, or columns. {lines}")
    else:
        splits = list(filter(None, (split_named(words[-1]) for words in values if words[1:])))
        header = []
        # `steam train` is a class, so one split's name alone does not make a column.
        cuts = int(len(splits) > len(rows) / 2 and len(set(splits)) > 1)
    return header + [Row(n, [path, *label.rsplit(maxsplit=cuts)]) for n, (path, label) in rows]


def _end_in_a_field(labels: list[list[str]]) -> bool:
    """Return whether the last word cuts across the classes, as a score or a camera does."""
    if not all(words[1:] and not split_named(words[-1]) for words in labels):
        return False
    pairs = {(" ".join(words[:-1]), words[-1]) for words in labels}
    heads, tails = map(set, zip(*pairs, strict=True))
    if len({*map(len, labels)}) > 1 and not all(re.search(r"\d", tail) for tail in tails):
        return False  # Names of uneven length, as in `tomato late blight`, are whole.
    is_shared = len(pairs) >= 2 * len(tails) or 2 * len(pairs) > len(labels)
    return len(heads) > 1 and len(pairs) >= 2 * len(heads) and is_shared
