"""Training and fine-tuning from JPEG files against resident tensors, on a GPU if there is one.

It needs only torch, torchvision, timm and pyarrow: `python -m benchmarks.device [--compile]`.
"""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Callable
from functools import partial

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

CLASSES, SIDE, STORED_SIDE = 8, 224, 256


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
        sized = {"img_size": SIDE} if name.startswith("vit") else {}
        backbone = timm.create_model(name, num_classes=0, **sized)
        head = nn.Linear(backbone.num_features, CLASSES)
        super().__init__(nn.Sequential(backbone, head), steps, device, compiled, "auto")
        self.prepare, self.optimizers = prepare, build_optimizers("adamw", [(backbone, 1)], head)

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        inputs = self.prepare(batch[0])
        with autocast(self.device, self.precision):
            return nn.functional.cross_entropy(self.parallel(inputs), batch[1])


class FineTuning(Classifying):
    """The step of `finetune.depth=all`: no dropout, and a moving average of the weights."""

    def start_training(self) -> None:
        self.model.eval()
        if not self.average:
            self.average_weights()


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


def compare(kind: type[Classifying], name: str, size: int, min_area: float) -> None:
    """Print the rate of one kind of training, in batches of `size`."""
    on_gpu, compiled = torch.cuda.is_available(), "--compile" in sys.argv
    device, steps = (torch.device("cuda"), 100) if on_gpu else (torch.device("cpu"), 8)
    files, labels = stored_images(size, STORED_SIDE)
    ready = torch.rand(size, 3, SIDE, SIDE, device=device).to(memory_format=torch.channels_last)
    crop = partial(augment, size=SIDE, flip=True, min_area=min_area)
    resident = rate(kind(name, lambda _: ready, 10_000, device, compiled), (labels, labels), steps)
    fed = rate(kind(name, crop, 10_000, device, compiled), (files, labels), steps)
    print(
        f"{kind.__name__}, {name} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}: "
        f"{fed:,.1f} images/s from JPEG files, {fed / resident:.0%} of {resident:,.1f}"
    )


if __name__ == "__main__":
    if torch.cuda.is_available():
        compare(Classifying, "resnet50", 256, min_area=0.25)
        compare(FineTuning, "vit_base_patch14_dinov2", 64, min_area=0.6)
    else:
        compare(Classifying, "resnet18", 16, min_area=0.25)
        compare(FineTuning, "vit_small_patch14_dinov2", 16, min_area=0.6)
