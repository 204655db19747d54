"""Parquet files that hold the images themselves, as Hugging Face's `datasets` writes them."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.layouts import columns
from univ_ray.data.layouts.labels import Labels, cell_text
from univ_ray.data.layouts.parquet_files import class_names, open_parquet, with_names
from univ_ray.data.layouts.table_files import Column, Table
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.options import NONE, Options
from univ_ray.data.samples import (
    SPLIT_COLUMNS,
    Listing,
    Sample,
    Skipped,
    group_column,
    split_of_file,
    split_within,
)
from univ_ray.data.tables import column_name
from univ_ray.errors import InputError, some
from univ_ray.storage import REQUEST_BYTES, Location

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")


def read_parquet(tree: Tree, files: list[str], labelled: bool = True) -> Listing:
    tree.explained.update(files)
    if labelled:
        _refuse_configurations(tree, files)
    samples: list[Sample] = []
    cells: dict[str, list[Any]] = defaultdict(list)
    for file in tree.stat(files):
        where = tree.root / file.path
        parquet = open_parquet(where)
        _image_column(parquet.schema_arrow, where)
        splits = row_splits(parquet, where, file.path, tree.options)
        groups = group_names(parquet, where, tree.options).to_pylist()
        for row, (split, group) in enumerate(zip(splits, groups, strict=True)):
            samples.append(Sample(f"{file.path}#{row}", file, [], split, part=row, group=group))
        if labelled and (
            splits[:1] != ["test"] or not cells or cells.keys() <= {*parquet.schema_arrow.names}
        ):
            for name in list(cells) or label_names(parquet, where, tree.options):
                cells[name] += _cells(parquet, name, where)
        for own in cells.values():  # A test file may lack the column.
            own += [None] * (len(samples) - len(own))
    if not labelled:
        return Listing("from Parquet", samples)

    table = Table(
        tree.root / files[0], list(range(len(samples))), [Column(*c) for c in cells.items()]
    )
    chosen = columns.LabelColumns(table.columns, is_stated=True)
    labels = chosen.read(table, [sample.split for sample in samples], tree.options)
    listing = labelled_listing(f"from Parquet, with labels from {chosen}", samples, labels)
    listing.warnings += chosen.warnings(tree.options)
    return listing


def labelled_listing(how: str, samples: list[Sample], labels: Labels) -> Listing:
    listing = Listing(how, task="multi-label" if labels.several else "single-label")
    for sample, names, ignored in zip(samples, labels.rows, labels.each_ignored, strict=True):
        if names is None:
            listing.skipped.append(Skipped(sample.id, "it has no class"))
        else:
            listing.samples.append(sample._replace(labels=names, ignored=ignored))
    return listing


def parquet_images(file: Location, rows: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the encoded images of these rows, reading only the row groups that hold them."""
    parquet = open_parquet(file, REQUEST_BYTES)
    column = _image_column(parquet.schema_arrow, file)
    first, last = min(rows), max(rows)
    end = 0
    for group in range(parquet.num_row_groups):
        start, end = end, end + parquet.metadata.row_group(group).num_rows
        if end <= first or start > last:
            continue
        for batch in parquet.iter_batches(64, [group], [column]):
            for row in sorted(rows.intersection(range(start, start + len(batch)))):
                yield row, _content(batch[column][row - start]) or b""
            start += len(batch)
            if start > last:
                return


def holds_images(file: Location) -> bool:
    """Tell a file of images from one that only names them, or holds something else."""
    try:
        parquet = open_parquet(file)
        column = _image_column(parquet.schema_arrow, file)
    except InputError:
        return False
    first = next(parquet.iter_batches(8, columns=[column]), None)
    return first is None or any(map(_content, first[column]))


