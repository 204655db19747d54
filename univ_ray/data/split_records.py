"""What a stage store remembers of splits: each image's own, and the sets that 0.1.0 ingested."""

from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from univ_ray.errors import InputError, check_format
from univ_ray.runtime.stages import finished_in
from univ_ray.storage import Location, digest

SPLITS_FORMAT = 1
_VERSION = b"univ_ray.format"


@dataclass
class SplitRecords:
    """Tables under `STORE/splits`, by key. Planning only reads them; `save` writes the new ones."""

    store: Location | None
    _unsaved: dict[str, pa.Table] = field(default_factory=dict)

    @cached_property
    def released(self) -> set[str]:
        """The fingerprints of the data sets that version 0.1.0 ingested here."""
        markers = finished_in(self.store / "ingest").values() if self.store else ()
        return {marker["inputs"]["data"] for marker in markers if "files" not in marker}

    def read(self, key: object) -> pa.Table | None:
        file = self.store and self.store / f"splits/{digest(key)}.parquet"
        if not (file and file.exists()):
            return None
        try:
            table = pq.read_table(file.open(), page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"{file}: damaged ({error}). Delete it; the splits that it recorded may then move."
            ) from None
        check_format(int(table.schema.metadata[_VERSION]), SPLITS_FORMAT, file)
        return table.replace_schema_metadata()

    def keep(self, key: object, table: pa.Table) -> None:
        self._unsaved[digest(key)] = table

    def remembered(self, key: object, contents: pa.ChunkedArray) -> pa.Array:
        """Look up the split that each content last had, or null."""
        if (known := self.read(key)) is None:
            return pa.nulls(len(contents), pa.string())
        return known["split"].take(pc.index_in(contents, known["content"]))

    def remember(self, key: object, table: pa.Table) -> None:
        """Keep these images' splits, and those of the images that have gone."""
        new = table.select(["content", "split"])
        known = self._unsaved.get(digest(key), self.read(key))
        if known is not None:
            gone = known.filter(~pc.field("content").isin(new["content"]))
            new = pa.concat_tables([gone, new])
        self.keep(key, new)

    def save(self) -> None:
        assert self.store
        for name, table in self._unsaved.items():
            versioned = table.replace_schema_metadata({_VERSION: str(SPLITS_FORMAT)})
            pq.write_table(versioned, buffer := pa.BufferOutputStream(), write_page_checksum=True)
            (self.store / f"splits/{name}.parquet").replace_with(buffer.getvalue().to_pybytes())
