"""The probe's losses: sums over rows, as functions of the scores, rows x classes.

`signs` is +1 or -1, or 0 where a row does not count for a class.
"""

import torch
from torch import Tensor


class Loss:
    """A loss in which each class stands alone."""

    couples_classes = False

    def __init__(self, signs: Tensor) -> None:
        self.signs = signs

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient and the diagonal of the Hessian."""
        raise NotImplementedError

    def along(self, derivatives: tuple[Tensor, Tensor], move: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's first and second derivative in the direction `move`.

        It writes over `derivatives`: a fresh matrix costs more in page faults than a pass does.
        """
        gradient, curvature = derivatives
        return gradient.mul_(move).sum(0), curvature.mul_(move).mul_(move).sum(0)


class SquaredHinge(Loss):
    """One-vs-rest SVMs."""

    def __init__(self, signs: Tensor) -> None:
        self.least = torch.where(signs > 0, 1.0, -torch.inf)
        self.most = torch.where(signs < 0, -1.0, torch.inf)

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        gradient = scores.clamp(self.least, self.most).sub_(scores).mul_(-2)
        return gradient, torch.ne(gradient, 0, out=torch.empty_like(scores)).mul_(2)


class Logistic(Loss):
    """One-vs-rest logistic regression, for multi-label problems."""

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        wrong = torch.sigmoid(-self.signs * scores)
        return -self.signs * wrong, wrong * (1 - wrong) * self.signs.abs()


class Softmax(Loss):
    couples_classes = True

    def __init__(self, signs: Tensor) -> None:
        self.truth = signs.clamp_(min=0)

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        chances = scores.softmax(1)
        return chances - self.truth, chances.addcmul_(chances, chances, value=-1)

    def along(self, derivatives: tuple[Tensor, Tensor], move: Tensor) -> tuple[Tensor, Tensor]:
        gradient, _ = derivatives
        chances = gradient + self.truth
        centred = move - (chances * move).sum(1, keepdim=True)
        return gradient.mul_(move).sum(0), centred.square_().mul_(chances).sum(0)
