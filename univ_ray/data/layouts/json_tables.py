"""Finding the table in a JSON file, by where the images are named."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.parquet_files import with_names
from univ_ray.data.layouts.words import PATH_COLUMNS, SUFFIX
from univ_ray.data.samples import SPLITS, split_named, split_within
from univ_ray.data.tables import Row, column_name, read_text
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

Record = dict[str | int, Any]  # by a field's name or, without one, its place
_SAMPLE = 20
_CLASS_LISTS = ("classes", "classnames", "categories", "labelnames")


def read_json_table(file: Location, finder: Finder) -> tuple[list[str], list[Row]]:
    """Give the header, with empty names where there are none, and the rows."""
    text = read_text(file)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if str(error).startswith("Extra data"):
            return read_json_lines(file)
        raise InputError(f"{file}: not valid JSON ({error}).") from None
    shapes = _Shapes(file, finder, bool(re.search(f'({SUFFIX})"', text, re.IGNORECASE)))
    header, rows = _table(dict(enumerate(shapes.records(content, file.name), start=1)), file)
    if names := _class_names(content):
        for place in (place for place, name in enumerate(header) if _may_number(name, place)):
            cells = _named([row.cells[place] for row in rows], names, file)
            for row, cell in zip(rows, cells, strict=True):
                row.cells[place] = cell
    return header, rows


def read_json_lines(file: Location) -> tuple[list[str], list[Row]]:
    records = {}
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        try:
            if line.strip():
                records[number] = json.loads(line)
        except ValueError:
            records[number] = None
            break
    return _table(records, file)


@dataclass
class _Shapes:
    file: Location
    finder: Finder
    has_suffixes: bool

    def records(self, content: Any, name: str) -> list[Any]:
        """List a record for each image. `name` is the key or the file that holds the content."""
        if isinstance(content, list):
            return [_record(item) for item in content]
        if not isinstance(content, dict):
            return [content]
        if self.has_suffixes and self._any_image(content):
            return _keyed(content, name)
        if isinstance(content.get("columns"), list) and _are(list, content.get("data")):
            header = dict(enumerate(map(str, content["columns"])))
            rows: list[Record] = [
                {header.get(at, at): c for at, c in enumerate(r)} for r in content["data"]
            ]
            index = content.get("index", [])
            if _are(str, index) and len(index) == len(rows) and self._any_image(index):
                return [{"path": name} | row for name, row in zip(index, rows, strict=True)]
            return rows
        if columns := self._columns(content):
            return columns
        parts = {key: part for key, part in content.items() if self._holds_rows(part)}
        # Keys such as "0" and "1" may name images too, but then far fewer than lie below them.
        if parts and not (self._any_image(content) and len(self._below(parts)) <= len(content)):
            return self._joined(parts, content)
        return _keyed(content, name)

    def _is_image(self, cell: Any) -> bool:
        if self.has_suffixes:
            return isinstance(cell, str) and is_image_name(cell)
        return type(cell) in (str, int) and self.finder.names_image(cell)

    def _any_image(self, cells: Any) -> bool:
        return any(map(self._is_image, islice(cells, _SAMPLE)))

    def _below(self, parts: dict[str, Any]) -> set[str]:
        lists = (part for part in parts.values() if isinstance(part, list))
        return {str(item) for part in lists for item in part}

    def _holds_rows(self, part: Any) -> bool:
        if isinstance(part, dict):
            return self._any_image(part) or any(map(self._holds_rows, part.values()))
        records = map(_record, part[:_SAMPLE]) if isinstance(part, list) else ()
        return any(self._any_image(dict(_fields(one)).values()) for one in records if one)

    def _columns(self, content: dict[str, Any]) -> list[Record] | None:
        """Read an object of columns, as a data frame writes it."""
        every = {k: dict(enumerate(c)) if isinstance(c, list) else c for k, c in content.items()}
        tables = {key: cells for key, cells in every.items() if isinstance(cells, dict) and cells}
        naming = [key for key, cells in tables.items() if self._any_image(cells.values())]
        if not naming and _are(dict, [*content.values()]) and not any(map(split_within, content)):
            first, *others = content.values()  # The frame's index may name the images.
            if others and self._any_image(first) and all(first.keys() == c.keys() for c in others):
                return [{"path": row, **{k: c[row] for k, c in content.items()}} for row in first]
        if not naming or any(key.isdecimal() for key in tables):
            return None
        own = {k: cells for k, cells in tables.items() if cells.keys() == tables[naming[0]].keys()}
        is_named = any(column_name(key).removesuffix("s") in PATH_COLUMNS for key in own)
        is_named &= not (self.has_suffixes and len(own) == len(naming))
        is_mixed = len(own) > len(naming) and not any(map(split_within, own))
        if len(own) < 2 or not own.keys() >= {*naming} or not (is_named or is_mixed):
            return None
        return [{key: cells[row] for key, cells in own.items()} for row in own[naming[0]]]

    def _joined(self, parts: dict[str, Any], whole: dict[str, Any]) -> list[Any]:
        """Join the members that hold images. Their keys are splits, classes, or a mere wrapper."""
        if all(map(split_within, parts)):
            return [
                row | {-1 if 0 in row else "split": split}
                for split in SPLITS
                for row in self._of_split(split, parts, whole)
            ]
        rows = [(key, row) for key, part in parts.items() for row in self.records(part, key) if row]
        are_names = all(row.keys() == {"path"} for _, row in rows)
        if len(parts) == 1 and not (are_names and [] in whole.values()):
            return [row for _, row in rows]
        if _are(list, [*parts.values()]) and are_names:
            if 3 * sum(self._is_image(row["path"]) for _, row in rows) < 2 * len(rows):
                return [dict(enumerate(part)) for part in parts.values()]  # Each list is a row.
            fields: tuple[str | int, ...] = (0, 1)
            if 2 * sum(bool(split_within(key)) for key in parts) >= len(parts):
                fields = ("path", "split")
            elif all("fold" in key.casefold() for key in parts):
                fields = ("path", "fold")
            return [dict(zip(fields, (row["path"], key), strict=True)) for key, row in rows]
        raise InputError(
            f"{self.file}: it names images under {some(parts)}, which are neither splits nor "
            "plain lists for each class. Write one object an image."
        )

    def _of_split(self, split: str, parts: dict[str, Any], whole: dict[str, Any]) -> list[Record]:
        """List one split's records. `train_images` and `train_labels` are its columns."""
        own = {key: part for key, part in whole.items() if split_within(key) == split}
        bare = {
            "".join(word for word in re.split("[-_ ]", key) if not split_named(word)): part
            for key, part in own.items()
        }
        if columns := self._columns(bare):
            return columns
        rows = [r for key in own if key in parts for r in self.records(parts[key], key) if r]
        numbers = [row["path"] for row in rows if type(row.get("path")) is int and len(row) == 1]
        if numbers and max(numbers) <= len(self.finder.tree.images):
            raise InputError(
                f"{self.file}: its numbers could name images, or count the rows of something else. "
                "Write the images' names as text."
            )
        return rows


