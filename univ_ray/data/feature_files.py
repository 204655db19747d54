"""Ready features in Parquet: a `features` column of lists, and labels as in any Parquet data set.

The listing is built a column at a time, since such files hold millions of rows.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.layouts.columns import check_labels
from univ_ray.data.layouts.group_columns import choose_groups, list_candidates
from univ_ray.data.layouts.labels import missing_labels
from univ_ray.data.layouts.parquet import choose_parquet_labels, read_parquet_splits
from univ_ray.data.layouts.parquet_files import (
    PARQUET_NAME,
    class_names,
    open_parquet,
    read_parquet_table,
)
from univ_ray.data.layouts.table import Table
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.matlab import as_parquet
from univ_ray.data.named import locate
from univ_ray.data.options import Options, split_options
from univ_ray.data.samples import INDICES, File, Samples, Skipped, Task, check_class_count
from univ_ray.data.shards import VectorCodec
from univ_ray.errors import InputError, some
from univ_ray.storage import Location


def read_feature_files(
    path: str, labelled: bool = True, group_column: str | None = None
) -> Samples:
    """List the rows of a Parquet file, a folder of them, or res101.mat."""
    where = locate(path)
    if where.name.lower().endswith(".mat"):
        where = as_parquet(where)
    _, options = split_options(path)
    options.group_column = group_column
    tree = Tree(where if where.is_dir() else where.parent, options)
    names = tree.find(PARQUET_NAME) if where.is_dir() else [where.name]
    if not names:
        raise InputError(f"{where}: it has no Parquet files of features. For images, give --model.")
    columns = read_parquet_table(tree, names)
    _feature_column(open_parquet(columns.file).schema_arrow, columns.file)
    label = _choose_label_column(columns) if labelled else None
    tables, kinds = zip(*(_listing(tree, f, label) for f in tree.stat(names)), strict=True)
    table = pa.concat_tables(tables)
    groups, notes = _read_groups(columns, table)
    table = table.append_column("group_name", groups)
    task: Task = "multi-label" if "multi-label" in kinds else "single-label"
    unlabelled = table.filter(pc.field("labels").is_null())["id"].to_pylist()
    table = table.filter(pc.field("labels").is_valid())
    if not len(table):
        raise InputError(f"{where}: it has no {'labelled rows' if labelled else 'rows'}.")

    lists = table["labels"].combine_chunks()
    classes = sorted(pc.unique(lists.flatten()).to_pylist())
    check_class_count(where, len(classes))
    indices = pc.index_in(lists.flatten(), pa.array(classes, pa.string()))
    table = table.drop_columns("labels").append_column("labels", _lists(indices, lists))
    table = table.append_column("ignored", pa.repeat(pa.scalar([], INDICES), len(table)))
    skipped = tuple(Skipped(name, "it has no class") for name in unlabelled)
    how = "as ready features"
    infer_groups = not options.is_none("group")
    if labelled:
        options.check_used(how)
    return Samples(
        tree.root,
        table,
        tuple(classes),
        task,
        skipped,
        tuple(notes),
        how=how,
        infer_groups=infer_groups,
    )


def holds_features(path: str) -> bool:
    """Tell a file of ready features from a data set of images."""
    where = locate(path)
    if where.is_dir() or not where.name.lower().endswith(".parquet"):
        return where.name.lower().endswith(".mat")
    return "features" in map(str.casefold, open_parquet(where).schema_arrow.names)


def feature_width(samples: Samples) -> int:
    file = samples.root / samples.table["file"][0].as_py()
    parquet = open_parquet(file)
    column = _feature_column(parquet.schema_arrow, file)
    width = len(next(parquet.iter_batches(1, columns=[column]))[column][0].as_py() or ())
    if not width:
        raise InputError(f"{file}: its first row has no features. Remove that row.")
    return width


def by_row_group(samples: Samples, table: pa.Table) -> list[pa.Table]:
    """Split the rows into parts that can each be read in one pass."""
    table = table.sort_by([("file", "ascending"), ("part", "ascending")])
    parts = []
    start = 0
    for file in pc.value_counts(table["file"]).to_pylist():
        metadata = open_parquet(samples.root / file["values"]).metadata
        ends = np.cumsum([metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)])
        stored = table["part"].slice(start, file["counts"]).to_numpy()
        runs = np.split(start + np.arange(len(stored)), np.searchsorted(stored, ends))
        parts += [table.take(run) for run in runs if len(run)]
        start += len(stored)
    return parts


def with_features(rows: pa.Table, root: Location, codec: VectorCodec) -> Iterator[pa.Table]:
    """Yield one such part in batches, with `features` and, where they are bad, `reason`."""
    file = root / rows["file"][0].as_py()
    stored = rows["part"].to_numpy()
    parquet = open_parquet(file)
    column = _feature_column(parquet.schema_arrow, file)
    group = start = 0
    while (end := start + parquet.metadata.row_group(group).num_rows) <= stored[0]:
        start = end
        group += 1
    for batch in parquet.iter_batches(codec.rows_per_shard, [group], [column]):
        first, last = np.searchsorted(stored, [start, start + len(batch)])
        lists = batch[column].take(stored[first:last] - start)
        start += len(batch)
        fits = pc.list_value_length(lists).fill_null(0).to_numpy() == codec.width
        matrix = np.full((len(lists), codec.width), np.nan, np.float32)
        matrix[fits] = lists.filter(fits).flatten().to_numpy(False).reshape(-1, codec.width)
        reason = f"its features are not {codec.width:,} finite numbers"
        reasons = pc.if_else(np.isfinite(matrix).all(1), pa.scalar(None, pa.string()), reason)
        listed = rows.take(np.arange(first, last)).drop_columns(["file", "stamp", "part"])
        yield listed.append_column("features", codec.encode(matrix)).append_column(
            "reason", reasons
        )


def _listing(tree: Tree, file: File, label: str | None) -> tuple[pa.Table, Task]:
    where = tree.root / file.path
    parquet = open_parquet(where)
    schema = parquet.schema_arrow
    count = parquet.metadata.num_rows
    _feature_column(schema, where)
    parts = pa.array(np.arange(count))
    if named := [name for name in schema.names if name.strip().casefold() == "id"]:
        ids = parquet.read(named[:1])[0].cast(pa.string()).fill_null("")
    else:
        ids = pc.binary_join_element_wise(file.path, parts.cast(pa.string()), "#")
    splits = pa.array(read_parquet_splits(tree, file.path), pa.string())
    no_labels = pa.repeat(pa.scalar([], pa.list_(pa.string())), count)
    labels, task = _labels(where, label, splits, tree.options) if label else (no_labels, None)
    columns = {
        "id": ids,
        "split": splits,
        "labels": labels,
        "file": pa.repeat(file.path, count),
        "stamp": pa.repeat(file.stamp, count),
        "part": parts,
    }
    return pa.table(columns), task or "single-label"


def _choose_label_column(columns: Table) -> str:
    choose_parquet_labels(columns)
    check_labels(columns)
    if len(columns.label_columns) > 1:
        raise InputError(
            f"{columns.file}: it holds a 0 or 1 for each class. List their names in `label`."
        )
    return columns.label_columns[0].name


def _read_groups(columns: Table, listing: pa.Table) -> tuple[pa.Array, list[str]]:
    """Return the name of each row's group, and the notes on them."""
    columns.spare = [c for c in columns.spare if c not in columns.label_columns and c.key != "id"]
    candidates = {column.name: column.cells for _, column in list_candidates([columns])}
    if not candidates:
        return pa.repeat("", len(listing)), []
    labels = pc.binary_join(listing["labels"], ";").to_pylist()
    names, notes = choose_groups(candidates, labels, listing["split"].to_pylist(), columns.options)
    return pa.array(names) if names else pa.repeat("", len(listing)), notes


