"""Manifests: CSV, TSV, JSON Lines or `path label` lines that list images with their labels."""

import json
import posixpath
import re
from dataclasses import dataclass

from univ_ray.data.images import IMAGE_SUFFIXES, is_image_name
from univ_ray.data.layouts.label_cells import LABEL_COLUMNS, NoLabelColumn, cell_text, parse_labels
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import (
    SPLIT_COLUMNS,
    UNSPLIT,
    Sample,
    Samples,
    Skipped,
    Task,
    collect,
    group_column,
    parse_split,
    split_named,
    split_of_file,
    split_within,
    stem,
)
from univ_ray.data.tables import Row, column_name, padded, read_rows, read_text
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

MANIFEST_NAME = r"[^/]*\.(csv|tsv|txt|jsonl|ndjson|lst)"
_PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file"),
    *("image", "img", "imagename", "imagefile", "imageid", "id"),
)
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_LABEL_LINE = re.compile(rf'([^"\t]+?(?:{_SUFFIX})) +([^,;|\t ].*)', re.IGNORECASE)


@dataclass
class _Columns:
    lines: list[int]
    paths: list[str]
    others: list[tuple[str, list]]  # each other column's header and cells


def find_manifests(tree: Tree) -> list[str]:
    """Find the manifests of a whole folder: one for all images, or one for each split."""
    candidates = [
        path
        for path in tree.find(MANIFEST_NAME)
        if path.count("/") <= 1 and _lists_labelled_images(tree.root / path)
    ]
    by_split = [path for path in candidates if split_of_file(path) != UNSPLIT]
    if "train" in map(split_of_file, by_split):
        return by_split
    whole = [path for path in candidates if path not in by_split]
    if len(whole) > 1:
        raise InputError(f"{tree.root}: it has several manifests ({some(whole)}). Name one.")
    return whole


def read_manifests(tree: Tree, files: list[str], labelled: bool = True) -> Samples:
    samples: dict[str, Sample] = {}
    skipped, notes = [], []
    multi_label = False
    for file in files:
        where = tree.root / file
        here = posixpath.dirname(file)
        columns = _read_columns(where)
        splits = _pop_splits(columns, where) or [split_of_file(file)] * len(columns.paths)
        groups = _pop_groups(columns, tree.group_column)
        if labelled:
            labels, several = parse_labels(columns.others, columns.lines, where)
        else:
            labels, several = [[] for _ in splits], True
        multi_label |= several
        folders = [posixpath.join(here, folder) for folder in ("", "images", stem(file))]
        images = tree.locate(columns.paths, folders)
        if not any(image.stamp for image in images):
            raise InputError(
                f"{where}: none of its images exist, such as {columns.paths[0]!r}. "
                "Paths must be absolute, or relative to the manifest's folder."
            )
        rows = zip(columns.lines, images, labels, splits, groups, strict=True)
        for line, image, names, split, group in rows:
            earlier = samples.get(image.path)
            if not names and not several:
                skipped.append(Skipped(image.path, "it has no class"))
            elif earlier is None:
                samples[image.path] = Sample(image.path, image, names, split, group=group)
            elif earlier.split != split and labelled:
                raise InputError(
                    f"{where}, line {line}: {image.path!r} is in both {earlier.split} and {split}. "
                    "Keep it in one split."
                )
            else:
                samples[image.path] = earlier._replace(labels=sorted({*earlier.labels, *names}))
    repeated = [sample.id for sample in samples.values() if len(sample.labels) > 1]
    if repeated and not multi_label:
        notes.append(f"It is multi-label, because rows give several labels to {some(repeated, 3)}.")
    task: Task = "multi-label" if multi_label or repeated else "single-label"
    return collect(tree.root, samples.values(), task, skipped, notes)


def mentions_images(file: Location) -> bool:
    with file.open() as stream:
        return bool(re.search(_SUFFIX.encode(), stream.read(2**20), re.IGNORECASE))


def _lists_labelled_images(file: Location) -> bool:
    """Tell a manifest from the other text files in a folder, such as captions or a read-me."""
    name = stem(file.name).casefold()
    if name in ("manifest", "labels", "annotations"):
        return mentions_images(file)
    words = {"manifest", "metadata", "labels", "data"}.intersection(re.findall("[a-z]+", name))
    if not (words or split_within(name)) or not mentions_images(file):
        return False
    columns = _read_columns(file)
    _pop_splits(columns, file)
    try:
        parse_labels(columns.others, columns.lines, file, guess_column=False)
    except NoLabelColumn:
        return False
    return True