def row_splits(parquet: pq.ParquetFile, file: Location, path: str, options: Options) -> list[str]:
    usual = (*SPLIT_COLUMNS, *columns.SPLIT_FLAGS)
    names = parquet.schema_arrow.names
    name = next((name for name in names if column_name(name) in usual), None)
    if wanted := options["split"]:
        name = None if wanted == NONE else names[columns.column_named(names, wanted, file)]
    count = parquet.metadata.num_rows
    table = Table(file, list(range(1, count + 1)) if name else [], [])
    own = name and columns.read_splits(Column(name, _cells(parquet, name, file)), table, options)
    return own or [split_of_file(path)] * count


def group_names(parquet: pq.ParquetFile, file: Location, options: Options) -> pa.Array:
    """Read the name of each row's group, which is empty where it has none."""
    names = parquet.schema_arrow.names
    index = group_column(names, options.group_column)
    if wanted := options["group"]:
        index = None if wanted == NONE else columns.column_named(names, wanted, file)
    if index is None or pa.types.is_nested(parquet.schema_arrow.types[index]):
        return pa.repeat("", parquet.metadata.num_rows)
    return parquet.read([names[index]])[0].combine_chunks().cast(pa.string()).fill_null("")


def label_names(parquet: pq.ParquetFile, file: Location, options: Options) -> list[str]:
    """Name the column of labels, or the columns of 0 and 1."""
    schema = parquet.schema_arrow
    if options["label"]:
        headers = Table(file, [], [Column(name, []) for name in schema.names])
        return [schema.names[index] for index in columns.stated_labels(headers, options)]
    usual = [c for name in _LABEL_COLUMNS for c in schema.names if c.casefold() == name]
    if usual or len(named := class_names(schema)) == 1:
        return (usual or list(named))[:1]
    kinds = (
        pa.types.is_string,
        pa.types.is_large_string,
        pa.types.is_integer,
        pa.types.is_boolean,
        pa.types.is_dictionary,
    )
    plain = [one.name for one in schema if any(is_kind(one.type) for is_kind in kinds)]
    table = Table(
        file,
        [],
        [Column(name, list(map(cell_text, _cells(parquet, name, file)))) for name in plain],
    )
    split = columns.split_column(table, table.columns, options)
    rest = [column for column in table.columns if column is not split]
    group = columns.groups_column(table, rest, options)
    rest = [column for column in rest if column is not group]
    return [column.name for column in columns.label_columns(table, rest, options).columns]


def _cells(parquet: pq.ParquetFile, name: str, file: Location) -> list[Any]:
    if name not in parquet.schema_arrow.names:
        raise InputError(f"{file}: it has no column {name!r}, as the other files do. Add it.")
    names = class_names(parquet.schema_arrow).get(name)
    return with_names(parquet.read([name])[name].to_pylist(), names, file)


def _content(cell: pa.Scalar) -> bytes | None:
    value = cell.as_py()
    return value["bytes"] if isinstance(value, dict) else value


def _refuse_configurations(tree: Tree, files: list[str]) -> None:
    """Refuse folders that are each a data set: with splits of their own, or other classes."""
    by_folder = defaultdict(list)
    for path in files:
        names = (n for n in path.split("/")[:-1] if not split_within(n) and "=" not in n)
        by_folder["/".join(names)].append(path)
    trained = [own for own in by_folder.values() if "train" in map(split_of_file, own)]
    schemas = (open_parquet(tree.root / own[0]).schema_arrow for own in by_folder.values())
    if len(trained) > 1 or len({str(class_names(schema)) for schema in schemas} - {"{}"}) > 1:
        lines = "".join(
            f"\n  {posixpath.join(str(tree.root), name)}" for name in sorted(by_folder)[:8]
        )
        raise InputError(
            f"{tree.root}: it holds several data sets, {some(by_folder)}. Give one:{lines}"
        )


def _image_column(schema: pa.Schema, file: Location) -> str:
    found = [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if "image" in found:
        return "image"
    if len(found) != 1:
        raise InputError(
            f"{file}: one column of encoded images is needed, and its columns are "
            f"{some(schema.names)}. Name that column `image`."
        )
    return found[0]
