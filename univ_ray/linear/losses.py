"""The probe's losses: sums over rows, as functions of the scores, rows x classes.

`signs` has the same shape: +1 for a positive, -1 for a negative, and 0 for an ignored label.
"""

import torch
from torch import Tensor


class Loss:
    """The base of the losses. Unless `couples_classes`, each class is a problem of its own."""

    couples_classes = False

    def __init__(self, signs: Tensor) -> None:
        self.signs = signs

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient and the diagonal of the Hessian."""
        raise NotImplementedError

    def directional_derivatives(
        self, derivatives: tuple[Tensor, Tensor], move: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each class's first and second derivative in the direction `move`.

        It overwrites `derivatives`, since allocating a matrix costs more than the arithmetic.
        """
        gradient, curvature = derivatives
        return gradient.mul_(move).sum(0), curvature.mul_(move).mul_(move).sum(0)


class SquaredHinge(Loss):
    """One-vs-rest SVMs."""

    def __init__(self, signs: Tensor) -> None:
        self.lower = torch.where(signs > 0, 1.0, -torch.inf)
        self.upper = torch.where(signs < 0, -1.0, torch.inf)

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        gradient = scores.clamp(self.lower, self.upper).sub_(scores).mul_(-2)
        return gradient, torch.ne(gradient, 0, out=torch.empty_like(scores)).mul_(2)


class Logistic(Loss):
    """One-vs-rest logistic regression, for multi-label problems."""

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        wrong = torch.sigmoid(-self.signs * scores)
        return -self.signs * wrong, wrong * (1 - wrong) * self.signs.abs()


class Weighted(Loss):
    """Another loss, with a weight for each row: rows x 1."""

    def __init__(self, loss: Loss, weights: Tensor) -> None:
        self.loss = loss
        self.weights = weights

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        self.unweighted = gradient, curvature = self.loss.derivatives(scores)
        return gradient * self.weights, curvature * self.weights

    def directional_derivatives(
        self, derivatives: tuple[Tensor, Tensor], move: Tensor
    ) -> tuple[Tensor, Tensor]:
        # The second derivative is quadratic in each row's move, so a root of its weight serves.
        _, curvature = self.loss.directional_derivatives(
            self.unweighted, move * self.weights.sqrt()
        )
        return derivatives[0].mul_(move).sum(0), curvature


class Softmax(Loss):
    """Multinomial logistic regression."""

    couples_classes = True

    def __init__(self, signs: Tensor) -> None:
        self.one_hot = signs.clamp_(min=0)

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = scores.softmax(1)
        return probabilities - self.one_hot, probabilities.addcmul_(
            probabilities, probabilities, value=-1
        )

    def directional_derivatives(
        self, derivatives: tuple[Tensor, Tensor], move: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradient, _ = derivatives
        probabilities = gradient + self.one_hot
        centred = move - (probabilities * move).sum(1, keepdim=True)
        return gradient.mul_(move).sum(0), centred.square_().mul_(probabilities).sum(0)
