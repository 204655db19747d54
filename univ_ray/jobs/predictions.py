"""A job's answer for each test image, and the split of each image, as Parquet files."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.ingest import Ingest
from univ_ray.jobs.comparison import Comparison
from univ_ray.storage import Location, replacing

_VERSION = {"univ_ray.format": "1"}


def write_predictions(comparison: Comparison, out: Location) -> list[Location]:
    tables = {"predictions.parquet": _answers(comparison), "splits.parquet": _splits(comparison)}
    return [out / name for name, parts in tables.items() if _write(parts, out / name)]


def _answers(comparison: Comparison) -> Iterator[pa.Table]:
    for method in comparison.methods:
        for target, stage in method.examinations().items():
            table = pq.read_table(stage.predictions.open()).sort_by("id")
            yield _led_by(table, method=method.name, target=target)


def _splits(comparison: Comparison) -> Iterator[pa.Table]:
    sources = {source.key for source in comparison.sources}
    ingests = (stage for stage in comparison.stages() if isinstance(stage, Ingest))
    sets = {(one.label, "source" if one.key in sources else "target"): one for one in ingests}
    for (name, role), ingest in sets.items():
        rows = ingest.samples.table.select(["id", "split"])
        rows = rows.cast(pa.schema(dict.fromkeys(rows.column_names, pa.string())))
        yield _led_by(rows, data=name, role=role)


def _led_by(table: pa.Table, **constants: str) -> pa.Table:
    for place, (name, value) in enumerate(constants.items()):
        table = table.add_column(place, name, pa.repeat(value, len(table)))
    return table.replace_schema_metadata(_VERSION)


def _write(parts: Iterable[pa.Table], file: Location) -> bool:
    """Write the parts one by one. With none, remove what an earlier job left."""
    remaining = iter(parts)
    if (first := next(remaining, None)) is None:
        file.remove()
        return False
    with replacing(file.uri) as unfinished, pq.ParquetWriter(unfinished, first.schema) as writer:
        writer.write_table(first)
        for part in remaining:
            writer.write_table(part)
    return True
