"""What each file holds: a hash of its bytes, a sketch of its picture, and its brightest value.

These are remembered by a file's place, size and date, so an unchanged set is not read again.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from univ_ray.data.copies import sketch_of
from univ_ray.data.feature_files import by_row_group, feature_width, with_features
from univ_ray.data.images import decode, decoders, peak_of, usual_maximum
from univ_ray.data.reading import MANY_IMAGES, passes, read_images
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.scanner import Scanner
from univ_ray.data.shards import VectorCodec
from univ_ray.errors import InputError
from univ_ray.runtime.memory import release_unused
from univ_ray.storage import Location, replacing

_FORMAT = 1
_FOUND = pa.schema(
    {"content": pa.uint64(), "sketch": pa.binary(), "peak": pa.float32(), "fault": pa.string()}
)
_KNOWN = _FOUND.append(pa.field("place", pa.string())).append(pa.field("stamp", pa.string()))
_IMAGES_AT_ONCE = 512
_ROW_GROUP = 2**15
_RANGE_SAMPLE = 64


def scanned(samples: Samples, images: bool = True, scanner: Scanner = Scanner()) -> Samples:  # noqa: B008
    """Add `content`, `sketch`, `peak` and `fault` to the table, of images or of ready features."""
    release_unused()
    table = samples.table
    parts = table["part"].cast(pa.string()).fill_null("")
    places = pc.binary_join_element_wise(table["file"], parts, "#")
    key = [_FORMAT, samples.root.uri, images and decoders()]
    file = scanner.memory(key, "parquet", len(table) > MANY_IMAGES)
    known = _remembered(file)
    stamps = known["stamp"].take(pc.index_in(places, known["place"]))
    new = table.append_column("place", places)
    if len(known):
        new = new.filter(pc.not_equal(stamps, table["stamp"]).fill_null(True))
    if len(new):
        unread = replace(samples, table=new)
        found = pa.concat_tables(
            _read_images(unread, scanner) if images else _read_features(unread)
        )
        kept = known.filter(~pc.field("place").isin(found["place"]))
        known = pa.concat_tables([kept, found])
        with contextlib.suppress(OSError, InputError), replacing(file.uri) as unfinished:
            pq.write_table(known, unfinished, _ROW_GROUP, write_page_checksum=True)
    release_unused()
    positions = pc.index_in(places, known["place"]).to_numpy()
    # Usually they are in order, and a million sketches are a third of a gigabyte.
    in_order = np.array_equal(positions, np.arange(len(known)))
    own = known if in_order else known.select(_FOUND.names).take(positions)
    for name in _FOUND.names:
        table = with_column(table, name, own[name])
    return replace(samples, table=table)


def pixel_max_of(samples: Samples) -> float | None:
    """Choose one white for the set's deep images, if it has any. Unscanned, by a sample of them."""
    if "peak" in samples.table.column_names:
        peaks = samples.table["peak"].drop_null().to_pylist()
    else:
        sample = samples.table.take(np.arange(0, len(samples), -(-len(samples) // _RANGE_SAMPLE)))
        peaks = [peak for peak in read_images(samples.root, sample, peak_of)[1] if peak is not None]
    # A rare image with stray values must not darken all the others.
    return usual_maximum(float(np.quantile(peaks, 0.99, method="nearest"))) if peaks else None


def number_for(content: bytes) -> int:
    """Hash bytes to 64 bits."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _remembered(file: Location) -> pa.Table:
    try:
        stored = pq.ParquetFile(file.open(), pre_buffer=False, page_checksum_verification=True)
        return pa.Table.from_batches(stored.iter_batches(use_threads=False), _KNOWN)
    except (OSError, pa.ArrowException):
        return _KNOWN.empty_table()


def _read_images(samples: Samples, scanner: Scanner) -> Iterator[pa.Table]:
    is_large = len(samples) > MANY_IMAGES
    listed = samples.table.select(["id", "file", "stamp", "part", "place"])
    parts = passes(samples.root, listed, _IMAGES_AT_ONCE * (8 if is_large else 1))
    return scanner.map(partial(_scan, samples.root), parts, samples.root, is_large)


def _scan(root: Location, rows: pa.Table) -> pa.Table:
    kept, seen, skipped = read_images(root, rows, _look)
    by_id = dict(zip(kept["id"].to_pylist(), seen, strict=True))
    # An unreadable file is the copy of no other.
    by_id |= {name: {"content": number_for(name.encode()), "fault": why} for name, why in skipped}
    listed = rows.select(["id", "place", "stamp"]).to_pylist()
    return pa.Table.from_pylist([row | by_id[row["id"]] for row in listed], _KNOWN)


def _look(content: bytes) -> dict[str, object]:
    peak = peak_of(content)
    sketch = sketch_of(decode(content, at_least=64, pixel_max=peak and usual_maximum(peak)))
    return {"content": number_for(content), "sketch": sketch, "peak": peak}


def _read_features(samples: Samples) -> Iterator[pa.Table]:
    codec = VectorCodec(feature_width(samples))
    table = samples.table.append_column("seen", samples.table["stamp"])
    for group in by_row_group(samples, table):
        for rows in with_features(group, samples.root, codec):
            faults, places = rows.select(["reason", "place"]).to_pydict().values()
            vectors = zip(codec.decode(rows["features"]), faults, places, strict=True)
            contents = [
                number_for(place.encode() if fault else vector.tobytes())
                for vector, fault, place in vectors
            ]
            nothing = pa.nulls(len(rows))
            columns = [pa.array(contents, pa.uint64()), nothing, nothing]
            columns += [rows[name] for name in ("reason", "place", "seen")]
            yield pa.table(columns, _KNOWN.names).cast(_KNOWN)
