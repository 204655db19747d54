"""The memory of a fit's driver at ImageNet's size, without the images or the workers.

python -m benchmarks.driver_memory [SHARE]

The listing of the folders and the results of the workers' scan are made up. What the driver then
does with them is the product's own code, in the order of a job.
"""

import importlib
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.imagenet_data import CLASSES, TRAINING, VALIDATION
from univ_ray.data import contents, leaks
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.reading import passes
from univ_ray.data.samples import File, Samples
from univ_ray.data.shards import Codec
from univ_ray.data.sketches import SKETCH
from univ_ray.portfolio.data import FitData
from univ_ray.portfolio.settings import FitSettings
from univ_ray.runtime.memory import release_unused
from univ_ray.storage import Location

LIBRARIES = ("ray.data", "ray.train.torch", "timm", "transformers", "mlflow", "matplotlib.pyplot")


def list_files(share: float) -> Iterator[File]:
    for split, count in (("train", TRAINING), ("val", VALIDATION)):
        for name in (f"n{number:08}" for number in range(CLASSES)):
            for index in range(max(1, round(share * count))):
                path = f"{split}/{name}/{name}_{split[0]}{index}.JPEG"
                yield File(path, f"{100_000 + index}:{time.time_ns()}")


def scan_images(samples: Samples, _: object) -> Iterator[pa.Table]:
    rng = np.random.default_rng(0)
    listed = samples.table.select(["id", "file", "stamp", "part", "place"])
    for rows in passes(samples.root, listed, 4096):
        sketches = np.frombuffer(rng.bytes(len(rows) * SKETCH.itemsize), SKETCH).copy()
        sketches["short_side"] = 8  # As in the rehearsal, too small to search for altered copies.
        hashes = rng.integers(2**63, size=len(rows), dtype=np.uint64)
        nothing = pa.nulls(len(rows))
        columns = [hashes, [s.tobytes() for s in sketches], nothing, np.zeros(len(rows), np.int32)]
        columns += [nothing, rows["place"].to_pylist(), rows["stamp"].to_pylist()]
        yield pa.table(columns, contents._CACHED.names).cast(contents._CACHED)


def report(step: str) -> None:
    release_unused()  # as a job does between its stages
    now = psutil.Process().memory_info().rss / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{time.process_time():3.0f} s, {step}: {now:.2f} GB now, {peak:.2f} GB at the peak")


def main(share: float, scratch: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    (root := scratch / "imagenet").mkdir()
    settings = FitSettings.model_validate({"targets": [str(root)], "out": str(scratch / "out")})
    store = Location.of(scratch / "out/stages")
    importlib.import_module("ray.data")  # The scan starts Ray.
    catalogue = Catalogue(store, settings)
    with (
        mock.patch.object(Tree, "_walk_locally", lambda _: list_files(share)),
        mock.patch.object(contents, "_read_images", scan_images),
    ):
        report(f"listing {len(catalogue.listing(str(root))):,} images")
        data = FitData(settings, catalogue)
    (target,) = data.targets.values()
    report("scan, copies and splits")
    for library in LIBRARIES:
        importlib.import_module(library)
    report("libraries")
    ingest = Ingest(store, "imagenet", target, Codec(View(224, 224)), 0)
    sent = pa.BufferOutputStream()  # Ray's object store, whose pages count as the driver's
    with pa.ipc.new_stream(sent, (table := ingest.stored_table()).schema) as stream:
        stream.write_table(table)
    del table, sent, stream
    report("ingest")
    trained = [target.table.filter(target.splits() == "train")]
    ingest.by_row(leaks.trained_on(leaks.with_trained_on(target.table, trained)))
    report("cross-validating a tuned network")
    leaks.training_images_file(trained, [])
    report("saving it")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(float(sys.argv[1]) if sys.argv[1:] else 1, Path(temporary))
