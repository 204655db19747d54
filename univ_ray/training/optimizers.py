"""Optimisers and the learning-rate schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# Beside Muon, AdamW trains the classifier and the vectors at this share of Muon's rate.
_ADAMW_BESIDE_MUON = 0.25
_WARMUP = 0.1


def schedule(step: int, steps: int) -> float:
    """Return the share of the peak learning rate: a linear rise, then a linear fall to zero."""
    return min((step + 1) / (_WARMUP * steps), (steps - step) / ((1 - _WARMUP) * steps), 1.0)


def build_optimizers(
    name: str,
    body: Iterable[tuple[nn.Module, float]],
    head: nn.Module,
    rate: float = 1e-3,
    decay: float = 0.05,
    head_multiplier: float = 1.0,
) -> list[torch.optim.Optimizer]:
    """Build the optimisers. `body` pairs each module with its learning-rate multiplier.

    Each parameter group keeps its own rate as `peak_lr`.
    """
    matrices: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for module, multiplier in (*body, (head, head_multiplier)):
        for is_matrix in (True, False):
            trained = (p for p in module.parameters() if p.requires_grad)
            if params := [p for p in trained if (p.ndim > 1) == is_matrix]:
                groups = matrices if is_matrix and module is not head else others
                groups.append(
                    {
                        "params": params,
                        "peak_lr": rate * multiplier,
                        "weight_decay": decay if is_matrix else 0.0,
                    }
                )

    if name == "sgd":
        sgd = torch.optim.SGD(matrices + others, momentum=0.9, nesterov=True, fused=True)
        # Fused SGD leaves its momentum uninitialised if the gradient scaler skips the first step.
        for weight in (weight for group in sgd.param_groups for weight in group["params"]):
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return [sgd]
    if name == "adamw":
        return [torch.optim.AdamW(matrices + others, fused=True)]
    for group in others:
        group["peak_lr"] *= _ADAMW_BESIDE_MUON
    return [Muon(matrices), torch.optim.AdamW(others, fused=True)]


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made nearly orthogonal (Jordan et al., 2024).

    `torch.optim.Muon` takes no convolution kernels, and computes in bf16, which many CPUs emulate.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "momentum": 0.85})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["average"] = torch.zeros_like(weight)
                state["average"].lerp_(weight.grad, 1 - group["momentum"])
                update = weight.grad.lerp(state["average"], group["momentum"]).flatten(1)
                gain = max(1, update.shape[0] / update.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonalize(update).reshape(weight.shape), alpha=group["lr"] * gain)


def orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    """Take three Newton-Schulz steps, which push every singular value towards one."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
