"""What a network is asked to learn: the losses."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from univ_ray.models.network import Network
from univ_ray.training import variations
from univ_ray.training.parallel import batch_moments
from univ_ray.training.settings import VARIATIONS, Loss

_DISTILLATION_LABEL_WEIGHT = 0.02


class Task:
    """The sum of each problem's cross-entropy: softmax, or sigmoid if it is multi-label.

    `classes` and `multi_label` have an entry for each problem. Labels are as `LabelEncoder` gives
    them, and a negative one is ignored. The first problem's accuracy is reported.
    """

    def __init__(
        self,
        classes: Sequence[int],
        smoothing: float,
        variation: str | None = None,
        multi_label: Sequence[bool] = (),
    ) -> None:
        self.poses = VARIATIONS[variation] if variation else 1
        self.classes = [self.poses * count for count in classes]
        self.multi_label = list(multi_label) or [False] * len(classes)
        self.outputs = sum(self.classes)
        self.smoothing = smoothing
        self.variation = variation

    @property
    def chance_loss(self) -> float:
        """About the loss of an untrained network."""
        pairs = zip(self.classes, self.multi_label, strict=True)
        return sum(count if multi_label else 1 + math.log(count) for count, multi_label in pairs)

    def vary(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the variation to images and their single labels, as the last augmentation."""
        if not self.variation:
            return inputs, labels
        inputs, poses = getattr(variations, self.variation)(inputs)
        return inputs, torch.where(labels < 0, labels, self.poses * labels + poses[:, None])

    def loss(self, outputs: Tensor, labels: Tensor, inputs: Tensor) -> Tensor:
        pairs = zip(self.classes, self.multi_label, strict=True)
        columns = [count if multi_label else 1 for count, multi_label in pairs]
        blocks = outputs.float().split(self.classes, 1), labels.split(columns, 1), self.multi_label
        losses = [self._summed_loss(*problem) for problem in zip(*blocks, strict=True)]
        return torch.stack(losses).sum() / len(labels)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.classes[0] : self.poses].argmax(1)

    def _summed_loss(self, logits: Tensor, labels: Tensor, multi_label: bool) -> Tensor:
        if multi_label:
            return functional.binary_cross_entropy_with_logits(
                logits, (labels == 1).float(), weight=(labels >= 0).float(), reduction="sum"
            )
        return functional.cross_entropy(
            logits, labels[:, 0], ignore_index=-1, reduction="sum", label_smoothing=self.smoothing
        )


class JointSigmoid(Task):
    """One sigmoid layer over the classes of all problems, which are single-label on one set."""

    def loss(self, outputs: Tensor, labels: Tensor, inputs: Tensor) -> Tensor:
        y_true = torch.cat(list(map(functional.one_hot, labels.T, self.classes)), dim=1)
        # Each output starts at its prior, so that the first steps are not spent on saying no.
        odds = torch.cat([outputs.new_full([count], max(1, count - 1)) for count in self.classes])
        logits = outputs.float() - odds.float().log()
        return functional.binary_cross_entropy_with_logits(logits, y_true.float()) * self.outputs


class Distillation(Task):
    """Beside the labels, a linear head for each teacher predicts its standardised features."""

    def __init__(
        self,
        classes: Sequence[int],
        smoothing: float,
        teachers: Sequence[Network],
        multi_label: Sequence[bool] = (),
    ) -> None:
        super().__init__(classes, smoothing, multi_label=multi_label)
        self.teachers = teachers
        self.outputs += sum(teacher.width for teacher in self.teachers)

    def loss(self, outputs: Tensor, labels: Tensor, inputs: Tensor) -> Tensor:
        widths = [sum(self.classes), *(teacher.width for teacher in self.teachers)]
        logits, *predictions = outputs.split(widths, dim=1)
        errors = []
        for teacher, predicted in zip(self.teachers, predictions, strict=True):
            with torch.no_grad():
                features = teacher(inputs).float()
                # By the batch's statistics. The floor keeps nearly dead units from becoming noise.
                variance, mean = batch_moments(features, [0])
                features = (features - mean) / (variance + 0.1 * variance.mean() + 1e-12).sqrt()
            errors.append(functional.mse_loss(predicted.float(), features))
        label_loss = super().loss(logits, labels, inputs)
        return torch.stack(errors).mean() + _DISTILLATION_LABEL_WEIGHT * label_loss


class Imitation(Task):
    """Beside any labels, it regresses the principal components of a teacher's features.

    They are the last `count` columns of the labels, in integers of which `unit` make one, and were
    computed on the plain images. A `teacher` computes them anew, on the augmented ones.
    """

    def __init__(
        self,
        classes: Sequence[int],
        smoothing: float,
        multi_label: Sequence[bool],
        count: int,
        unit: int,
        teacher: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(classes, smoothing, multi_label=multi_label)
        self.count, self.unit, self.teacher = count, unit, teacher
        self.outputs += count

    def loss(self, outputs: Tensor, labels: Tensor, inputs: Tensor) -> Tensor:
        wanted = labels[:, -self.count :] / self.unit
        if self.teacher and inputs.ndim == 4:  # The head's first fit is on features.
            with torch.no_grad():
                wanted = self.teacher(inputs).float()
        loss = functional.mse_loss(outputs[:, -self.count :].float(), wanted)
        if not self.classes:
            return loss
        return loss + super().loss(outputs[:, : -self.count], labels[:, : -self.count], inputs)


LOSSES: dict[Loss, type[Task]] = {"softmax": Task, "sigmoid": JointSigmoid}