def _labels(
    file: Location, column: str, splits: pa.Array, options: Options
) -> tuple[pa.Array, Task]:
    """Read lists of class names; null for a row with no class."""
    parquet = open_parquet(file)
    if column not in parquet.schema_arrow.names:
        raise InputError(f"{file}: it has no column {column!r}, as the other files do. Add it.")
    names = class_names(parquet.schema_arrow).get(column)
    cells = parquet.read([column])[column].combine_chunks()
    several = _is_list(cells.type)
    values = cells.flatten() if several else cells
    texts = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("")
    texts = pc.utf8_normalize(texts, "NFC")
    words = {"", "-1", "nan"}
    if not (several or names):
        pairs = pa.table({"text": texts, "split": splits}).group_by(["text", "split"]).aggregate([])
        words = missing_labels(zip(*pairs.to_pydict().values(), strict=True), file, options)
    missing = pc.is_in(texts, pa.array(sorted(words)))
    if names and pa.types.is_integer(values.type):
        try:
            texts = pa.array(names).take(pc.if_else(missing, 0, values))
        except pa.ArrowIndexError:
            raise InputError(f"{file}: some labels have no name in the metadata.") from None
    if several:
        if pc.any(missing).as_py():
            raise InputError(f"{file}: a list in {column!r} holds an empty label. Remove it.")
        lengths = pc.unique(pc.list_value_length(cells))
        kinds = set(pc.unique(values).to_pylist())
        if len(lengths) == 1 and kinds and kinds <= {0, 1} and lengths[0].as_py() > 1:
            raise InputError(f"{file}: {column!r} holds a 0 or 1 for each class. List their names.")
        return _lists(texts, cells), "multi-label"
    offsets = pa.array(np.arange(len(texts) + 1), pa.int32())
    return pa.ListArray.from_arrays(offsets, texts, mask=missing), "single-label"


def _lists(values: pa.Array, like: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(like).fill_null(0).to_numpy()
    offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=like.is_null())


def _feature_column(schema: pa.Schema, file: Location) -> str:
    lists = [f for f in schema if _is_list(f.type)]
    columns = [f.name for f in lists if pa.types.is_floating(f.type.value_type)]
    named = [f.name for f in lists if f.name.strip().casefold() == "features"]
    if not named and len(columns) != 1:
        raise InputError(
            f"{file}: one column of lists of numbers is needed, and its columns are "
            f"{some(schema.names)}. Name that column `features`; for images, give --model."
        )
    return (named or columns)[0]


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
