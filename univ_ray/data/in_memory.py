"""Storing a Python caller's data as a file that the layouts read.

Images that are local files are listed in a manifest. Any others are streamed into Parquet. The
file's folder is named by its content, so a rerun on the same data reuses every stage.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.image_objects import encode_image, is_image, path_of, unreadable, unstack
from univ_ray.data.images import UnreadableImage, is_image_name
from univ_ray.data.layouts.columns import LABEL_COLUMNS, is_label_header
from univ_ray.data.layouts.labels import cell_text
from univ_ray.data.layouts.words import PATH_COLUMNS
from univ_ray.data.samples import split_named
from univ_ray.data.tables import column_name, normalize_unicode
from univ_ray.errors import InputError, some, suggest
from univ_ray.runtime.checksums import checksum
from univ_ray.storage import Location, scratch_folder

Row = dict[str, Any]
Label = str | int | float | bool

_NAME = "data"  # of the file, and so of the target
_ROWS_AT_ONCE = 64
_ROW_GROUP_BYTES, _ROW_GROUP_ROWS = 2**24, 1024


class _ClassName(str):
    """A name from a Hugging Face `ClassLabel`."""


@dataclass
class StoredData:
    """A caller's data, as a file."""

    file: Location
    places: list[str]  # where each of the caller's rows has its image
    options: dict[str, str] = field(default_factory=dict)  # how the layouts are to read it
    labels: dict[str, Label] = field(default_factory=dict)  # the caller's value for each class

    @property
    def path(self) -> str:
        """The data set as a job takes it."""
        return self.file.uri + "".join(f":{name}={value}" for name, value in self.options.items())

    def place_of(self, image_id: str) -> str:
        """Turn an image's id in a job's results into its entry in `places`."""
        return (self.file.parent / image_id).path


def is_table(data: Any) -> bool:
    """Return whether the data has named columns, or is a dictionary of splits."""
    is_local = isinstance(data, pd.DataFrame | pa.Table | Mapping)
    return is_local or _is_from(data, "ray") or (_is_from(data, "datasets") and _has_columns(data))


def iterate_images(data: Any) -> Iterator[Any]:
    """Yield the images of a collection, a stacked batch or a table, in order."""
    if not is_table(data):
        return (row["image"] for row in _read_rows(data))
    first, rows = _peek(_read_rows(data))
    column = _find_image_column(first)
    return (row[column] for row in rows)


def class_name(label: Any) -> str:
    """Return the name that a label has as a class: 3 and 3.0 are both "3"."""
    return normalize_unicode(cell_text(_to_python(label)))


def store_images(data: Any, folder: Location) -> StoredData:
    """Write images without their labels into a subfolder of `folder`."""
    _, rows = _peek({"image": image} for image in iterate_images(data))
    return StoredData(*_write(rows, folder))


def store_labelled(data: Any, labels: Any, groups: Any, folder: Location) -> StoredData:
    """Write labelled images into a subfolder of `folder`.

    `labels` and `groups` are each a column's name, or a value for each row, or None.
    """
    if isinstance(data, tuple) and len(data) in (2, 3) and labels is None and _is_column(data[1]):
        data, labels, groups = (*data, groups)[:3]
    rows = _read_rows(data)
    if labels is not None:
        rows = _with_column(rows, "label", _indicators_to_lists(labels))
    if groups is not None:
        rows = _with_column(rows, "group", groups)
    first, rows = _peek(rows)
    image_column = _find_image_column(first)
    cells = {name: _to_python(cell) for name, cell in first.items() if name != image_column}
    label_column = "label" if labels is not None else _find_label_column(cells)
    if not cells.keys() - {"split", "group"}:
        raise InputError("The images have no labels. Give them too, as in (images, labels).")

    # A table's text is read as the same table in a CSV file is. Other labels are taken literally.
    options = {"group": "group"} if groups is not None else {}
    first_label = cells.get(label_column or "")
    is_literal = not is_table(data) or isinstance(first_label, _ClassName)
    if label_column and (is_literal or labels is not None):
        options["label"] = label_column
    if is_literal or not isinstance(labels, str | None):
        options["missing"] = "none"
    columns = [
        name
        for name, cell in cells.items()
        if name in (label_column, "group") or (name != "image" and isinstance(cell, Label | None))
    ]
    values: dict[str, Label] = {}
    has_lists = False

    def as_text(row: Row) -> Row:
        nonlocal has_lists
        cells = {name: _to_python(row.get(name)) for name in columns}
        label = cells.get(label_column or "")
        has_lists |= isinstance(label, list)
        for value in label if isinstance(label, list) else [label]:
            if not isinstance(value, Label | None):
                raise InputError(f"A label is a {type(value).__name__}. Give text or a number.")
            if value is not None:
                values.setdefault(class_name(value), value)
        texts = {name: None if cell is None else class_name(cell) for name, cell in cells.items()}
        if label_column and isinstance(label, list):
            return {"image": row[image_column], **texts, label_column: list(map(class_name, label))}
        return {"image": row[image_column], **texts}

    file, places = _write(map(as_text, rows), folder, may_repeat=is_table(data))
    if "missing" in options and not has_lists:
        options["separator"] = "none"
    return StoredData(file, places, options, values)


