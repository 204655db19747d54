"""Tuning the top of a network on its trunk's stored output. It needs only torch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from univ_ray.models.devices import autocast, on_device
from univ_ray.models.trunk import Top
from univ_ray.training.optimizers import build_optimizers
from univ_ray.training.problems import Labelling
from univ_ray.training.settings import TopSettings
from univ_ray.training.trainer import Trainer

_SHARPNESS = 10.0
_HEAD_RATE = 5.0  # times the top's


class CosineHead(nn.Module):
    """Scores classes by the angle to a prototype, which starts as the class's mean features.

    A random head would first tear the pretrained features apart (Kumar et al., 2022).
    """

    centre: Tensor

    def __init__(self, means: Tensor, centre: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.prototypes = nn.Parameter(functional.normalize(means - centre))

    def forward(self, features: Tensor) -> Tensor:
        directions = functional.normalize(features.float() - self.centre)
        return _SHARPNESS * directions @ functional.normalize(self.prototypes).T


class TopTrainer(Trainer):
    """Trains a top under a head. Labels are rows x classes: 1, 0, and -1 for "does not count"."""

    def __init__(
        self,
        top: Top,
        head: CosineHead,
        problems: Sequence[Labelling],
        settings: TopSettings,
        steps: int,
        device: torch.device,
        precision: str = "auto",
    ) -> None:
        self.problems = problems
        tuned = on_device(top, device).eval().weights()
        top.requires_grad_(False)
        for weight in tuned:
            weight.requires_grad_()
        super().__init__(nn.Sequential(top, head), steps, device, precision=precision)
        rate = settings.learning_rate * _HEAD_RATE
        self.optimizers = build_optimizers("adamw", [(top, 1 / _HEAD_RATE)], head, rate, 0.0)

    def changing_weights(self) -> dict[str, Tensor]:
        return {name: one for name, one in self.model.named_parameters() if one.requires_grad}

    def start_training(self) -> None:
        """Leave batch normalisation at the download's statistics, which the mixed weights share."""
        self.model.eval()

    def loss(self, *batch: Tensor) -> Tensor:
        maps, labels = batch
        # On a CPU, the fused attention's backward pass takes a third of a step in bf16.
        plain = sdpa_kernel(SDPBackend.MATH) if self.device.type == "cpu" else nullcontext()
        with autocast(self.device, self.precision), plain:
            scores = self.parallel(maps).float()
        sizes = [problem.classes for problem in self.problems]
        parts = zip(self.problems, scores.split(sizes, 1), labels.split(sizes, 1), strict=True)
        return torch.stack([_loss(*part) for part in parts]).sum() / len(labels)


def _loss(problem: Labelling, scores: Tensor, labels: Tensor) -> Tensor:
    """Sum the loss of a batch. Rows of other sources are all -1, and add nothing."""
    truth = (labels == 1).float()
    if not problem.multi_label:
        return -(scores.log_softmax(1) * truth).sum()
    logits = scores - _SHARPNESS / 4
    losses = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    return (losses * (labels >= 0)).sum()
