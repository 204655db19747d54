"""Tables of `path label` lines, in which a space may separate or belong to either."""

import posixpath
import re

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.words import PATH_COLUMNS, STORAGE, SUFFIX
from univ_ray.data.options import NONE, Options
from univ_ray.data.samples import split_named
from univ_ray.data.tables import Row, column_name, is_number, read_text
from univ_ray.errors import InputError
from univ_ray.storage import Location

_PATH_LABEL_LINE = re.compile(rf'([^"\t]+?(?:{SUFFIX})) +([^,;|\t ].*)', re.IGNORECASE)


def read_line_table(file: Location, finder: Finder) -> list[Row] | None:
    """Give the rows, below their header if there is one. None for any other kind of table."""
    text = read_text(file)
    return (
        _path_label_lines(text, file, finder)
        or _path_lines(text, finder)
        or _id_label_lines(text, file, finder)
    )


def _path_lines(text: str, finder: Finder) -> list[Row] | None:
    """Read a bare list of paths, of which some hold spaces. None for any other table."""
    lines = enumerate(map(str.strip, text.splitlines()), start=1)
    rows = [Row(number, [line]) for number, line in lines if line]
    spaced = [line for _, (line,) in rows if " " in line][:50]
    is_bare = spaced and not re.search("[,;|\t]", spaced[-1])
    return rows if is_bare and 2 * sum(map(finder.is_path, spaced)) > len(spaced) else None


def _path_label_lines(text: str, file: Location, finder: Finder) -> list[Row] | None:
    """Read `path label [split]` lines, in which both may hold spaces. None for any other table."""
    rows: list[Row] = []
    above = Row(0, [])
    for number, line in enumerate(text.splitlines(), start=1):
        if match := _PATH_LABEL_LINE.fullmatch(line.strip()):
            rows.append(Row(number, [match[1], match[2]]))
        elif is_image_name(line.strip()) and not re.search("[,;|\t]", line):
            rows.append(Row(number, [line.strip(), ""]))
        elif line.strip() and (rows or re.search(SUFFIX, line, re.IGNORECASE)):
            return None
        elif line.strip():
            above = Row(number, line.split())
    if not any(label for _, (_, label) in rows):
        return None
    paths = [path for _, (path, _) in rows[:50]]
    here = posixpath.relpath(file.parent.path, finder.tree.root.path)
    follow_columns = (
        all(" " in path for path in paths)
        and finder.tree.holder(paths, [here, posixpath.join(here, "images")]) is None
        and not any(map(finder.is_path, paths))
        and any(finder.names_image(path.split()[-1]) for path in paths)
    )
    return None if follow_columns else _labels_cut(rows, above, file, finder.tree.options)


def _id_label_lines(text: str, file: Location, finder: Finder) -> list[Row] | None:
    """Read such lines without suffixes, if the labels' words are too uneven to be columns."""
    if re.search(f'[,;|\t"]|{SUFFIX}', text, re.IGNORECASE):
        return None
    lines = [Row(n, one.split()) for n, one in enumerate(text.splitlines(), 1) if one.strip()]
    is_whole = finder.tree.options.values.get("separator") == NONE
    if len({len(cells) for _, cells in lines} - {1}) < 2 and not is_whole:
        return None
    named = [finder.names_image(cells[0]) for _, cells in lines]
    if 2 * sum(named) <= len(named):
        return None
    first = named.index(True)
    above = lines[first - 1] if first else Row(0, [])
    widths = {len(cells) for _, cells in lines[first:]} - {1}
    if not is_whole and (len(widths) < 2 or len(above.cells) == max(widths)):
        return None
    rows = [Row(n, [name, " ".join(words)]) for n, (name, *words) in lines[first:]]
    return _labels_cut(rows, above, file, finder.tree.options)


def _labels_cut(rows: list[Row], above: Row, file: Location, options: Options) -> list[Row]:
    """Cut further columns off the labels' ends, as the line above or the splits' names tell."""
    values = [label.split() for _, (_, label) in rows]
    are_numbers = all(len(words) > 1 and all(map(is_number, words)) for words in values)
    has_header = len(above.cells) > 1 and column_name(above.cells[0]) in PATH_COLUMNS
    has_header |= are_numbers and all(len(words) + 1 == len(above.cells) for words in values)
    if has_header or (are_numbers and all(len(words) == len(above.cells) for words in values)):
        header = [above if has_header else Row(above.line, ["path", *above.cells])]
        cuts = len(header[0].cells) - 2
    elif options.values.get("label", "")[:1].isdecimal() and len({*map(len, values)}) == 1:
        header, cuts = [], -1  # A label's place is given, so each word is a column.
    elif are_numbers:
        raise InputError(
            f"{file}: several numbers a line. Add a header that names each column, or give the "
            "label's place, as in label=2."
        )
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
    """Say whether the last word is a score, an id or a camera, which cuts across the classes."""
    if not all(
        words[1:] and (is_number(words[-1]) or STORAGE.fullmatch(words[-1])) for words in labels
    ):
        return False
    pairs = {(" ".join(words[:-1]), words[-1]) for words in labels}
    heads, tails = map(set, zip(*pairs, strict=True))
    is_shared = len(pairs) >= 2 * len(tails) or 2 * len(pairs) > len(labels)
    return len(heads) > 1 and len(pairs) >= 2 * len(heads) and is_shared
