"""What a network is asked to learn. Labels have a column for each source problem."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from univ_ray.models.network import Network
from univ_ray.training import variations
from univ_ray.training.parallel import batch_moments
from univ_ray.training.settings import VARIATIONS, Loss

_LABEL_WEIGHT = 0.02


class Task:
    """The sum of a softmax loss for each problem. The first problem's accuracy is reported."""

    def __init__(
        self, classes: Sequence[int], smoothing: float, variation: str | None = None
    ) -> None:
        self.poses = VARIATIONS[variation] if variation else 1
        self.classes = [self.poses * count for count in classes]
        self.outputs = sum(self.classes)
        self.smoothing = smoothing
        self.variation = variation

    def pose(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the variation, as the last step of augmentation."""
        if not self.variation:
            return inputs, labels
        inputs, poses = getattr(variations, self.variation)(inputs)
        return inputs, self.poses * labels + poses[:, None]

    def loss(self, outputs: Tensor, labels: Tensor, inputs: Tensor) -> Tensor:
        pairs = zip(outputs.split(self.classes, dim=1), labels.T, strict=True)
        losses = [functional.cross_entropy(*pair, label_smoothing=self.smoothing) for pair in pairs]
        return torch.stack(losses).sum()

    def guess(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.classes[0] : self.poses].argmax(1)


class MultiLabel(Task):
    """One sigmoid layer over the labels of all the problems."""

    def loss(self, outputs: Tensor, labels: Tensor, inputs: Tensor) -> Tensor:
        truth = torch.cat(list(map(functional.one_hot, labels.T, self.classes)), dim=1)
        # Each output starts at its prior, so that the first steps are not spent on saying no.
        odds = torch.cat([outputs.new_full([count], max(1, count - 1)) for count in self.classes])
        logits = outputs.float() - odds.float().log()
        return functional.binary_cross_entropy_with_logits(logits, truth.float()) * self.outputs


class Distillation(Task):
    """Beside the labels, a linear head for each teacher predicts its standardised features."""

    def __init__(
        self, classes: Sequence[int], smoothing: float, teachers: Sequence[Network]
    ) -> None:
        super().__init__(classes, smoothing)
        self.teachers = teachers
        self.outputs += sum(teacher.width for teacher in self.teachers)

    def loss(self, outputs: Tensor, labels: Tensor, inputs: Tensor) -> Tensor:
        own, *heads = outputs.split([sum(self.classes), *(t.width for t in self.teachers)], dim=1)
        errors = []
        for teacher, head in zip(self.teachers, heads, strict=True):
            with torch.no_grad():
                features = teacher(inputs).float()
                # By the batch's statistics. The floor keeps nearly dead units from becoming noise.
                variance, mean = batch_moments(features, [0])
                features = (features - mean) / (variance + 0.1 * variance.mean() + 1e-12).sqrt()
            errors.append(functional.mse_loss(head.float(), features))
        return torch.stack(errors).mean() + _LABEL_WEIGHT * super().loss(own, labels, inputs)


LOSSES: dict[Loss, type[Task]] = {"softmax": Task, "sigmoid": MultiLabel}
