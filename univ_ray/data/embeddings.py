"""Files of embeddings: a Parquet row of `id` and `features` for each image."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from univ_ray.data.layouts.parquet_files import open_parquet
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.shards import VectorCodec, vector_codec
from univ_ray.errors import InputError, check_format
from univ_ray.storage import Location

EMBEDDINGS_FORMAT = 2  # It changed how `weights` is computed.
_PREFIX = "univ_ray."
_SCALE: TypeAdapter[PixelScale | None] = TypeAdapter(PixelScale | None)


def tabulate_features(codec: VectorCodec, ids: list[str], features: np.ndarray) -> pa.Table:
    return pa.table({"id": pa.array(ids, pa.string()), "features": codec.encode(features)})


@contextlib.contextmanager
def writing(
    file: Path, codec: VectorCodec, about: Mapping[str, str], pixel_scale: PixelScale | None = None
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends `tabulate_features`. `about` goes into the metadata."""
    about = {**about, "format": str(EMBEDDINGS_FORMAT), "width": str(codec.width)}
    if pixel_scale:
        about["pixel_scale"] = _SCALE.dump_json(pixel_scale).decode()
    kind = codec.encode(np.zeros((1, codec.width), np.float32)).type
    metadata = {_PREFIX + name: value for name, value in about.items()}
    schema = pa.schema({"id": pa.string(), "features": kind}, metadata)
    # zstd leaves next to nothing of a signature's zeros, also where they are written out.
    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False) as writer:
        yield lambda rows: writer.write_table(rows.cast(schema))


class Embeddings:
    """An open file of embeddings. `about` says which model and images they come from."""

    def __init__(self, file: Location) -> None:
        self.parquet = open_parquet(file.required())
        schema = self.parquet.schema_arrow
        pairs = ((name.decode(), value) for name, value in (schema.metadata or {}).items())
        ours = ((name, value) for name, value in pairs if name.startswith(_PREFIX))
        self.about = {name.removeprefix(_PREFIX): value.decode() for name, value in ours}
        if "format" not in self.about:
            raise InputError(f"{file}: not an index. Build one with --model and --collection.")
        self.format = int(self.about["format"])
        check_format(self.format, EMBEDDINGS_FORMAT, file)
        is_sparse = pa.types.is_struct(schema.field("features").type)
        self.codec = vector_codec(int(self.about["width"]), is_sparse)

    @property
    def pixel_scale(self) -> PixelScale | None:
        """The scale and the bands by which its scientific images were read, if it has any."""
        return _SCALE.validate_json(self.about.get("pixel_scale", "null"))

    def best(self, rate: Callable[[np.ndarray], np.ndarray], count: int) -> list[tuple[str, float]]:
        """Return the ids and scores of the rows that `rate` puts highest. The first wins ties."""
        hits: list[tuple[str, float]] = []
        for batch in self.parquet.iter_batches(self.codec.rows_per_shard):
            scores = rate(self.codec.decode(pa.chunked_array([batch["features"]])))
            top = np.argsort(-scores, kind="stable")[:count]
            hits += zip(batch["id"].take(top).to_pylist(), scores[top].tolist(), strict=True)
            hits = sorted(hits, key=lambda hit: -hit[1])[:count]
        return hits