def _keyed(content: dict[str, Any], name: str) -> list[Record]:
    """List the records of an object whose keys name the images, or else only number its rows."""
    values = list(content.values())
    if _are(dict, values):
        has_own = any(column_name(key) in PATH_COLUMNS for key in values[0])
        if has_own and list(content) == list(map(str, range(len(content)))):
            return values
    elif _are(list, values) and len({*map(len, values)}) == 1 and _hold_fields(values):
        return [dict(enumerate([key, *row])) for key, row in content.items()]
    column = "label" if "label" in name.casefold() else "value"
    pairs = ((k, v if isinstance(v, dict) else {column: v}) for k, v in content.items())
    return [{"path": key, **fields} for key, fields in pairs]


def _hold_fields(rows: list[list[Any]]) -> bool:
    """Tell rows such as `[3, "owl"]` or `["owl", "test"]` from lists of labels."""
    ends = {split_named(str(row[-1])) for row in rows if row}
    is_mixed = {isinstance(cell, str) for cell in rows[0]} == {True, False}
    return is_mixed or (len(ends) > 1 and None not in ends)


def _are(kind: type, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(one, kind) for one in items)


def _record(item: Any) -> Record | None:
    if isinstance(item, list):
        return dict(enumerate(item))
    return {"path": item} if type(item) in (str, int) else item if isinstance(item, dict) else None


def _may_number(header: str, place: int) -> bool:
    """Say whether a column's numbers could stand for classes."""
    is_named = re.search("(label|class|category|target)(s|id|idx|index)?$", column_name(header))
    return bool(is_named) or (place == 1 and not header)


def _named(cells: list[Any], names: list[str], file: Location) -> list[Any]:
    """Give the classes' names for their numbers, or for a 0 or 1 in the place of each."""
    if all(
        isinstance(c, list) and len(c) == len(names) and c.count(0) + c.count(1) == len(c)
        for c in cells
    ):
        cells = [[place for place, flag in enumerate(cell) if flag] for cell in cells]
        if all(len(cell) == 1 for cell in cells):
            cells = [cell[0] for cell in cells]
    return with_names(cells, names, file)


def _class_names(content: Any) -> list[str] | None:
    """Find a list that names the numbered labels, at the top or one level below."""
    holders = [content, *content.values()] if isinstance(content, dict) else []
    members = (member for one in holders if isinstance(one, dict) for member in one.items())
    lists = [
        names for key, names in members if _are(str, names) and column_name(key) in _CLASS_LISTS
    ]
    return lists[0] if len(lists) == 1 else None  # Several are each image's own.


def _table(records: dict[int, Any], file: Location) -> tuple[list[str], list[Row]]:
    flat = {}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{file}, record {number}: not a JSON object. Write one an image.")
        flat[number] = dict(_fields(record))
    keys = list(dict.fromkeys(key for record in flat.values() for key in record))
    if not keys:
        raise InputError(f"{file}: the file is empty.")
    rows = [Row(n, [record.get(key, "") for key in keys]) for n, record in flat.items()]
    return [key if isinstance(key, str) else "" for key in keys], rows


def _fields(record: Record) -> Iterator[tuple[str | int, Any]]:
    """Flatten a record. Label Studio has the image in `data`, and its choices in `annotations`."""
    for key, value in record.items():
        if (
            key == "annotations"
            and isinstance(value, list)
            and all(isinstance(v, dict) for v in value)
        ):
            results = (r for one in value if _are(dict, one.get("result")) for r in one["result"])
            chosen = (
                r["value"].get("choices") for r in results if isinstance(r.get("value"), dict)
            )
            choices = sorted({name for names in chosen if _are(str, names) for name in names})
            yield "label", choices if len(choices) > 1 else "".join(choices)
        elif isinstance(value, dict) and "choices" not in value:
            yield from ((f"{key}.{inner}", cell) for inner, cell in value.items())
        else:
            yield key.strip() if isinstance(key, str) else key, value
