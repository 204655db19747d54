"""Ingest and one streamed epoch, at 1x and 10x Tiny ImageNet; and the same network from memory."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import in_new_process, run_job, shared_data, timed
from univ_ray.models.network import Network
from univ_ray.models.spec import SMALL_WIDTH, NetworkSpec, default_view
from univ_ray.runtime.groups import KEEP_FREED_MEMORY
from univ_ray.training.losses import Task
from univ_ray.training.settings import TrainSettings
from univ_ray.training.trainer import ImageTrainer

# The object store is smaller than the decoded images, 123 MB at 1x.
STREAMED = ("resources.hold_gb=0", "resources.object_store_gb=0.1")
# A checkpoint within an epoch would cut its recorded time in two.
ONE_NETWORK = ("methods=reference", "train.epochs=1", "resources.checkpoint_minutes=1000")


def repeated(root: Path, times: int) -> Path:
    for folder in shared_data("tiny-imagenet-200/train").iterdir():
        for split in ("train", "val"):
            (root / split / folder.name).mkdir(parents=True)
        for file in (folder / "images").iterdir():
            for copy in range(times):
                (root / "train" / folder.name / f"{copy}-{file.name}").symlink_to(file)
        (root / "val" / folder.name / file.name).symlink_to(file)
    return root


def from_memory() -> float:
    """Images a second, with the job's threads and allocator."""
    return float(in_new_process("benchmarks.scale", "training_rate()", KEEP_FREED_MEMORY))


def training_rate(steps: int = 100) -> float:
    network = Network(NetworkSpec(backbone="small", view=default_view(32), neck=SMALL_WIDTH))
    trainer = ImageTrainer(network, Task([200], 0.1), TrainSettings(), 10_000, torch.device("cpu"))
    rng = np.random.default_rng(0)
    batch = (
        rng.integers(256, size=(256, 32, 32, 3), dtype=np.uint8),
        rng.integers(200, size=(256, 1)),
    )
    list(trainer.train_on([batch] * 10))
    return 256 * steps / timed(list, trainer.train_on([batch] * steps))[0]


if __name__ == "__main__":
    for times, settings in ((1, ("train.epochs=2",)), (1, STREAMED), (10, STREAMED)):
        with tempfile.TemporaryDirectory() as scratch:
            source, out = repeated(Path(scratch, "source"), times), Path(scratch, "out")
            data = ("--source", source, "--target", shared_data("eurosat"), "--out", out)
            before = from_memory()
            usage = run_job("muldip", *data, *ONE_NETWORK, *settings)
            done = [json.loads(file.read_text()) for file in out.glob("stages/*/*/done.json")]
        ingest = max(stage["seconds"] for stage in done if stage["kind"] == "ingest")
        (trained,) = (stage["result"] for stage in done if stage["kind"] == "train")
        start, end = trained["epochs"][-1]
        speed = 40_000 * times / (end - start)
        best = (before + from_memory()) / 2  # A machine's speed drifts.
        print(
            f"{times}x, {'streamed' if settings is STREAMED else 'held'}: ingest {ingest:.0f} s, "
            f"an epoch {end - start:.0f} s ({speed / best:.0%} of {best:,.0f} a second in memory), "
            f"driver {usage.driver_gb:.2f} GB, all {usage.all_gb:.2f} GB",
            flush=True,
        )