def _read_columns(file: Location) -> _Columns:
    is_json = file.name.lower().endswith((".jsonl", ".ndjson"))
    header, rows = _json_rows(file) if is_json else _text_rows(file)
    cells = [padded(row, len(header), file) for row in rows]
    names = [column_name(name) for name in header]
    with_images = [i for i, cell in enumerate(cells[0]) if is_image_name(str(cell))]
    named = [names.index(name) for name in _PATH_COLUMNS if name in names]
    candidates = [i for i in named if i in with_images] or with_images or named
    if not candidates:
        raise InputError(f"{file}: none of its columns ({some(header)}) is `path`. Name one so.")
    path = candidates[0]
    for row, values in zip(rows, cells, strict=True):
        if not values[path] or not isinstance(values[path], str):
            raise InputError(f"{file}, line {row.line}: it has no image path. Remove the line.")
    return _Columns(
        lines=[row.line for row in rows],
        paths=[values[path].replace("\\", "/") for values in cells],
        others=[(name, [row[i] for row in cells]) for i, name in enumerate(header) if i != path],
    )


def _json_rows(file: Location) -> tuple[list[str], list[Row]]:
    records = {}
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        try:
            if line.strip():
                records[number] = {key.strip(): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError):
            raise InputError(
                f"{file}, line {number}: not a JSON object. Write one a line."
            ) from None
    if not records:
        raise InputError(f"{file}: the file is empty.")
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [Row(n, [record.get(key, "") for key in header]) for n, record in records.items()]
    return header, rows


def _text_rows(file: Location) -> tuple[list[str], list[Row]]:
    """The header (empty names if there is none) and the rows below it, without any title."""
    rows = _path_label_lines(file) or read_rows(file)
    has_image = (i for i, row in enumerate(rows) if any(map(is_image_name, row.cells)))
    first = next(has_image, len(rows))
    for index in reversed(range(min(first, len(rows) - 1))):
        header = rows[index].cells
        if len(header) > 1 and not set(map(column_name, header)).isdisjoint(_PATH_COLUMNS):
            return header, [row for row in rows[index + 1 :] if row.cells != header]
    if first == len(rows):
        raise InputError(f"{file}: no image paths found. A manifest has a path and a label a row.")
    if first and sum(map(bool, rows[first - 1].cells)) >= max(2, len(rows[first].cells) - 1):
        return rows[first - 1].cells, rows[first:]
    return [""] * len(rows[first].cells), rows[first:]


def _path_label_lines(file: Location) -> list[Row] | None:
    """`path label [split]` lines, in which both may hold spaces. None for any other table."""
    rows: list[Row] = []
    above = Row(0, [])
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if match := _PATH_LABEL_LINE.fullmatch(line.strip()):
            rows.append(Row(number, [match[1], match[2]]))
        elif is_image_name(line.strip()) and not re.search("[,;|\t]", line):
            rows.append(Row(number, [line.strip(), ""]))
        elif line.strip() and (rows or re.search(_SUFFIX, line, re.IGNORECASE)):
            return None
        elif line.strip():
            above = Row(number, line.split())
    if not any(label for _, (_, label) in rows):
        return None

    if len(above.cells) > 1 and column_name(above.cells[0]) in _PATH_COLUMNS:
        header = [above]
        cuts = len(above.cells) - 2
    else:
        endings = [split_named(label.rpartition(" ")[2]) for _, (_, label) in rows if " " in label]
        splits = list(filter(None, endings))
        header = []
        # `steam train` is a class, so one split's name alone does not make a column.
        cuts = int(len(splits) > len(rows) / 2 and len(set(splits)) > 1)
        if all(re.fullmatch(r"\d+( +\d+)+", label) for _, (_, label) in rows):
            raise InputError(
                f"{file}: several numbers a line. Add a header that names each column."
            )
    return header + [Row(n, [path, *label.rsplit(maxsplit=cuts)]) for n, (path, label) in rows]


def _pop_splits(columns: _Columns, file: Location) -> list[str] | None:
    """The column that is named as the split or, failing that, one that mostly holds splits."""
    names = [column_name(name) for name, _ in columns.others]
    found = [index for index, name in enumerate(names) if name in SPLIT_COLUMNS] or [
        index
        for index, (_, cells) in enumerate(columns.others)
        if len(names) > 1 and names[index] not in LABEL_COLUMNS
        if 2 * sum(bool(split_named(str(cell))) for cell in cells) >= len(cells)
    ]
    if not found:
        return None
    _, cells = columns.others.pop(found[-1])
    if all(cell == "" for cell in cells):
        return None
    numbered = zip(columns.lines, cells, strict=True)
    return [parse_split(cell, f"{file}, line {line}") for line, cell in numbered]


def _pop_groups(columns: _Columns, wanted: str | None) -> list[str]:
    """Take the column of groups out. Unasked, leave one that may be the label or a class."""
    names = [name for name, _ in columns.others]
    index = group_column(names, wanted)
    has_label = any(column_name(name) in LABEL_COLUMNS for name in names)
    if index is not None and not (wanted or has_label):
        flags = {cell_text(cell) for cell in columns.others[index][1]} <= {"0", "1", ""}
        index = None if flags or len(names) == 1 else index
    if index is None:
        return [""] * len(columns.paths)
    return list(map(cell_text, columns.others.pop(index)[1]))
