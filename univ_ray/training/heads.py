"""The classifiers under which a network is trained. They are not saved with it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from univ_ray.training.losses import Task

_INVERSE_TEMPERATURE = 10.0
_PROBE_PENALTY = 2.0  # on the summed loss, as `1 / C` in scikit-learn
_PROBE_ITERATIONS = 20
_PROBE_RATE = 1e-3


class LinearHead(nn.Linear):
    """A freshly initialised linear classifier."""

    lr_multiplier = 1.0
    is_bounded = False  # whether its outputs are, so that a high loss is no sign of divergence


class CosineHead(nn.Module):
    """Scores each class by the cosine to its prototype, which starts at its mean features.

    A random head would first tear the pretrained features apart (Kumar et al., 2022).
    """

    lr_multiplier = 5.0
    is_bounded = True
    centre: Tensor
    bias: Tensor

    def __init__(self, task: Task, class_means: Tensor, centre: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.prototypes = nn.Parameter(functional.normalize(class_means - centre))
        # Most answers of a multi-label problem are no, so a yes takes a cosine above a quarter.
        multi_label = torch.tensor(task.multi_label).repeat_interleave(torch.tensor(task.classes))
        self.register_buffer("bias", torch.where(multi_label, -_INVERSE_TEMPERATURE / 4, 0.0))

    def forward(self, features: Tensor) -> Tensor:
        directions = functional.normalize(features.float() - self.centre)
        scores = _INVERSE_TEMPERATURE * directions @ functional.normalize(self.prototypes).T
        return scores.float() + self.bias


class ProbeHead(nn.Module):
    """A linear classifier of centred features of unit length, which `fit` makes a linear probe.

    Fine-tuning then starts from the frozen network's accuracy (LP-FT: Kumar et al., 2022).
    """

    is_bounded = True
    centre: Tensor

    def __init__(self, width: int, task: Task, network_rate: float) -> None:
        super().__init__()
        self.task = task
        self.lr_multiplier = _PROBE_RATE / network_rate
        self.register_buffer("centre", torch.zeros(width))
        self.weight = nn.Parameter(torch.zeros(task.outputs, width))
        self.bias = nn.Parameter(torch.zeros(task.outputs))

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(self._scale(features), self.weight, self.bias)

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Minimise the task's loss on frozen features, by L-BFGS."""
        self.centre.copy_(features.mean(0))
        scaled = self._scale(features)
        solver = torch.optim.LBFGS(
            self.parameters(), max_iter=_PROBE_ITERATIONS, line_search_fn="strong_wolfe"
        )

        def penalised_loss() -> Tensor:
            solver.zero_grad()
            outputs = functional.linear(scaled, self.weight, self.bias)
            penalty = _PROBE_PENALTY / 2 * self.weight.square().sum() / len(labels)
            loss = self.task.loss(outputs, labels, features) + penalty
            loss.backward()
            return loss

        solver.step(penalised_loss)
        solver.zero_grad()

    def _scale(self, features: Tensor) -> Tensor:
        return _INVERSE_TEMPERATURE * functional.normalize(features.float() - self.centre)


Head = LinearHead | CosineHead | ProbeHead
