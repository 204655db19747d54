"""All of a problem's linear classifiers at once, by preconditioned conjugate gradients.

It minimises `lam / 2 * |W|^2 + mean loss`, with an intercept that is not penalised. An iteration
is two matrix products for all classes together; the line search needs none. Shapes: n rows,
d features, C classes.
"""

from typing import Protocol

import torch
from torch import Tensor

_MAX_ITERATIONS = 1000
_NEGLIGIBLE = 1e-6  # of the largest variance: below it, float32 holds rounding errors


class Loss(Protocol):
    """A sum over rows, as a function of the n x C scores."""

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient and the diagonal of the Hessian."""

    def total(self, per_class: Tensor) -> Tensor:
        """Add up over the classes that must take their steps together."""

    def along(self, scores: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first and second derivative in the direction `move`."""


class SquaredHinge:
    """One-vs-rest SVMs. `signs` is +1 or -1, or 0 where a row does not count for a class."""

    def __init__(self, signs: Tensor) -> None:
        self.signs = signs

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        gradient = self._excess(scores).mul_(2)
        return gradient, gradient.sign().abs_().mul_(2)

    def total(self, per_class: Tensor) -> Tensor:
        return per_class

    def along(self, scores: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        # All in one matrix: a fresh one costs more in page faults than these passes do.
        terms = self._excess(scores).mul_(move)
        return 2 * terms.sum(0), 2 * terms.ne_(0).mul_(move).mul_(move).sum(0)

    def _excess(self, scores: Tensor) -> Tensor:
        return (self.signs * scores).sub_(1).clamp_(max=0).mul_(self.signs)


class Logistic(SquaredHinge):
    """One-vs-rest logistic regression, for multi-label problems."""

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        wrong = torch.sigmoid(-self.signs * scores)
        return -self.signs * wrong, wrong * (1 - wrong) * self.signs.abs()

    def along(self, scores: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        gradient, curvature = self.derivatives(scores)
        return gradient.mul_(move).sum(0), curvature.mul_(move).mul_(move).sum(0)


class Softmax:
    def __init__(self, signs: Tensor) -> None:
        self.truth = signs.clamp(min=0)

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        chances = scores.softmax(1)
        return chances - self.truth, chances * (1 - chances)

    def total(self, per_class: Tensor) -> Tensor:
        return per_class.sum().expand_as(per_class)

    def along(self, scores: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        chances = scores.softmax(1)
        centred = move - (chances * move).sum(1, keepdim=True)
        slope, bend = (chances - self.truth) * move, chances * centred**2
        return self.total(slope.sum(0)), self.total(bend.sum(0))


def spectrum(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Compute rising eigenvalues and their vectors. It changes `gram`.

    LAPACK fails to converge where many features are constant. A shift keeps the vectors.
    """
    shift = _NEGLIGIBLE * gram.diagonal().max()
    gram.diagonal().add_(shift)
    values, vectors = torch.linalg.eigh(gram)
    return values - shift, vectors


class Design:
    """Features centred, scaled to a mean squared norm of one, and turned to their principal axes.

    The penalty does not notice the turn, and along those axes a diagonal preconditioner is good.
    """

    def __init__(self, features: Tensor) -> None:
        self.mean = features.mean(0)
        centred = features - self.mean
        peak = float(centred.abs().max()) or 1.0  # so that squares neither overflow nor vanish
        self.scale = peak * float(centred.div_(peak).square().sum(1).mean().sqrt()) or 1.0
        centred.mul_(peak / self.scale)
        rows, width = centred.shape
        if rows >= width:
            self.axes = spectrum(centred.T @ centred)[1]
        else:  # The solution lies in the span of the rows. An SVD would take five times as long.
            values, vectors = spectrum(centred @ centred.T)
            kept = values > _NEGLIGIBLE * values[-1]
            self.axes = centred.T @ (vectors[:, kept] / values[kept].sqrt())
        self.rows = self.project(features)
        self.variances = self.rows.square().mean(0)

    def project(self, features: Tensor) -> Tensor:
        """Map features to the solver's coordinates, with a last column of ones (the intercept)."""
        turned = (features - self.mean).div_(self.scale) @ self.axes
        return torch.cat([turned, turned.new_ones(len(turned), 1)], dim=1)

    def unproject(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return coefficients, d x C, and intercepts for the features as they were given."""
        coefficients = self.axes @ weights[:-1] / self.scale
        return coefficients, weights[-1] - self.mean @ coefficients


def solve(
    rows: Tensor, variances: Tensor, loss: Loss, lam: float, start: Tensor, tolerance: float
) -> Tensor:
    """Find the weights, (d + 1) x C. Stop when a step moves the scores by less than `tolerance`."""
    count = len(rows)
    penalty = torch.full_like(variances, lam * count)[:, None]
    penalty[-1] = 0
    weights = start.clone()
    scores = rows @ start
    direction = torch.zeros_like(weights)
    previous = torch.zeros_like(weights)
    previous_size = torch.full_like(weights[0], torch.inf)

    for _ in range(_MAX_ITERATIONS):
        slopes, curvature = loss.derivatives(scores)
        gradient = rows.T @ slopes + penalty * weights
        scaled = gradient / (penalty + variances[:, None] * curvature.sum(0).clamp_(min=1e-2))
        del slopes, curvature  # so that their memory serves the line search
        # Polak-Ribiere, restarting where it would turn negative.
        keep = loss.total((scaled * (gradient - previous)).sum(0)) / previous_size
        direction = keep.clamp_(min=0) * direction - scaled
        previous = gradient
        previous_size = loss.total((scaled * gradient).sum(0)) + 1e-30

        move = rows @ direction
        step = _line_search(loss, scores, move, weights, direction, penalty)
        weights.addcmul_(direction, step)
        scores += move.mul_(step)
        if float(move.square_().mean().sqrt()) < tolerance:
            break
    return weights


def _line_search(
    loss: Loss, scores: Tensor, move: Tensor, weights: Tensor, direction: Tensor, penalty: Tensor
) -> Tensor:
    """A step for each class: Newton's method on the slope, kept inside a shrinking bracket."""
    base_slope = loss.total((penalty * weights * direction).sum(0))
    base_bend = loss.total((penalty * direction**2).sum(0)) + 1e-30
    step = low = torch.zeros_like(base_slope)
    high = torch.full_like(step, torch.inf)
    for _ in range(10):
        slope, bend = loss.along(torch.addcmul(scores, move, step), move)
        slope = slope + base_slope + step * base_bend
        low, high = torch.where(slope <= 0, step, low), torch.where(slope > 0, step, high)
        newton = step - slope / (bend + base_bend)
        inside = (newton >= low) & (newton <= high)
        step, before = torch.where(inside, newton, (low + high) / 2), step
        if bool(((step - before).abs() <= 0.25 * step + 1e-3).all()):
            break
    return step