def _is_from(data: Any, package: str) -> bool:
    """Recognise another library's object without importing that library."""
    return any(base.__module__.partition(".")[0] == package for base in type(data).__mro__)


def _has_columns(data: Any) -> bool:
    return hasattr(data, "column_names")  # `dataset["image"]` is an object of that library too.


def _is_column(value: Any) -> bool:
    """Tell the labels in `(images, labels)` from the second image of a tuple of images."""
    return hasattr(value, "__iter__") and not (path_of(value) or isinstance(value, bytes))


def _read_rows(data: Any) -> Iterator[Row]:
    if isinstance(data, pd.DataFrame):
        names = list(map(str, data.columns))
        for cells in data.itertuples(index=False, name=None):
            yield dict(zip(names, cells, strict=True))
    elif isinstance(data, pa.Table):
        for batch in data.to_batches(_ROWS_AT_ONCE):
            yield from batch.to_pylist()
    elif isinstance(data, Mapping):
        yield from _read_splits(data)
    elif _is_from(data, "ray"):
        yield from _read_ray_dataset(data)
    elif is_table(data):
        yield from _read_huggingface_dataset(data)
    else:
        for item in unstack(data):  # A torch data set gives pairs.
            is_pair = isinstance(item, tuple) and len(item) == 2
            yield {"image": item[0], "label": item[1]} if is_pair else {"image": item}


def _read_splits(splits: Mapping[Any, Any]) -> Iterator[Row]:
    if unknown := [name for name in splits if not split_named(str(name))]:
        raise InputError(
            f"A dictionary holds the splits train, val and test, and this has {some(unknown)}. "
            "Leave those out, or give a data frame if they are columns."
        )
    for name, data in splits.items():
        is_pair = isinstance(data, tuple) and len(data) == 2 and _is_column(data[1])
        rows = _read_rows(data[0] if is_pair else data)
        if is_pair:
            rows = _with_column(rows, "label", _indicators_to_lists(data[1]))
        yield from (row | {"split": split_named(str(name))} for row in rows)


def _read_ray_dataset(dataset: Any) -> Iterator[Row]:
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        for batch in dataset.iter_batches(batch_size=_ROWS_AT_ONCE, batch_format="numpy"):
            for cells in zip(*batch.values(), strict=True):
                yield dict(zip(batch, cells, strict=True))
    finally:
        options.preserve_order = before


def _read_huggingface_dataset(dataset: Any) -> Iterator[Row]:
    """Yield its rows with their images still encoded, and with names for `ClassLabel` numbers."""
    class_names = {
        column: dict(enumerate(map(_ClassName, names)))
        for column, feature in (dataset.features or {}).items()
        if (names := getattr(getattr(feature, "feature", feature), "names", None))
    }
    for batch in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
        for row in batch.to_pylist():
            for column, names in class_names.items():
                cell = row[column]  # -1 is a withheld label.
                row[column] = list(map(names.get, cell)) if type(cell) is list else names.get(cell)
            yield row


def _with_column(rows: Iterator[Row], name: str, given: Any) -> Iterator[Row]:
    """Set a column, from the column that `given` names or from its values."""
    if isinstance(given, str):
        for row in rows:
            if given not in row:
                raise InputError(f"The data has no column {given!r}. {suggest(given, row)}")
            value = row.pop(given)
            yield row | {name: value}
        return
    values = list(given)
    count = 0
    for count, row in enumerate(rows, start=1):
        if count <= len(values):
            yield row | {name: values[count - 1]}
    if count != len(values):
        raise InputError(f"There are {count:,} images and {len(values):,} {name}s. Give one each.")


def _indicators_to_lists(labels: Any) -> Any:
    """Turn a matrix of 0 and 1, with a column for each class, into each row's classes."""
    if getattr(labels, "ndim", 1) != 2:
        return labels
    matrix = np.asarray(labels)
    if matrix.shape[1] == 1:
        return matrix[:, 0]
    if not np.isin(matrix, (0, 1)).all():
        raise InputError(f"The labels have shape {matrix.shape}, so they must all be 0 or 1.")
    classes = np.array(getattr(labels, "columns", range(matrix.shape[1])), object)
    return [classes[row == 1].tolist() for row in matrix]


