"""A stage store's record of each image's split, so that none moves when a data set changes."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from univ_ray.errors import InputError, check_format
from univ_ray.runtime.locks import wait_for_lock
from univ_ray.storage import Location, digest

SPLITS_FORMAT = 1
_REMEMBERED = ["content", "split"]
_VERSION = b"univ_ray.format"


@dataclass
class SplitRecords:
    """Tables under `STORE/splits`, by key. Planning only reads them; `save` writes the new ones."""

    store: Location | None
    _unsaved: dict[str, pa.Table] = field(default_factory=dict)

    def read(self, key: object) -> pa.Table | None:
        return _read(self.store / f"splits/{digest(key)}.parquet") if self.store else None

    def keep(self, key: object, table: pa.Table) -> None:
        self._unsaved[digest(key)] = table

    def remembered(self, key: object, contents: pa.ChunkedArray) -> pa.Array:
        """Look up the split that each content last had, or null."""
        if (known := self.read(key)) is None:
            return pa.nulls(len(contents), pa.string())
        return known["split"].take(pc.index_in(contents, known["content"]))

    def remember(self, key: object, table: pa.Table) -> None:
        """Keep these images' splits, and those of the images that have gone."""
        self.keep(key, _updated(self._unsaved.get(digest(key)), table.select(_REMEMBERED)))

    def save(self) -> None:
        assert self.store
        with wait_for_lock(self.store, "splits", lambda: None):  # Another job may share the store.
            for name, table in self._unsaved.items():
                file = self.store / f"splits/{name}.parquet"
                if table.column_names == _REMEMBERED:
                    table = _updated(_read(file), table)
                table = table.replace_schema_metadata({_VERSION: str(SPLITS_FORMAT)})
                pq.write_table(table, buffer := pa.BufferOutputStream(), write_page_checksum=True)
                file.replace_with(buffer.getvalue().to_pybytes())


def _updated(known: pa.Table | None, new: pa.Table) -> pa.Table:
    if known is None:
        return new
    return pa.concat_tables([known.filter(~pc.field("content").isin(new["content"])), new])


def _read(file: Location) -> pa.Table | None:
    if not file.exists():
        return None
    try:
        table = pq.read_table(pa.BufferReader(file.read_bytes()), page_checksum_verification=True)
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{file}: damaged ({error}). Delete it; the splits that it recorded may then move."
        ) from None
    check_format(int(table.schema.metadata[_VERSION]), SPLITS_FORMAT, file)
    return table.replace_schema_metadata()
