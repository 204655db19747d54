"""Features for the commands that answer at once, and so start no Ray."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.data.feature_files import by_row_group, feature_width, with_features
from univ_ray.data.reading import Part, check_unreadable, passes, read_views_ahead
from univ_ray.data.samples import Samples, Skipped
from univ_ray.data.shards import VectorCodec
from univ_ray.errors import InputError
from univ_ray.models.spec import Reading

if TYPE_CHECKING:
    from univ_ray.models.extractor import Extractor

_IMAGES_AT_ONCE = 256


def image_features(
    model: str, reading: Reading | None = None
) -> Callable[[Samples], Iterator[Part]]:
    """Build a reader of features: in fp32, or as a probe's `reading` says that they were scored."""
    from univ_ray.models.extractor import local_extractor

    return partial(extract_features, local_extractor(model, reading or Reading()))


def extract_features(extractor: Extractor, samples: Samples, threads: int = 1) -> Iterator[Part]:
    """Yield the images' features, a batch at a time. `threads` decode the next batch meanwhile."""
    root, model = samples.root, extractor.model
    for rows in passes(root, samples.table.sort_by("file"), len(samples)):
        for kept, images, skipped in read_views_ahead(
            root, rows, model.views, _IMAGES_AT_ONCE, threads
        ):
            features = extractor.embed(images) if images else np.empty((0, model.width), np.float32)
            yield kept["id"].to_pylist(), features, skipped


def ready_features(width: int, samples: Samples) -> Iterator[Part]:
    """Yield the features that a Parquet file holds, a row group at a time."""
    if (stored := feature_width(samples)) != width:
        raise InputError(
            f"{samples.root}: {stored:,} features a row, and the model takes {width:,}."
        )
    codec = VectorCodec(width)
    for group in by_row_group(samples, samples.table):
        for rows in with_features(group, samples.root, codec):
            good = rows.filter(rows["reason"].is_null())
            bad = rows.filter(rows["reason"].is_valid())
            unreadable = map(Skipped, bad["id"].to_pylist(), bad["reason"].to_pylist())
            yield good["id"].to_pylist(), codec.decode(good["features"]), list(unreadable)


def read_each(
    read: Callable[[Samples], Iterator[Part]], listed: Sequence[Samples]
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield ids and features. Report what is unreadable, and fail if nothing else is left."""
    skipped: list[Skipped] = []
    for samples in listed:
        # Ids are relative to their path, which is only unambiguous if there is one.
        prefix = f"{samples.root}/" if len(listed) > 1 else ""
        for ids, features, unreadable in read(samples):
            skipped += unreadable
            yield [prefix + name for name in ids], features
    for name, reason in skipped:
        print(f"skipped {name}: {reason}", file=sys.stderr)
    check_unreadable(listed[0].root, skipped, sum(map(len, listed)), limit=1)
