"""An epoch of Tiny ImageNet, held and streamed, against the same network on tensors in memory."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import in_new_process, run_job, shared_data, timed
from univ_ray.models.network import Network
from univ_ray.models.spec import SMALL_WIDTH, NetworkSpec, default_view
from univ_ray.runtime.remote import KEEP_FREED_MEMORY
from univ_ray.training.image_trainer import ImageTrainer
from univ_ray.training.losses import Task
from univ_ray.training.settings import TrainSettings

FEEDING = {"held": (), "streamed": ("resources.hold_gb=0",)}
IMAGES = 40_000
# A checkpoint within an epoch would cut its recorded time in two.
ONE_NETWORK = ("methods=reference", "train.epochs=2", "resources.checkpoint_minutes=1000")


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
    data = ("--source", shared_data("tiny-imagenet-200"), "--target", shared_data("eurosat"))
    for name, settings in FEEDING.items():
        with tempfile.TemporaryDirectory() as out:
            before = from_memory()
            usage = run_job("muldip", *data, "--out", out, *ONE_NETWORK, *settings)
            (marker,) = Path(out).glob("stages/train/*/done.json")
            start, end = json.loads(marker.read_text("utf-8"))["result"]["epochs"][-1]
        best = (before + from_memory()) / 2  # A machine's speed drifts.
        print(
            f"{name}: an epoch {end - start:.0f} s, {IMAGES / (end - start) / best:.0%} of "
            f"{best:,.0f} a second in memory; all processes {usage.all_gb:.2f} GB",
            flush=True,
        )
