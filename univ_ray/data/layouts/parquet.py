"""Parquet files that hold the images themselves, as Hugging Face's `datasets` writes them."""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from univ_ray.data.layouts.columns import choose_labels, describe_labels, label_samples
from univ_ray.data.layouts.group_columns import add_groups
from univ_ray.data.layouts.labels import Name
from univ_ray.data.layouts.parquet_files import (
    BINARY,
    class_names,
    open_parquet,
    read_parquet_table,
)
from univ_ray.data.layouts.table import SPLIT_HEADERS, Table, read_splits
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import Listing, Sample, split_of_file, split_within
from univ_ray.errors import InputError, some
from univ_ray.storage import REQUEST_BYTES, Location

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")


def read_parquet(tree: Tree, paths: list[str], labelled: bool = True) -> Listing:
    tree.explained.update(paths)
    table = read_parquet_table(tree, paths)
    _image_column(open_parquet(table.file).schema_arrow, table.file)
    samples = [
        Sample(f"{file.path}#{row}", file, [], split, part=row)
        for file in tree.stat(paths)
        for row, split in enumerate(read_parquet_splits(tree, file.path))
    ]
    table.ids, table.splits = [s.id for s in samples], [s.split for s in samples]
    listing = Listing("from Parquet", samples)
    if labelled:
        _refuse_configurations(tree, paths)
        choose_parquet_labels(table)
        how = f"from Parquet, with labels from {describe_labels(table)}"
        listing = label_samples(table, samples, how)
    add_groups(listing, [table])
    return listing


def read_parquet_splits(tree: Tree, path: str) -> list[str]:
    table = read_parquet_table(tree, [path])
    named = [column for column in table.spare if column.key in SPLIT_HEADERS]
    return read_splits(table, named[:1], split_of_file(path))


def choose_parquet_labels(table: Table) -> None:
    """Take a column with a usual header, or the only one with class names, or choose as ever."""
    named = [c for name in _LABEL_COLUMNS for c in table.columns if c.name.casefold() == name][:1]
    named = named or [c for c in table.spare if any(isinstance(cell, Name) for cell in c.cells)]
    if len(named) == 1 and not table.options["label"]:
        table.label_columns, table.labels_are_stated = named, True
        return
    split = table.find(table.options["split"] or "")
    table.spare = [c for c in table.spare if c is not split and c.key not in SPLIT_HEADERS]
    if fault := choose_labels(table):
        raise fault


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


def _content(cell: pa.Scalar) -> bytes | None:
    value = cell.as_py()
    return value["bytes"] if isinstance(value, dict) else value


def _refuse_configurations(tree: Tree, files: list[str]) -> None:
    """Refuse folders that are each a data set: with their own splits, or other classes."""
    by_folder = defaultdict(list)
    for path in files:
        names = (n for n in path.split("/")[:-1] if not split_within(n) and "=" not in n)
        by_folder["/".join(names)].append(path)
    trained = [paths for paths in by_folder.values() if "train" in map(split_of_file, paths)]
    schemas = (open_parquet(tree.root / paths[0]).schema_arrow for paths in by_folder.values())
    if len(trained) > 1 or len({str(class_names(schema)) for schema in schemas} - {"{}"}) > 1:
        lines = "".join(f"\n  {tree.root / name}" for name in sorted(by_folder)[:8])
        raise InputError(f"{tree.root}: it holds several data sets. Give one:{lines}")


def _image_column(schema: pa.Schema, file: Location) -> str:
    binary = [
        field.name
        for field in schema
        if field.type in BINARY
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if "image" in binary:
        return "image"
    if len(binary) != 1:
        raise InputError(
            f"{file}: one column of encoded images is needed, and its columns are "
            f"{some(schema.names)}. Name that column `image`."
        )
    return binary[0]
