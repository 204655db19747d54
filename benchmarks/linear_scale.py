"""`univ-ray linear` on 10,000 classes of generated features, streamed: time and memory by rows."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import column, run_job
from univ_ray.data.shards import VectorCodec

CLASSES, WIDTH, ROWS_PER_FILE = 10_000, 128, 50_000
# No stage may hold the features: a million rows are 512 MB.
STREAMED = ("resources.hold_gb=0", "resources.object_store_gb=0.15", "resources.concurrent=1")


def generate(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((CLASSES, WIDTH), np.float32)
    sizes = {f"train-{n}": ROWS_PER_FILE for n in range(rows // ROWS_PER_FILE)}
    folder.mkdir()
    for name, size in (sizes | {"val": CLASSES, "test": CLASSES}).items():
        labels = np.arange(size) % CLASSES
        features = centres[labels] + 2 * rng.standard_normal((size, WIDTH), np.float32)
        table = pa.table({"label": labels, "features": VectorCodec.encode(features)})
        pq.write_table(table, folder / f"{name}.parquet")


if __name__ == "__main__":
    for rows in (250_000, 1_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            data, out = Path(scratch, "data"), Path(scratch, "out")
            generate(data, rows)
            settings = ("methods=w-ovr", "probe.epochs=1", *STREAMED)
            usage = run_job("linear", "--target", data, "--out", out, *settings)
            epoch = column(out / "universality.csv", "training_seconds")[0]
            top1 = column(out / "scores.csv", "score")[0]
            print(
                f"{rows:,} rows: an epoch {epoch:.1f} s, the job {usage.seconds:.0f} s, "
                f"{usage.all_gb:.2f} GB, {top1:.1f}% top-1",
                flush=True,
            )
