"""Training an image network on its task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from univ_ray.data.images import central
from univ_ray.data.shards import Batch
from univ_ray.networks.augment import augment
from univ_ray.networks.devices import as_input, autocast, upload
from univ_ray.networks.loop import Loop
from univ_ray.networks.network import Network
from univ_ray.networks.optimizers import build_optimizers
from univ_ray.networks.parallel import WholeBatchNorm, world_size
from univ_ray.networks.tasks import Task
from univ_ray.settings import IMAGES_PER_WORKER, TrainSettings


@dataclass(frozen=True)
class Validation:
    top1: float
    images: int


class Learner(Loop):
    """A network with a linear head for its task.

    What was trained before learns at `kept_rate` times the rate of the rest: FSFT's alpha. That
    is the backbone and, in a network that has grown, the old neck.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        settings: TrainSettings,
        steps: int,
        device: torch.device,
        kept_rate: float = 1.0,
        compiled: bool = False,
    ) -> None:
        self.network, self.settings, self.task = network, settings, task
        self.frozen, self.size = kept_rate == 0, network.spec.view.size
        self.kept = nn.ModuleList([network.backbone, *([network.neck] if network.grown else [])])
        self.kept.requires_grad_(not self.frozen)
        head = nn.Linear(network.width, task.outputs)
        super().__init__(nn.Sequential(network, head), steps, device, compiled, settings.precision)
        body = [(self.kept, kept_rate), (network.grown or network.neck, 1.0)]
        name = settings.optimizer or ("muon" if settings.backbone == "small" else "adamw")
        self.optimizers = build_optimizers(
            name, body, head, settings.learning_rate, settings.weight_decay
        )

    def start_training(self) -> None:
        self.model.train()
        self.kept.train(not self.frozen)

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        images, labels = batch
        inputs, truth = self.task.pose(augment(images, self.size, self.settings.flip), labels)
        too_few = world_size() > 1 and len(images) < IMAGES_PER_WORKER
        statistics = WholeBatchNorm() if too_few else contextlib.nullcontext()
        with autocast(self.device, self.precision), statistics:
            return self.task.loss(self.parallel(inputs), truth, inputs)

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Validation:
        self.model.eval()
        correct = seen = 0
        for images, labels in batches:
            with autocast(self.device, self.precision):
                scores = self.model(as_input(central(upload(images, self.device), self.size)))
            correct += int(np.sum(self.task.guess(scores).cpu().numpy() == labels[:, 0]))
            seen += len(labels)
        return Validation(100 * correct / max(1, seen), seen)
