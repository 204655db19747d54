"""The features of any images, as a Parquet file."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.layouts import read_samples
from univ_ray.data.reading import check_unreadable
from univ_ray.descriptors.options import descriptor_named
from univ_ray.networks.names import members
from univ_ray.pipelines.outputs import replacing
from univ_ray.runtime.features import IMAGES_PER_TASK, stream_features
from univ_ray.runtime.session import session
from univ_ray.settings import RunSettings
from univ_ray.tracking.terminal import Progress

EMBEDDINGS_FORMAT = 1


def embed(model: str, path: str, out: Path, settings: RunSettings) -> None:
    samples = read_samples(path, labelled=False)
    from univ_ray.networks.representation import open_model

    representation = open_model(model, samples)
    schema = pa.schema(
        {"id": pa.string(), "features": pa.list_(pa.float32(), representation.width)},
        metadata={"univ_ray.format": str(EMBEDDINGS_FORMAT), "univ_ray.model": model},
    )
    written, skipped = 0, []
    with (
        replacing(out) as partial,
        session(settings.resources, -(-len(samples) // IMAGES_PER_TASK)) as plan,
        pq.ParquetWriter(partial, schema) as writer,
        Progress() as progress,
    ):
        if any(options and not options.on for options in map(descriptor_named, members(model))):
            progress.note(
                f"{model} has learnt its vocabulary from these images, so its features compare "
                "only within this file. To share one, add :on=FOLDER to its name."
            )
        for table, unreadable in stream_features(representation, samples, settings.precision, plan):
            writer.write_table(table)
            written += len(table)
            skipped += unreadable
            for name, reason in unreadable:
                progress.note(f"skipped {name}: {reason}")
            progress.show((written + len(skipped)) / len(samples), [])
        check_unreadable(path, skipped, len(samples), settings.max_unreadable)
    progress.note(f"{out}: {written:,} images, {representation.width:,} features each")
