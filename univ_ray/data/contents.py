"""Scanning each file for a hash of its bytes, a sketch of its picture, and its range of values.

The results are cached by the file's path, size and date, so an unchanged set is not read again.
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

from univ_ray.data.feature_files import by_row_group, feature_width, with_features
from univ_ray.data.images import decode_with_values, decoders
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.reading import MANY_IMAGES, passes, read_images
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.scanner import Scanner
from univ_ray.data.shards import VectorCodec
from univ_ray.data.sketches import SKETCH_FORMAT, SKETCHED_SIDE, sketch_of
from univ_ray.data.tiff import BAND_QUESTION
from univ_ray.errors import InputError
from univ_ray.runtime.memory import release_unused
from univ_ray.storage import Location, replacing

_FORMAT = 2
_SCANNED = pa.schema(
    {
        "content": pa.uint64(),
        "sketch": pa.binary(),
        "range": pa.list_(pa.float32()),
        "bands": pa.int32(),
        "fault": pa.string(),
    }
)
_CACHED = _SCANNED.append(pa.field("place", pa.string())).append(pa.field("stamp", pa.string()))
_IMAGES_AT_ONCE = 512
_ROW_GROUP = 2**15
_RANGE_SAMPLE = 64


def scan_files(samples: Samples, images: bool = True, scanner: Scanner = Scanner()) -> Samples:  # noqa: B008
    """Add `content`, `sketch`, `range`, `bands` and `fault` to a table of images or features."""
    release_unused()
    table = samples.table
    parts = table["part"].cast(pa.string()).fill_null("")
    places = pc.binary_join_element_wise(table["file"], parts, "#")
    bands = samples.pixel_scale.bands if samples.pixel_scale else ()
    key = [_FORMAT, SKETCH_FORMAT, samples.root.uri, images and decoders(), bands]
    file = scanner.memory(key, "parquet", len(table) > MANY_IMAGES)
    known = _read_cache(file)
    stamps = known["stamp"].take(pc.index_in(places, known["place"]))
    new = table.append_column("place", places)
    if len(known):
        new = new.filter(pc.not_equal(stamps, table["stamp"]).fill_null(True))
    if len(new):
        unread = replace(samples, table=new)
        fresh = pa.concat_tables(
            _read_images(unread, scanner) if images else _read_features(unread)
        )
        if len(known):
            known = known.filter(~pc.field("place").isin(fresh["place"]))
        known = pa.concat_tables([known, fresh])
        with contextlib.suppress(OSError, InputError), replacing(file.uri) as unfinished:
            pq.write_table(known, unfinished, _ROW_GROUP, write_page_checksum=True)
    release_unused()
    positions = pc.index_in(places, known["place"]).to_numpy()
    # Usually they are in order, and a copy of a million sketches takes 400 MB.
    in_order = np.array_equal(positions, np.arange(len(known)))
    aligned = known if in_order else known.select(_SCANNED.names).take(positions)
    for name in _SCANNED.names:
        table = with_column(table, name, aligned[name])
    return replace(samples, table=table)


def choose_pixel_scale(samples: Samples, given: PixelScale | None = None) -> PixelScale | None:
    """Choose one scale for a data set's scientific images, or None if it has only ordinary ones.

    What the user has `given` stays. A set that is not scanned is judged by a sample.
    """
    table = samples.table
    if "range" not in table.column_names:
        sample = table.take(np.arange(0, len(samples), -(-len(samples) // _RANGE_SAMPLE)))
        sample = sample.append_column("place", sample["id"])
        table = _scan(samples.root, bands_only(given), sample)
        table = table.append_column("id", table["place"])
    _refuse_open_choice_of_bands(samples.root, table)
    ranges = pc.list_flatten(table["range"]).to_numpy().reshape(-1, 2, 3)
    if not len(ranges) and not pc.max(table["bands"]).as_py():
        return None
    scale = given or PixelScale()
    return scale.fitted_to(ranges) if len(ranges) and not scale.white else scale


def _refuse_open_choice_of_bands(root: Location, table: pa.Table) -> None:
    undecided = table.filter(pc.match_substring(table["fault"], BAND_QUESTION).fill_null(False))
    if len(undecided):
        raise InputError(f"{root / undecided['id'][0].as_py()}: {undecided['fault'][0].as_py()}.")


def bands_only(scale: PixelScale | None) -> PixelScale:
    """Keep only a scale's choice of bands, so that each image is scaled by its own values."""
    return PixelScale(bands=scale.bands if scale else ())


def number_for(content: bytes) -> int:
    """Hash bytes to 64 bits."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _read_cache(file: Location) -> pa.Table:
    try:
        stored = pq.ParquetFile(file.open(), pre_buffer=False, page_checksum_verification=True)
        return pa.Table.from_batches(stored.iter_batches(use_threads=False), _CACHED)
    except (OSError, pa.ArrowException):
        return _CACHED.empty_table()


def _read_images(samples: Samples, scanner: Scanner) -> Iterator[pa.Table]:
    is_large = len(samples) > MANY_IMAGES
    listed = samples.table.select(["id", "file", "stamp", "part", "place"])
    parts = passes(samples.root, listed, _IMAGES_AT_ONCE * (8 if is_large else 1))
    return scanner.map(
        partial(_scan, samples.root, bands_only(samples.pixel_scale)), parts, samples.root, is_large
    )


def _scan(root: Location, scale: PixelScale, rows: pa.Table) -> pa.Table:
    kept, seen, skipped = read_images(root, rows, partial(_scan_image, scale))
    by_id = dict(zip(kept["id"].to_pylist(), seen, strict=True))
    # An unreadable file is the copy of no other.
    by_id |= {name: {"content": number_for(name.encode()), "fault": why} for name, why in skipped}
    listed = rows.select(["id", "place", "stamp"]).to_pylist()
    return pa.Table.from_pylist([row | by_id[row["id"]] for row in listed], _CACHED)


def _scan_image(scale: PixelScale, content: bytes) -> dict[str, object]:
    decoded = decode_with_values(content, SKETCHED_SIDE, scale)
    ends = decoded.value_range
    return {
        "content": number_for(content),
        "sketch": sketch_of(decoded.image),
        "range": None if ends is None else ends.ravel().tolist(),
        "bands": decoded.bands,
    }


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
            columns = [pa.array(contents, pa.uint64()), nothing, nothing, nothing]
            columns += [rows[name] for name in ("reason", "place", "seen")]
            yield pa.table(columns, _CACHED.names).cast(_CACHED)
