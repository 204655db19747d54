"""A job's prediction for each test image, and the split of each image, as Parquet files."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.ingest import Ingest
from univ_ray.jobs.comparison import Comparison
from univ_ray.storage import Location

_VERSION = {"univ_ray.format": "1"}


def write_predictions(comparison: Comparison, folder: Location) -> list[Location]:
    """Write the tables that have any rows into a local folder, and list their files."""
    tables = {
        "predictions.parquet": _predictions(comparison),
        "splits.parquet": _splits(comparison),
    }
    return [folder / name for name, parts in tables.items() if _write(parts, folder / name)]


def _predictions(comparison: Comparison) -> Iterator[pa.Table]:
    for method in comparison.methods:
        for target, stage in method.evaluations().items():
            table = pq.read_table(stage.predictions.open()).sort_by("id")
            yield _prepend_columns(table, method=method.name, target=target)


def _splits(comparison: Comparison) -> Iterator[pa.Table]:
    sources = {source.key for source in comparison.sources}
    ingests = (stage for stage in comparison.stages() if isinstance(stage, Ingest))
    sets = {(s.label, "source" if s.key in sources else "target"): s for s in ingests}
    for (name, role), ingest in sets.items():
        rows = ingest.samples.table.select(["id", "split"])
        rows = rows.cast(pa.schema(dict.fromkeys(rows.column_names, pa.string())))
        yield _prepend_columns(rows, data=name, role=role)


def _prepend_columns(table: pa.Table, **constants: str) -> pa.Table:
    for place, (name, value) in enumerate(constants.items()):
        table = table.add_column(place, name, pa.repeat(value, len(table)))
    return table.replace_schema_metadata(_VERSION)


def _write(parts: Iterable[pa.Table], file: Location) -> bool:
    """Write the parts one by one, and say whether there were any."""
    remaining = iter(parts)
    if (first := next(remaining, None)) is None:
        return False
    with pq.ParquetWriter(file.path, first.schema) as writer:
        writer.write_table(first)
        for part in remaining:
            writer.write_table(part)
    return True
