"""Finding the table in a JSON file, by where the images are named."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.labels import name_classes
from univ_ray.data.layouts.table import Column, Table
from univ_ray.data.layouts.words import PATH_COLUMNS, SUFFIX
from univ_ray.data.samples import split_named, split_within
from univ_ray.data.tables import column_name, read_text
from univ_ray.errors import InputError
from univ_ray.storage import Location

Record = dict[str | int, Any]  # by a field's name or, without one, its place
_SAMPLE = 20
_CLASS_LISTS = ("classes", "classnames", "categories", "labelnames")
_NUMBERED_LABEL = re.compile(".*(label|class|category|target)(s|id|idx|index)?")
_NOT_SPACE = re.compile(r"\S")


def read_json_table(file: Location, finder: Finder) -> Table:
    """Read one JSON value, or one on each line."""
    text, values, end = read_text(file), [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON ({error}).") from None
    content = values[0] if len(values) == 1 and file.name.lower().endswith(".json") else values
    shapes = _Shapes(file, finder, bool(re.search(f'({SUFFIX})"', text, re.IGNORECASE)))
    try:
        records = shapes.list_records(content, file.name)
    except (TypeError, AttributeError, KeyError):
        raise shapes.refuse("its rows are not all of one shape") from None
    names = _find_class_names(content)
    columns = []
    for place, key in enumerate(dict.fromkeys(key for record in records for key in record)):
        header, cells = key if isinstance(key, str) else "", [r.get(key, "") for r in records]
        may_number = _NUMBERED_LABEL.fullmatch(column_name(header)) if header else place == 1
        if names and may_number and not all(_is_vector(cell, len(names)) for cell in cells):
            cells = name_classes(cells, names, file)
        columns.append(Column(place + 1, header, cells))
    return Table(file, finder.tree.options, range(1, len(records) + 1), columns)


@dataclass
class _Shapes:
    """Turns the shapes that JSON tables have into one record an image."""

    file: Location
    finder: Finder
    has_suffixes: bool

    def list_records(self, content: Any, name: str) -> list[Record]:
        """List a record for each image. `name` is the key or the file that holds the content."""
        match content:
            case list():
                return [dict(_flatten(item)) for item in content]
            case {"columns": [*header], "data": [list(), *_] as rows}:
                index = content.get("index") or [None]
                if isinstance(index[0], str) and self._name_images(index):
                    header, rows = ["path", *header], map(lambda i, row: [i, *row], index, rows)
                return [dict(zip(map(str, header), row, strict=False)) for row in rows]
            case dict() if self.has_suffixes and self._name_images(content):
                return self._read_keyed(content, name)
            case dict():
                records = self._read_columns(content) or self._join_lists(content)
                return records or self._read_keyed(content, name)
        raise self.refuse("it holds no table")

    def refuse(self, cause: str) -> InputError:
        return InputError(f"{self.file}: {cause}. Write one object an image, with named fields.")

    def _name_images(self, cells: Iterable[Any]) -> bool:
        is_image = is_image_name if self.has_suffixes else self.finder.names_image
        return any(is_image(str(c)) for c in islice(cells, _SAMPLE) if type(c) in (str, int))

    def _holds_rows(self, part: Any) -> bool:
        if isinstance(part, dict):
            return self._name_images(part) or any(map(self._holds_rows, part.values()))
        items = part[:_SAMPLE] if isinstance(part, list) else ()
        return any(self._name_images(cell for _, cell in _flatten(item)) for item in items)

    def _read_columns(self, content: dict[str, Any]) -> list[Record]:
        """Read an object of columns, as a data frame writes it. Its index may name the images."""
        every = {k: dict(enumerate(c)) if isinstance(c, list) else c for k, c in content.items()}
        columns = {key: cells for key, cells in every.items() if isinstance(cells, dict) and cells}
        naming = [key for key, cells in columns.items() if self._name_images(cells.values())]
        if len(columns) < 2 or any(map(str.isdecimal, columns)) or any(map(split_within, naming)):
            return []
        index = columns[next(iter(naming or columns))].keys()
        even = {key: cells for key, cells in columns.items() if cells.keys() == index}
        if naming:  # Lists for each class may be of one length too, but all of them name images.
            is_named = any(column_name(key).removesuffix("s") in PATH_COLUMNS for key in naming)
            is_table = len(even) > len(naming) or (is_named and not self.has_suffixes)
            is_table &= len(even) > 1 and even.keys() >= {*naming}
        else:
            is_table = even == content and self._name_images(index)
            is_table &= not any(map(split_within, even))
            even = {"path": {row: row for row in index}} | even
        return [{key: cells[row] for key, cells in even.items()} for row in index if is_table]

    def _join_lists(self, content: dict[str, Any]) -> list[Record]:
        """Join the members that hold images. Their keys are splits, a wrapper, or classes."""
        parts = {key: part for key, part in content.items() if self._holds_rows(part)}
        below = (str(item) for part in parts.values() if isinstance(part, list) for item in part)
        # Keys such as "0" and "1" may name images too, but then fewer items lie below them.
        if not parts or (self._name_images(content) and len(set(below)) <= len(content)):
            return []
        rows = [(key, row) for key, part in parts.items() for row in self.list_records(part, key)]
        names = [row["path"] for _, row in rows if row.keys() == {"path"}]
        if 2 * sum(bool(split_within(key)) for key in parts) >= len(parts):
            numbers = [name for name in names if type(name) is int]
            if numbers and max(numbers) <= len(self.finder.tree.images):
                raise self.refuse("its numbers could name images, or count rows")
            return [row | {-1 if 0 in row else "split": split_within(k) or k} for k, row in rows]
        if len(parts) == 1 and not (names and [] in content.values()):
            return [row for _, row in rows]
        if 3 * sum(self._name_images([name]) for name in names) < 2 * len(rows):
            raise self.refuse("its keys are neither splits nor classes above lists of images")
        return [{0: name, 1: key} for name, (key, _) in zip(names, rows, strict=False)]

    def _read_keyed(self, content: dict[str, Any], name: str) -> list[Record]:
        """Read an object whose keys name the images, or else only number its rows."""
        lists = [value for value in content.values() if isinstance(value, list) and value]
        splits = {split_named(str(cells[-1])) for cells in lists}
        is_mixed = any({type(cell) for cell in cells} >= {int, str} for cells in lists)
        if is_mixed or (len(splits) > 1 and None not in splits):
            raise self.refuse(f"a list such as {lists[0]} could be labels, or a row's cells")
        column = "label" if "label" in name.casefold() else "value"
        records = [v if isinstance(v, dict) else {column: v} for v in content.values()]
        has_path = any(column_name(key) in PATH_COLUMNS for r in records[:1] for key in r)
        if not (has_path and list(content) == list(map(str, range(len(content))))):
            records = [{"path": key, **r} for key, r in zip(content, records, strict=True)]
        return self.list_records(records, name)


def _is_vector(cell: Any, length: int) -> bool:
    return isinstance(cell, list) and cell.count(0) + cell.count(1) == len(cell) == length


def _find_class_names(content: Any) -> list[str] | None:
    """Find a list that names the numbered labels, at the top or one level below."""
    holders = [content, *content.values()] if isinstance(content, dict) else []
    members = (member for part in holders if isinstance(part, dict) for member in part.items())
    lists = [
        names
        for key, names in members
        if isinstance(names, list) and column_name(key) in _CLASS_LISTS
        if all(isinstance(name, str) for name in names)
    ]
    return lists[0] if len(lists) == 1 else None  # Several are each image's own.


def _flatten(item: Any) -> Iterator[tuple[str | int, Any]]:
    """Yield the fields of an object, a row or a bare name."""
    if not isinstance(item, dict):
        yield from enumerate(item) if isinstance(item, list) else [("path", item)]
        return
    for key, value in item.items():
        match key, value:
            case "annotations", [] | [{"result": [] | [dict(), *_]}, *_]:  # from Label Studio
                picks = (r.get("value", {}) for task in value for r in task.get("result", ()))
                chosen = {name for pick in picks for name in pick.get("choices", ())}
                yield "label", sorted(chosen) if len(chosen) > 1 else "".join(chosen)
            case _, dict() if "choices" not in value:
                yield from ((f"{key}.{inner}", cell) for inner, cell in value.items())
            case _:
                yield key.strip(), value
