"""The trainer of image networks: their head, augmentation, loss and validation."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from univ_ray.data.images import central
from univ_ray.data.shards import Batch
from univ_ray.models.devices import (
    as_input,
    autocast,
    on_device,
    upload,
)
from univ_ray.models.split_point import TopBlocks
from univ_ray.training.augment import augment
from univ_ray.training.heads import Head, LinearHead, ProbeHead
from univ_ray.training.losses import Task
from univ_ray.training.optimizers import build_optimizers
from univ_ray.training.parallel import WholeBatchNorm, all_gather, share_buffers, world_size
from univ_ray.training.settings import IMAGES_PER_WORKER, TrainSettings
from univ_ray.training.trainable import Trainable, train_all_layers
from univ_ray.training.trainer import Trainer

if TYPE_CHECKING:
    from univ_ray.models.network import Network
    from univ_ray.models.spec import SplitPoint


class ImageTrainer(Trainer):
    """Trains an image network under a head for its task: by default all of it, under a linear one.

    Batches hold pixels, which it augments. With `activations_at` they hold the activations at that
    split point instead, and only the blocks above it run.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        settings: TrainSettings,
        steps: int,
        device: torch.device,
        *,
        trainable: Trainable | None = None,
        head: Head | None = None,
        activations_at: SplitPoint | None = None,
        min_crop_area: float | None = None,
        compiled: bool = False,
    ) -> None:
        self.network = network
        self.settings = settings
        self.task = task
        self.trainable = trainable or train_all_layers(network)
        self.reads_pixels = activations_at is None
        self.min_crop_area = min_crop_area
        self.is_fine_tuning = isinstance(head, ProbeHead)
        if self.is_fine_tuning:  # A small set's epoch takes less time than its checkpoint would.
            self.checkpoint_gap = 60
        self.size = network.spec.view.size
        head = head or LinearHead(network.width, task.outputs)
        self.chance_loss = math.inf if head.is_bounded else task.chance_loss
        body: nn.Module = network
        if activations_at:
            body = on_device(TopBlocks(network, activations_at), device).eval()
            # Within autocast, it would cache 16-bit copies of the weights that take no gradient.
            body.record_prefix()
        super().__init__(nn.Sequential(body, head), steps, device, compiled, settings.precision)
        optimizer = settings.choose_optimizer()
        self.optimizers = build_optimizers(
            optimizer.name,
            self.trainable.lr_multipliers,
            head,
            optimizer.learning_rate,
            optimizer.weight_decay,
            head.lr_multiplier,
        )

    def changing_weights(self) -> dict[str, torch.Tensor]:
        frozen = {name for name, p in self.model.named_parameters() if not p.requires_grad}
        return {name: v for name, v in self.model.state_dict().items() if name not in frozen}

    def start_training(self) -> None:
        self.model.train()
        for module in self.trainable.in_eval_mode:
            module.eval()

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        inputs, labels = batch[0], batch[1].long()
        with contextlib.ExitStack() as contexts:
            if self.reads_pixels:
                inputs = augment(inputs, self.size, self.settings.flip, self.min_crop_area)
                inputs, labels = self.task.vary(inputs, labels)
                # By the mean share, since all workers must agree.
                count = self.mean_share / self.passes if self.mean_share else len(inputs)
                if world_size() > 1 and count < IMAGES_PER_WORKER:
                    contexts.enter_context(WholeBatchNorm())
            if self.device.type == "cpu" and (self.is_fine_tuning or not self.reads_pixels):
                # There, the fused attention's backward pass takes a third of a step in bf16.
                contexts.enter_context(sdpa_kernel(SDPBackend.MATH))
            contexts.enter_context(autocast(self.device, self.precision))
            return self.task.loss(self.parallel(inputs), labels, inputs)

    @torch.no_grad()
    def top1(self, batches: Iterable[Batch]) -> float:
        """Return the accuracy over all workers' batches, with the first one's batch statistics."""
        self.model.eval()
        share_buffers(self.model)
        correct = seen = 0
        for images, labels in batches:
            with autocast(self.device, self.precision):
                scores = self.model(as_input(central(upload(images, self.device), self.size)))
            correct += int(np.sum(self.task.predict(scores).cpu().numpy() == labels[:, 0]))
            seen += len(labels)
        correct, seen = map(sum, zip(*all_gather((correct, seen)), strict=True))
        return 100 * correct / max(1, seen)
