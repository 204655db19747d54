"""All of a problem's linear classifiers at once, by preconditioned conjugate gradients.

It minimises `lam / 2 * |W|^2 + mean loss`, with an intercept that is not penalised. An iteration
is two matrix products for a block of classes; the line search needs none. Shapes: n rows,
d features, C classes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from univ_ray.linear.losses import Logistic, Loss, Softmax, SquaredHinge, Weighted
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
    y_true: Tensor
    classes: int
    loss: str
    weights: Tensor | None = None  # of the rows; their mean is about one

    @property
    def kind(self) -> type[Loss]:
        logistic = Logistic if self.y_true.ndim == 2 else Softmax
        return SquaredHinge if self.loss == "squared_hinge" else logistic

    def of(self, rows: Tensor | slice) -> "Problem":
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, rows=self.rows[rows], y_true=self.y_true[rows], weights=weights)

    def loss_of(self, classes: range) -> Loss:
        loss = self.kind(signs_of(self.y_true, classes))
        return loss if self.weights is None else Weighted(loss, self.weights[:, None])

    def zeros(self) -> Tensor:
        return self.rows.new_zeros(self.rows.shape[1], self.classes)


def spectrum(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, in ascending order, and eigenvectors. It overwrites `gram`.

    LAPACK fails to converge where many features are constant. A shift keeps the vectors.
    """
    shift = _NEGLIGIBLE * gram.diagonal().max()
    gram.diagonal().add_(shift)
    values, vectors = torch.linalg.eigh(gram)
    return values - shift, vectors


class Design:
    """Features centred, scaled to a mean squared norm of one, and rotated to their principal axes.

    Rotation leaves the penalty unchanged, and makes a diagonal preconditioner effective.
    `rows` holds the result, in the given `order`. It is the only copy made of a tall matrix.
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
        for block, indices in zip(self.rows.split(step), order.split(step), strict=True):
            block.copy_(self.project(features[indices]))
            self.variances += block.square().sum(0) / count

    def project(self, features: Tensor) -> Tensor:
        """Map features to the solver's coordinates, with a last column of ones (the intercept)."""
        rotated = (features - self.mean).div_(self.scale) @ self.axes
        return torch.cat([rotated, rotated.new_ones(len(rotated), 1)], dim=1)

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
        return _conjugate_gradients(problem, scores, lam, start, tolerance)
    step = -(-problem.classes // blocks)
    solved = []
    for first, initial in zip(range(0, problem.classes, step), start.split(step, 1), strict=True):
        classes = range(first, first + initial.shape[1])
        solved.append(
            _conjugate_gradients(
                problem, _Scores(problem, classes, initial), lam, initial, tolerance
            )
        )
    return torch.cat(solved, 1)


class _Scores:
    """The scores of a block of classes, updated in place as the weights change."""

    def __init__(self, problem: Problem, classes: range, weights: Tensor) -> None:
        self.rows = problem.rows
        self.loss = problem.loss_of(classes)
        self.scores = self.rows @ weights

    def gradient(self) -> tuple[Tensor, Tensor]:
        """Return the loss's gradient by the weights, and each class's summed curvature."""
        self.derivatives = slopes, curvature = self.loss.derivatives(self.scores)
        return self.rows.T @ slopes, curvature.sum(0)

    def set_direction(self, direction: Tensor) -> None:
        self.move = self.rows @ direction

    def directional_derivatives(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss's first and second derivative at `step` along the direction."""
        # The line search starts at a step of zero, where `gradient` has left the derivatives.
        cached = vars(self).pop("derivatives", None)
        derivatives = cached or self.loss.derivatives(torch.addcmul(self.scores, self.move, step))
        return self.loss.directional_derivatives(derivatives, self.move)

    def advance(self, step: Tensor) -> float:
        """Take the step, and return the root mean square of what it did to the scores."""
        self.scores += self.move.mul_(step)
        return float(self.move.norm()) / self.move.numel() ** 0.5


class _RecomputedScores:
    """Like `_Scores`, for a softmax with too many scores to keep. It recomputes them by blocks."""

    def __init__(self, problem: Problem, weights: Tensor, rows: int) -> None:
        starts = range(0, len(problem.rows), rows)
        self.parts = [problem.of(slice(start, start + rows)) for start in starts]
        self.variances = problem.variances
        self.weights = weights

    def gradient(self) -> tuple[Tensor, Tensor]:
        return _sum_pairs(block.gradient() for block in self._blocks())

    def set_direction(self, direction: Tensor) -> None:
        self.direction = direction

    def directional_derivatives(self, step: Tensor) -> tuple[Tensor, Tensor]:
        def derivatives(block: _Scores) -> tuple[Tensor, Tensor]:
            block.set_direction(self.direction)
            return block.directional_derivatives(step)

        return _sum_pairs(map(derivatives, self._blocks()))

    def advance(self, step: Tensor) -> float:
        change = self.direction * step
        self.weights = self.weights + change
        return float((self.variances @ change.square()).mean().sqrt())  # The axes are orthogonal.

    def _blocks(self) -> Iterator[_Scores]:
        return (_Scores(part, range(part.classes), self.weights) for part in self.parts)


def _sum_pairs(pairs: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    first, second = next(pairs)
    for next_first, next_second in pairs:
        first += next_first
        second += next_second
    return first, second


def _conjugate_gradients(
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
        slope, curvature = scores.directional_derivatives(step)
        slope += (penalty * torch.addcmul(weights, direction, step) * direction).sum(0)
        return total(slope), total(curvature + (penalty * direction**2).sum(0)) + 1e-30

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

        scores.set_direction(direction)
        step = _line_search(derivatives, torch.zeros_like(weights[0]))
        weights.addcmul_(direction, step)
        if scores.advance(step) < tolerance:
            break
    return weights


def _line_search(derivatives: Callable[[Tensor], tuple[Tensor, Tensor]], step: Tensor) -> Tensor:
    """Find each class's step, by Newton's method on the slope within a shrinking bracket."""
    low, high = step, torch.full_like(step, torch.inf)
    for _ in range(10):
        slope, curvature = derivatives(step)
        low, high = torch.where(slope <= 0, step, low), torch.where(slope > 0, step, high)
        newton = step - slope / curvature
        inside = (newton >= low) & (newton <= high)
        step, before = torch.where(inside, newton, (low + high) / 2), step
        if bool(((step - before).abs() <= 0.25 * step + 1e-3).all()):
            break
    return step
