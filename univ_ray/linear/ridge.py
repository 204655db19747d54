"""Exact cross-validation of kernel ridge regression: a quick judge of features, and of their parts.

One matrix inverse gives every row's score as if the row, or its fold, had been left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from univ_ray.linear.base import default_scorer

_PENALTIES = (0.1, 0.3, 1.0, 3.0)
_SHARPNESSES = np.logspace(0.3, 1.9, 17).tolist()
_FOLDS = 10
_STEPS, _RATE = 12, 0.5
_LEAST_WEIGHT = 0.02  # of a part that is kept


@dataclass(frozen=True)
class Judgement:
    losses: np.ndarray  # of each judged row
    score: float  # accuracy or mAP, in percent
    penalty: float
    sharpness: float


def kernel_of(features: Tensor) -> tuple[Tensor, float]:
    """Give the centred rows' inner products, scaled to a mean square of one, and the scale."""
    centred = features - features.mean(0)
    scale = float(centred.square().sum(1).mean().sqrt()) or 1.0
    return (centred / scale) @ (centred / scale).T, scale


class Judge:
    """Rates kernels by the log loss of left-out rows. `groups` are left out whole."""

    def __init__(
        self, truth: np.ndarray, classes: int, groups: np.ndarray | None, device: str = "cpu"
    ) -> None:
        self.truth = truth
        labels = torch.as_tensor(truth, device=device)
        self.multi_label = truth.ndim == 2
        wanted = labels == 1 if self.multi_label else functional.one_hot(labels, classes)
        self.wanted = wanted.float()
        self.counted = (labels >= 0).float()
        self.folds: list[Tensor] = []
        if groups is not None:
            homes = np.unique(groups, return_inverse=True)[1] % _FOLDS
            members = (np.flatnonzero(homes == fold) for fold in np.unique(homes))
            self.folds = [torch.as_tensor(rows, device=device) for rows in members]

    def left_out_scores(self, kernel: Tensor, penalty: Tensor | float) -> Tensor:
        """Give each row's scores from a ridge regression on the other rows, or the other folds."""
        identity = torch.eye(len(kernel), device=kernel.device)
        inverse = torch.linalg.inv(kernel + 1 + penalty * identity)  # The 1 is the intercept.
        duals = inverse @ self.wanted
        if not self.folds:
            return self.wanted - duals / inverse.diagonal()[:, None]
        errors = [torch.linalg.solve(inverse[rows][:, rows], duals[rows]) for rows in self.folds]
        return self.wanted - torch.cat(errors)[torch.cat(self.folds).argsort()]

    @torch.no_grad()
    def judge(self, kernel: Tensor, rows: np.ndarray) -> Judgement:
        """Rate a kernel on the masked rows, at the penalty and the sharpness that suit it best."""
        mask = torch.as_tensor(rows, device=kernel.device)
        scores = {penalty: self.left_out_scores(kernel, penalty) for penalty in _PENALTIES}
        _, penalty, sharpness = min(
            (float(self._losses(own, sharpness)[mask].mean()), penalty, sharpness)
            for penalty, own in scores.items()
            for sharpness in _SHARPNESSES
        )
        best = scores[penalty]
        score = 100 * default_scorer(self.truth[rows])(best[mask].cpu().numpy())
        losses = self._losses(best, sharpness)[mask].cpu().numpy()
        return Judgement(losses, score, penalty, sharpness)

    def weigh(self, kernels: Sequence[Tensor], start: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Find weights that sum to one, by gradient descent on the masked rows' loss."""
        if len(kernels) == 1:
            return np.ones(1)
        stacked = torch.stack(list(kernels))
        mask = torch.as_tensor(rows, device=stacked.device)
        logits = stacked.new_tensor(np.log(start / start.sum()).tolist())
        first = self.judge(torch.tensordot(logits.exp(), stacked, 1), rows)
        tempers = stacked.new_tensor([first.penalty, first.sharpness]).log()
        groups: list[dict[str, Any]] = [
            {"params": [logits]},
            {"params": [tempers], "lr": _RATE / 5},
        ]
        with torch.enable_grad():
            logits.requires_grad_()
            tempers.requires_grad_()
            optimizer = torch.optim.Adam(groups, _RATE, (0.7, 0.9))
            for _ in range(_STEPS):
                penalty, sharpness = tempers.exp()
                kernel = torch.tensordot(logits.softmax(0), stacked, 1)
                optimizer.zero_grad()
                losses = self._losses(self.left_out_scores(kernel, penalty), sharpness)
                losses[mask].mean().backward()
                optimizer.step()
        weights = logits.detach().softmax(0).cpu().numpy().astype(float)
        weights[weights < min(_LEAST_WEIGHT, weights.max())] = 0
        return weights / weights.sum()

    def _losses(self, scores: Tensor, sharpness: Tensor | float) -> Tensor:
        if not self.multi_label:
            return -((scores * sharpness).log_softmax(1) * self.wanted).sum(1)
        logits = (scores - 0.5) * sharpness
        losses = functional.binary_cross_entropy_with_logits(logits, self.wanted, reduction="none")
        return (losses * self.counted).sum(1)
