"""Finding the table in a JSON file, by where the images are named."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.parquet_files import with_names
from univ_ray.data.layouts.words import PATH_COLUMNS, SUFFIX
from univ_ray.data.samples import split_named
from univ_ray.data.tables import Row, column_name, read_text
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

Record = dict[str | int, Any]  # by a field's name or, without one, its place
_SAMPLE = 20
_CLASS_LISTS = ("classes", "classnames", "categories")


def read_json_table(file: Location, finder: Finder) -> tuple[list[str], list[Row]]:
    """Give the header, with empty names where there are none, and the rows."""
    text = read_text(file)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON ({error}).") from None
    has_suffixes = re.search(f'({SUFFIX})"', text, re.IGNORECASE)
    records = _Shapes(file, is_image_name if has_suffixes else finder.names_image).records(content)
    header, rows = _table(dict(enumerate(records, start=1)), file)
    if names := _class_names(content):
        for place in (place for place, name in enumerate(header) if "label" in name.casefold()):
            cells = with_names([row.cells[place] for row in rows], names, file)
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


class _Shapes:
    def __init__(self, file: Location, is_image: Callable[[str], bool]) -> None:
        self.file = file
        self.is_image = is_image

    def records(self, content: Any) -> list[Any]:
        """List a record for each image."""
        if isinstance(content, list):
            return [_record(item) for item in content]
        if not isinstance(content, dict):
            return [content]
        if not self._any_image(content):
            if columns := self._columns(content):
                return columns
            if parts := {key: part for key, part in content.items() if self._holds_rows(part)}:
                return self._joined(parts, content)
        pairs = ((k, v if isinstance(v, dict) else {"label": v}) for k, v in content.items())
        return [{"path": name, **fields} for name, fields in pairs]

    def _any_image(self, values: Any) -> bool:
        return any(isinstance(one, str) and self.is_image(one) for one in islice(values, _SAMPLE))

    def _holds_rows(self, part: Any) -> bool:
        if isinstance(part, dict):
            return self._any_image(part) or any(map(self._holds_rows, part.values()))
        records = map(_record, part[:_SAMPLE]) if isinstance(part, list) else ()
        return any(self._any_image(dict(_fields(one)).values()) for one in records if one)

    def _columns(self, content: dict[str, Any]) -> list[Record] | None:
        """Read an object of columns, as a data frame writes it."""
        columns = [dict(enumerate(c)) if isinstance(c, list) else c for c in content.values()]
        if len(columns) < 2 or not all(
            isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
        ):
            return None
        naming = [self._any_image(column.values()) for column in columns]
        is_named = any(column_name(key) in PATH_COLUMNS for key in content)
        if not any(naming) or (all(naming) and not is_named):
            return None
        return [dict(zip(content, (c[row] for c in columns), strict=True)) for row in columns[0]]

    def _joined(self, parts: dict[str, Any], whole: dict[str, Any]) -> list[Any]:
        """Join the members that hold images. Their keys are splits, classes, or a mere wrapper."""
        rows = [(key, row) for key, part in parts.items() for row in self.records(part) if row]
        if all(map(split_named, parts)):
            return [row | {-1 if 0 in row else "split": key} for key, row in rows]
        if len(parts) == 1:
            header = dict(enumerate(whole["columns"])) if type(whole.get("columns")) is list else {}
            return [{header.get(at, at): cell for at, cell in row.items()} for _, row in rows]
        if all(isinstance(part, list) for part in parts.values()) and all(
            row.keys() == {"path"} for _, row in rows
        ):
            return [{0: row["path"], 1: key} for key, row in rows]
        raise InputError(
            f"{self.file}: it names images under {some(parts)}, which are neither splits nor "
            "plain lists for each class. Write one object an image."
        )


def _record(item: Any) -> Record | None:
    if isinstance(item, list):
        return dict(enumerate(item))
    return {"path": item} if isinstance(item, str) else item if isinstance(item, dict) else None


def _class_names(content: Any) -> list[str] | None:
    """Find a list that names the numbered labels, at the top or one level below."""
    for holder in [content, *content.values()] if isinstance(content, dict) else ():
        for key, names in holder.items() if isinstance(holder, dict) else ():
            is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
            if is_list and column_name(key) in _CLASS_LISTS:
                return names
    return None


def _table(records: dict[int, Any], file: Location) -> tuple[list[str], list[Row]]:
    if not records:
        raise InputError(f"{file}: the file is empty.")
    flat = {}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{file}, record {number}: not a JSON object. Write one an image.")
        flat[number] = dict(_fields(record))
    keys = list(dict.fromkeys(key for record in flat.values() for key in record))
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
            results = (result for one in value for result in one.get("result", []))
            choices = sorted(
                {c for one in results for c in one.get("value", {}).get("choices", [])}
            )
            yield "label", choices if len(choices) > 1 else "".join(choices)
        elif isinstance(value, dict) and "choices" not in value:
            yield from ((f"{key}.{inner}", cell) for inner, cell in value.items())
        else:
            yield key.strip() if isinstance(key, str) else key, value
