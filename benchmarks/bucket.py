"""Planning, ingest, streaming and feature extraction from a bucket that answers after 20 ms."""

import io
import os
import tarfile
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from benchmarks.measure import shared_data, timed
from benchmarks.mock_bucket import Bucket, mock_bucket
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.data.loader import Loader
from univ_ray.data.samples import Samples, single_labels
from univ_ray.data.shards import Codec, Shards
from univ_ray.models.extractor import Extractor
from univ_ray.models.feature_shards import Computation, ExtractorSetup, extract_shards
from univ_ray.models.network import Network
from univ_ray.models.spec import NetworkSpec
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.storage import Location
from univ_ray.training.stage import SHUFFLE_BYTES

IMAGES, BATCH, VIEW = 1024, 256, View(224, 256)
GPU_TRAINS, GPU_EMBEDS = 1500, 4000  # images a second, of the stand-in
CORES = os.cpu_count() or 1


def lay_out(root: Path) -> None:
    """Write full-size photographs under a manifest, and into a tar."""
    photos = sorted(shared_data("imagenet-full-size").glob("*.JPEG"))
    (root / "loose").mkdir(parents=True)
    lines = ["path,label"]
    with tarfile.open(root / "packed.tar", "w") as tar:
        for number in range(IMAGES):
            # Each is cut differently, since Parquet would store equal ones once.
            cut, index = divmod(number, len(photos))
            file = root / f"loose/{number}.jpg"
            ImageOps.crop(Image.open(photos[index]), cut).convert("RGB").save(file, quality=95)
            content = file.read_bytes()
            lines.append(f"loose/{number}.jpg,c{number % 2}")
            for suffix, data in {"jpg": content, "cls": b"%d" % (number % 2)}.items():
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    (root / "manifest.csv").write_text("\n".join(lines), "utf-8")


def listed(file: Location) -> Samples:
    return Catalogue().examples(str(file), 0, [])


def ingested(samples: Samples, store: Location) -> tuple[Ingest, float]:
    """Give the finished stage, and its seconds of CPU time."""
    stage = Ingest(store, "data", samples, Codec.for_training(VIEW, samples), 0)
    started = time.process_time()
    stage.execute(replace(ON_THE_DRIVER, threads=CORES))
    return stage, time.process_time() - started


def reading(bucket: Bucket, local: Location, name: str) -> Ingest:
    for attempt in ("first", "again"):
        with bucket.counting() as made:
            seconds, samples = timed(listed, bucket.root / "data" / name)
        print(f"{name}, planning, {attempt}: {seconds:.1f} s, {made['requests']} requests")
    here, cpu_here = ingested(listed(local / "data" / name), local / f"here-{name}")
    with bucket.counting("/data/") as made:
        stage, cpu = ingested(samples, local / f"there-{name}")
    print(
        f"{name}, ingest: {stage.seconds:.1f} s, {stage.seconds / here.seconds:.2f}x the local "
        f"time, {cpu / cpu_here:.2f}x its CPU time without the server's, "
        f"{made['requests']} requests, {made['bytes'] / 1e6:.0f} MB"
    )
    return stage


def streaming(shards: Shards) -> None:
    loader = Loader(shards, single_labels, BATCH, False, 0, SHUFFLE_BYTES)
    seconds, _ = timed(sum, (1 for _ in loader.training(0, 0, 1)))
    print(f"streaming, at most {shards.rows / seconds:,.0f} images/s of {shards.rows:,}")
    busy, started = 0.0, time.perf_counter()
    for _ in loader.training(1, 0, 1):
        time.sleep(BATCH / GPU_TRAINS)
        busy += BATCH / GPU_TRAINS
    print(f"streaming, a stand-in GPU is {busy / (time.perf_counter() - started):.1%} busy")


class StandIn(Computation):
    def start(self, extractor: Extractor, inputs: np.ndarray) -> list[torch.Tensor]:
        time.sleep(len(inputs) / GPU_EMBEDS)
        return [torch.zeros(len(inputs), 2048)]


def extraction(shards: Shards, local: Location, out: Location) -> None:
    Network(NetworkSpec(backbone="small", view=VIEW)).save(local)
    extract = partial(
        extract_shards, ExtractorSetup(local, "", "cpu", "fp32", None), StandIn(), shards, None, out
    )
    parts = [(piece, np.full(piece.stop, -1)) for piece in shards.pieces[:8]]
    extract(1, parts[:1])
    wait_for_lock = timed(lambda: [extract(1, [part]) for part in parts[:4]])[0]
    overlapped = timed(extract, CORES, parts)[0]
    rates = 4 * IMAGES / wait_for_lock, 8 * IMAGES / overlapped
    print("extraction, images/s: {:.0f} in turn on one thread, {:.0f} overlapped".format(*rates))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, mock_bucket(delay=0.02) as bucket:
        os.environ["XDG_CACHE_HOME"] = scratch
        lay_out(Path(scratch, "data"))
        local = Location.of(scratch)
        bucket.uploaded(local / "data")
        reading(bucket, local, "packed.tar")
        stage = reading(bucket, local, "manifest.csv")
        stage.folder.copy_to(bucket.root / "shards")
        size = sum(info.size for info in stage.folder.walk())
        print(f"{size / IMAGES / 1000:.0f} kB an image")
        shards = replace(stage.shards.without_decoding(), folder=bucket.root / "shards")
        shards = replace(shards, pieces=shards.pieces * 64)
        streaming(shards)
        extraction(shards, local, bucket.root / "features")
