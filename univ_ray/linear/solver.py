"""All of a problem's linear classifiers at once, by preconditioned conjugate gradients.

It minimises `lam / 2 * |W|^2 + mean loss`, with an intercept that is not penalised. An iteration
is two matrix products for a block of classes; the line search needs none. Shapes: n rows,
d features, C classes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from univ_ray.linear.losses import Logistic, Loss, Softmax, SquaredHinge
from univ_ray.linear.objectives import signs_of

_MAX_ITERATIONS = 1000
_NEGLIGIBLE = 1e-6  # of the largest variance: below it, float32 holds rounding errors
_BLOCK = 2**21  # numbers in a matrix of scores, of which about seven live at once
_BLOCK_SHARE = 1 / 32  # of the features, if that is more: a narrow product waits for memory


@dataclass(frozen=True)
class Problem:
    """Rows in a `Design`'s coordinates, and their classes or their multi-label matrix."""

    rows: Tensor
    variances: Tensor
    truth: Tensor
    classes: int
    loss: str

    @property
    def kind(self) -> type[Loss]:
        logistic = Logistic if self.truth.ndim == 2 else Softmax
        return SquaredHinge if self.loss == "squared_hinge" else logistic

    def of(self, rows: Tensor | slice) -> "Problem":
        return replace(self, rows=self.rows[rows], truth=self.truth[rows])

    def loss_of(self, classes: range) -> Loss:
        return self.kind(signs_of(self.truth, classes))

    def zeros(self) -> Tensor:
        return self.rows.new_zeros(self.rows.shape[1], self.classes)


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
    Its `rows` are the only copy that it makes of many features; they are in the given `order`.
    """

    def __init__(self, features: Tensor, order: Tensor | None = None) -> None:
        count, width = features.shape
        step = max(1, _BLOCK // width)
        self.mean = features.mean(0)

        def centred(scale: float) -> Iterator[Tensor]:
            return ((block - self.mean).div_(scale) for block in features.split(step))

        # So that squares neither overflow nor vanish.
        peak = max(float(block.abs_().max()) for block in centred(1)) or 1.0
        squares = sum(float(block.square_().sum()) for block in centred(peak))
        self.scale = peak * (squares / count) ** 0.5 or 1.0
        if count >= width:
            gram = features.new_zeros(width, width)
            for block in centred(self.scale):
                gram.addmm_(block.T, block)
            self.axes = spectrum(gram)[1]
        else:  # The solution lies in the span of the rows. An SVD would take five times as long.
            whole = torch.cat(list(centred(self.scale)))
            values, vectors = spectrum(whole @ whole.T)
            kept = values > _NEGLIGIBLE * values[-1]
            self.axes = whole.T @ (vectors[:, kept] / values[kept].sqrt())
        self.rows = features.new_empty(count, self.axes.shape[1] + 1)
        self.variances = features.new_zeros(self.rows.shape[1])
        order = torch.arange(count, device=features.device) if order is None else order
        for block, own in zip(self.rows.split(step), order.split(step), strict=True):
            block.copy_(self.project(features[own]))
            self.variances += block.square().sum(0) / count

    def project(self, features: Tensor) -> Tensor:
        """Map features to the solver's coordinates, with a last column of ones (the intercept)."""
        turned = (features - self.mean).div_(self.scale) @ self.axes
        return torch.cat([turned, turned.new_ones(len(turned), 1)], dim=1)

    def unproject(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return coefficients, d x C, and intercepts for the features as they were given."""
        coefficients = self.axes @ weights[:-1] / self.scale
        return coefficients, weights[-1] - self.mean @ coefficients


def solve(problem: Problem, lam: float, start: Tensor, tolerance: float) -> Tensor:
    """Find the weights, (d + 1) x C. Stop when a step moves the scores by less than `tolerance`."""
    room = max(_BLOCK, int(_BLOCK_SHARE * problem.rows.numel()))
    blocks = -(-len(problem.rows) * problem.classes // room)
    if problem.kind.couples_classes and blocks > 1:
        scores = _RecomputedScores(problem, start, max(1, room // problem.classes))
        return _descend(problem, scores, lam, start, tolerance)
    step = -(-problem.classes // blocks)
    found = []
    for first, own in zip(range(0, problem.classes, step), start.split(step, 1), strict=True):
        classes = range(first, first + own.shape[1])
        found.append(_descend(problem, _Scores(problem, classes, own), lam, own, tolerance))
    return torch.cat(found, 1)


class _Scores:
    """The scores of some classes, kept while the weights move."""

    def __init__(self, problem: Problem, classes: range, weights: Tensor) -> None:
        self.rows = problem.rows
        self.loss = problem.loss_of(classes)
        self.scores = self.rows @ weights

    def gradient(self) -> tuple[Tensor, Tensor]:
        """Return the loss's gradient by the weights, and each class's summed curvature."""
        self.derivatives = slopes, curvature = self.loss.derivatives(self.scores)
        return self.rows.T @ slopes, curvature.sum(0)

    def aim(self, direction: Tensor) -> None:
        self.move = self.rows @ direction

    def along(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first and second derivative, so far along the direction."""
        # The first look is at a step of zero, where `gradient` has just been.
        known = vars(self).pop("derivatives", None)
        found = known or self.loss.derivatives(torch.addcmul(self.scores, self.move, step))
        return self.loss.along(found, self.move)

    def advance(self, step: Tensor) -> float:
        """Take the step, and return the root mean square of what it did to the scores."""
        self.scores += self.move.mul_(step)
        return float(self.move.norm()) / self.move.numel() ** 0.5


class _RecomputedScores:
    """The same for a softmax whose scores are too many to keep: a block of rows at a time."""

    def __init__(self, problem: Problem, weights: Tensor, rows: int) -> None:
        starts = range(0, len(problem.rows), rows)
        self.parts = [problem.of(slice(start, start + rows)) for start in starts]
        self.variances = problem.variances
        self.weights = weights

    def gradient(self) -> tuple[Tensor, Tensor]:
        return _summed(block.gradient() for block in self._blocks())

    def aim(self, direction: Tensor) -> None:
        self.direction = direction

    def along(self, step: Tensor) -> tuple[Tensor, Tensor]:
        def of(block: _Scores) -> tuple[Tensor, Tensor]:
            block.aim(self.direction)
            return block.along(step)

        return _summed(map(of, self._blocks()))

    def advance(self, step: Tensor) -> float:
        change = self.direction * step
        self.weights = self.weights + change
        return float((self.variances @ change.square()).mean().sqrt())  # The axes are orthogonal.

    def _blocks(self) -> Iterator[_Scores]:
        return (_Scores(part, range(part.classes), self.weights) for part in self.parts)


def _summed(pairs: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    first, second = next(pairs)
    for one, other in pairs:
        first += one
        second += other
    return first, second


def _descend(
    problem: Problem,
    scores: _Scores | _RecomputedScores,
    lam: float,
    start: Tensor,
    tolerance: float,
) -> Tensor:
    def total(per_class: Tensor) -> Tensor:
        """Add up over the classes that must take their steps together."""
        return per_class.sum().expand_as(per_class) if problem.kind.couples_classes else per_class

    def derivatives(step: Tensor) -> tuple[Tensor, Tensor]:
        slope, bend = scores.along(step)
        slope += (penalty * torch.addcmul(weights, direction, step) * direction).sum(0)
        return total(slope), total(bend + (penalty * direction**2).sum(0)) + 1e-30

    variances = problem.variances[:, None]
    penalty = torch.full_like(variances, lam * len(problem.rows))
    penalty[-1] = 0
    weights = start.clone()
    direction = torch.zeros_like(weights)
    previous = torch.zeros_like(weights)
    previous_size = torch.full_like(weights[0], torch.inf)

    for _ in range(_MAX_ITERATIONS):
        gradient, curvature = scores.gradient()
        gradient.addcmul_(penalty, weights)
        scaled = gradient / (penalty + variances * curvature.clamp_(min=1e-2))
        # Polak-Ribiere, restarting where it would turn negative.
        keep = total((scaled * (gradient - previous)).sum(0)) / previous_size
        direction.mul_(keep.clamp_(min=0)).sub_(scaled)
        previous = gradient
        previous_size = total((scaled * gradient).sum(0)) + 1e-30

        scores.aim(direction)
        step = _line_search(derivatives, torch.zeros_like(weights[0]))
        weights.addcmul_(direction, step)
        if scores.advance(step) < tolerance:
            break
    return weights


def _line_search(derivatives: Callable[[Tensor], tuple[Tensor, Tensor]], step: Tensor) -> Tensor:
    """Find each class's step, by Newton's method on the slope within a shrinking bracket."""
    low, high = step, torch.full_like(step, torch.inf)
    for _ in range(10):
        slope, bend = derivatives(step)
        low, high = torch.where(slope <= 0, step, low), torch.where(slope > 0, step, high)
        newton = step - slope / bend
        inside = (newton >= low) & (newton <= high)
        step, before = torch.where(inside, newton, (low + high) / 2), step
        if bool(((step - before).abs() <= 0.25 * step + 1e-3).all()):
            break
    return step