def _peek(rows: Iterator[Row]) -> tuple[Row, Iterator[Row]]:
    first = next(rows, None)
    if first is None:
        raise InputError("The data has no images.")
    return first, itertools.chain([first], rows)


def _find_image_column(row: Row) -> str:
    holding = [name for name, cell in row.items() if is_image(cell)]
    naming = [name for name, cell in row.items() if is_image_name(path_of(cell) or "")]
    usual = [name for name in row if column_name(name) in (*PATH_COLUMNS, "img")]
    candidates = holding or naming or usual
    if "image" in candidates:
        return "image"
    candidates = [name for name in candidates if name in usual] or candidates
    if len(candidates) != 1:
        raise InputError(
            f"Cannot tell which of the columns {some(candidates or row, 10)} holds the images or "
            "their paths. Name that column `image`."
        )
    return candidates[0]


def _find_label_column(cells: Row) -> str | None:
    """Return the column that clearly holds the labels. Without one, the layouts' rules choose."""
    usual = [name for header in LABEL_COLUMNS for name in cells if column_name(name) == header]
    named = [name for name, cell in cells.items() if isinstance(cell, _ClassName)]
    likely = [name for name in cells if is_label_header(name)]
    others = [name for name in cells if name not in ("split", "group")]
    return next((names[0] for names in (usual[:1], named, likely, others) if len(names) == 1), None)


def _to_python(cell: Any) -> Any:
    """Convert NumPy's, torch's and pandas' values. A missing one becomes None."""
    if is_image(cell):
        return cell
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list | tuple | set | frozenset):
        items = sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell
        return [value for value in map(_to_python, items) if value is not None]
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    return None if pd.isna(cell) else cell


def _write(
    rows: Iterator[Row], folder: Location, may_repeat: bool = True
) -> tuple[Location, list[str]]:
    """Write the rows, and return the file and the place of each row's image."""
    listed: list[Row] = []  # Only paths are held in memory.
    places = []
    for row in rows:
        listed.append(row)
        path = path_of(row["image"])
        if not path or folder.scheme or (image := Location.of(path)).scheme:
            break
        places.append(image.path)
    with scratch_folder(folder) as scratch:
        if len(places) == len(listed):
            if not may_repeat:
                _refuse_conflicts(listed, places)
            written = scratch / f"{_NAME}.jsonl"
            with written.open("w", encoding="utf-8") as manifest:
                for row, place in zip(listed, places, strict=True):
                    manifest.write(json.dumps(row | {"image": place}) + "\n")
            return _keep(written, folder), places
        written = scratch / f"{_NAME}.parquet"
        count = _write_parquet(itertools.chain(listed, rows), written)
        file = _keep(written, folder)
    return file, [f"{file.path}#{row}" for row in range(count)]


def _refuse_conflicts(rows: list[Row], places: list[str]) -> None:
    """Refuse a file that has two labels, which a manifest would take for a multi-label image."""
    labels: dict[str, Any] = {}
    for row, place in zip(rows, places, strict=True):
        if labels.setdefault(place, row.get("label")) != row.get("label"):
            raise InputError(
                f"{place}: it is given twice, as {labels[place]!r} and as {row['label']!r}. "
                "Keep one, or give it once with a list of labels."
            )


def _write_parquet(rows: Iterator[Row], file: Path) -> int:
    first, rows = _peek(rows)
    lists = {name for name, cell in first.items() if isinstance(cell, list)} - {"image"}
    types = {name: pa.list_(pa.string()) if name in lists else pa.string() for name in first}
    schema = pa.schema(types | {"image": pa.large_binary()})
    count = 0
    with pq.ParquetWriter(file, schema, write_statistics=False) as writer:
        for group in _encode_row_groups(rows):
            for row in group:
                cells = (item for item in row.items() if item[1] is not None)
                if any(isinstance(cell, list) != (name in lists) for name, cell in cells):
                    raise InputError(f"Row {count}: give each image one label, or each a list.")
                count += 1
            writer.write_table(pa.Table.from_pylist(group, schema))
    return count


def _encode_row_groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group: list[Row] = []
    size = 0
    for number, row in enumerate(rows):
        try:
            content = encode_image(row["image"])
        except (UnreadableImage, OSError) as error:
            raise unreadable(number, row["image"], error) from None
        group.append(row | {"image": content})
        size += len(content)
        if size >= _ROW_GROUP_BYTES or len(group) == _ROW_GROUP_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _keep(written: Path, folder: Location) -> Location:
    """Move the file into a subfolder named by its hash, unless an equal file is already there."""
    with written.open("rb") as stream:
        name = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    source, file = Location.of(written), folder / name / written.name
    if not (file.exists() and checksum(file) == checksum(source)):
        source.share_with(file)
    return file
