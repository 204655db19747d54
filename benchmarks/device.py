"""Training from JPEG files against synthetic tensors, on a GPU if there is one.

It needs only torch, torchvision, timm and pyarrow: `python -m benchmarks.device [--compile]`.
"""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Callable

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from univ_ray.data.images import View
from univ_ray.data.shards import Codec
from univ_ray.models.devices import autocast
from univ_ray.training.augment import augment
from univ_ray.training.optimizers import build_optimizers
from univ_ray.training.trainer import Trainer

CLASSES = 8


class Classifying(Trainer):
    """`prepare` turns a batch's images into the network's input."""

    def __init__(
        self,
        name: str,
        prepare: Callable[[torch.Tensor], torch.Tensor],
        steps: int,
        device: torch.device,
        compiled: bool = False,
    ) -> None:
        backbone = timm.create_model(name, num_classes=0)
        head = nn.Linear(backbone.num_features, CLASSES)
        super().__init__(nn.Sequential(backbone, head), steps, device, compiled, "auto")
        self.prepare, self.optimizers = prepare, build_optimizers("adamw", [(backbone, 1)], head)

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        inputs = self.prepare(batch[0])
        with autocast(self.device, self.precision):
            return nn.functional.cross_entropy(self.parallel(inputs), batch[1])


def stored_images(count: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Generated files, as a source's shards hold them, and their labels: each has its own tint."""
    rng, codec, files = np.random.default_rng(0), Codec(View(side, side), jpeg=True), []
    labels = np.arange(count) % CLASSES
    for label in labels:
        pixels = rng.integers(100, size=(side // 2, side // 2, 3)) + 150 * (
            label >> np.arange(3) & 1
        )
        Image.fromarray(pixels.astype(np.uint8)).save(buffer := io.BytesIO(), "PNG")
        files.append(codec.encode(buffer.getvalue()))
    return np.array(files, object), labels


def rate(trainer: Trainer, batch: tuple[np.ndarray, np.ndarray], steps: int) -> float:
    list(trainer.train_on([batch] * (steps // 4)))
    started = time.perf_counter()
    list(trainer.train_on([batch] * steps))  # Its last loss waits for the device.
    return steps * len(batch[1]) / (time.perf_counter() - started)


if __name__ == "__main__":
    on_gpu, compiled = torch.cuda.is_available(), "--compile" in sys.argv
    device = torch.device("cuda" if on_gpu else "cpu")
    name, size, steps = ("resnet50", 256, 100) if on_gpu else ("resnet18", 16, 8)
    files, labels = stored_images(size, 256)
    ready = torch.rand(size, 3, 224, 224, device=device).to(memory_format=torch.channels_last)
    synthetic = Classifying(name, lambda _: ready, 10_000, device, compiled)
    fed = Classifying(name, lambda images: augment(images, 224, True), 10_000, device, compiled)
    best, ours = rate(synthetic, (labels, labels), steps), rate(fed, (files, labels), steps)
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(
        f"{name} on {where}: {ours:,.0f} images/s from JPEG files, {ours / best:.0%} of {best:,.0f}"
    )
