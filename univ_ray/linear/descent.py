"""SGD on batches from anywhere: an array, or a stream of shards."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from univ_ray.errors import InputError
from univ_ray.linear import objectives

Rows = tuple[Tensor, Tensor]  # features, and class indices or a multi-label matrix
Weights = tuple[Tensor, Tensor]  # classes x features, and a bias for each class

# For features scaled to a mean squared norm of one.
DEFAULT_STEPS = {"u-ovr": 1.0, "w-ovr": 0.15, "mul": 0.3, "rnk": 0.3, "war": 0.2}
# The average weighs step t by about t cubed, and so forgets the poor start (Shamir & Zhang, 2013).
_FORGETTING = 3
LARGEST_STEP = torch.finfo(torch.float32).max  # torch refuses a larger factor


@dataclass(frozen=True)
class Moments:
    """The training rows' statistics, which SGD needs for scaling and for weighing classes."""

    rows: int
    mean: Tensor
    scale: float  # the root of the centred rows' mean squared norm
    positives: Tensor  # each class's share of the rows
    negatives: Tensor

    @classmethod
    def of(cls, batches: Iterable[Rows], classes: int) -> Moments:
        rows = 0
        spread = 0.0
        mean = positives = ignored = torch.zeros(())
        for features, labels in batches:
            # Merged batch by batch (Chan et al., 1979), so that a large mean costs no precision.
            exact = features.double()
            count = len(features)
            batch_mean = exact.mean(0)
            spread += float((exact - batch_mean).square_().sum())
            spread += float((batch_mean - mean).square().sum()) * rows * count / (rows + count)
            rows += count
            mean = mean + (batch_mean - mean) * (count / rows)
            if labels.ndim == 2:
                positives = positives + (labels == 1).sum(0)
                ignored = ignored + (labels < 0).sum(0)
            else:
                positives = positives + labels.bincount(minlength=classes)
        scale = (spread / rows) ** 0.5 or 1.0
        return cls(rows, mean.float(), scale, positives / rows, 1 - (positives + ignored) / rows)


@dataclass(frozen=True)
class SGDSettings:
    """The settings of SGD, apart from the step size."""

    objective: str = "w-ovr"
    lam: float = 0.0
    rho: float = 0.1
    decay: bool = False
    average: bool = True


class SGDRun:
    """SGD with one step size. The step is for one row, so a batch of one is textbook SGD."""

    def __init__(self, rules: SGDSettings, step: float, moments: Moments) -> None:
        self.rules = rules
        self.step = step
        self.moments = moments
        if rules.objective == "w-ovr":
            shares = moments.positives, moments.negatives
            self.rule = objectives.weighted_one_vs_rest(rules.rho, *shares)
        else:
            self.rule = objectives.RANKING_RULES.get(rules.objective, objectives.one_vs_rest)
        self.weights = moments.mean.new_zeros(len(moments.positives), len(moments.mean))
        # Unweighted, a class is nearly all negatives; they start on their margin.
        self.biases = torch.full_like(moments.positives, -float(rules.objective == "u-ovr"))
        self.current = [self.weights, self.biases]
        self.averages = [tensor.clone() for tensor in self.current if rules.average]
        self.generator = torch.Generator(self.weights.device)
        self.rows_seen = self.updates = 0

    def update(self, features: Tensor, signs: Tensor) -> None:
        """Take one step on a batch, whose `features` are centred and scaled."""
        lam = self.rules.lam
        step = self.step / (1 + self.rules.decay * lam * self.step * self.rows_seen)
        negative_gradients = self.rule(
            torch.addmm(self.biases, features, self.weights.T), signs, self.generator
        )
        shrink = max(0.0, 1 - step * lam) ** len(features)
        self.weights.addmm_(negative_gradients.T, features, beta=shrink, alpha=step)
        # The mean: all rows push a bias the same way, and their sum would overshoot.
        self.biases.add_(negative_gradients.mean(0), alpha=step)
        self.rows_seen += len(features)
        self.updates += 1
        update_averages(self.averages, self.current, self.updates)

    def is_finite(self) -> bool:
        tensors = *self.current, *self.classifier()
        return all(bool(tensor.isfinite().all()) for tensor in tensors)

    def classifier(self) -> Weights:
        """Return the weights and biases for the features as they were given."""
        weights, biases = self.averages or self.current
        weights = weights / self.moments.scale
        return weights, biases - weights @ self.moments.mean


@dataclass(frozen=True)
class Best:
    score: float  # NaN without validation
    step: float
    epoch: int
    weights: Weights


class Epoch(NamedTuple):
    span: tuple[float, float]  # when its training began and ended
    score: float | None  # its best, on validation data


class StepSearch:
    """Runs SGD with several step sizes on the same batches, and stops each one early."""

    def __init__(
        self, rules: SGDSettings, steps: Sequence[float], moments: Moments, seed: int
    ) -> None:
        self.moments = moments
        self.seed = seed
        self.epoch = 0
        self.steps = list(dict.fromkeys(steps))
        self.running = [SGDRun(rules, s, moments) for s in self.steps if s <= LARGEST_STEP]
        if not self.running:
            raise divergence(self.steps)
        self.best: Best | None = None
        self.peaks: dict[float, tuple[float, int]] = {}  # each step's best score, and its epoch

    def run(
        self,
        batches: Callable[[int], Iterable[Rows]],
        epochs: int,
        validate: Callable[[Weights], float] | None = None,
        patience: int = 0,
        workers: int = 1,
    ) -> Iterator[Epoch]:
        """Train on `batches(epoch)`, and yield after each epoch.

        With `patience`, `validate` scores the weights after each epoch. Several `workers` of a
        process group average their weights first. A step size that diverges drops out, and it is
        an error if all do.
        """
        while self.running and self.epoch < epochs:
            started = time.time()
            self._run_epoch(batches(self.epoch))
            for tensor in self.parameters() if workers > 1 else ():
                torch.distributed.all_reduce(tensor)
                tensor.div_(workers)
            span = started, time.time()
            self._drop_diverged()  # after the averaging, so that all workers agree
            yield Epoch(span, self._validate(validate, patience) if validate and patience else None)

    @property
    def chosen(self) -> Best:
        """The best weights on validation data, or without that, the last."""
        if self.best:
            return self.best
        return Best(math.nan, self.running[0].step, self.epoch, self.running[0].classifier())

    def _run_epoch(self, batches: Iterable[Rows]) -> None:
        for run in self.running:  # By epoch, so that a resumed run repeats an undisturbed one.
            run.generator.manual_seed(hash((self.seed, self.epoch)) % 2**32)
        for features, labels in batches:
            scaled = (features - self.moments.mean).div_(self.moments.scale)
            signs = objectives.signs_of(labels, len(self.moments.positives))
            for run in self.running:
                run.update(scaled, signs)
        self.epoch += 1

    def _drop_diverged(self) -> None:
        for run in [run for run in self.running if not run.is_finite()]:
            self.running.remove(run)
            self.peaks.pop(run.step, None)
        if not self.running and not self.peaks:
            raise divergence(self.steps)

    def _validate(self, validate: Callable[[Weights], float], patience: int) -> float:
        """Score each run, stop those that are out of patience, and return the best score."""
        scores = []
        for run in self.running:
            weights = run.classifier()
            scores.append(score := validate(weights))
            if self.best is None or score >= self.best.score:
                self.best = Best(score, run.step, self.epoch, weights)
            if run.step not in self.peaks or score > self.peaks[run.step][0]:
                self.peaks[run.step] = score, self.epoch
        self.running = [
            run for run in self.running if self.epoch - self.peaks[run.step][1] < patience
        ]
        return max(scores) if scores else self.chosen.score

    def parameters(self) -> list[Tensor]:
        return [tensor for run in self.running for tensor in (*run.current, *run.averages)]

    def checkpoint(self) -> bytes:
        best = self.best
        counters = {
            "epoch": self.epoch,
            "running": [(run.step, run.rows_seen, run.updates) for run in self.running],
            "peaks": list(self.peaks.items()),
            "best": best and (best.score, best.step, best.epoch),
        }
        text = torch.tensor(list(json.dumps(counters).encode()), dtype=torch.uint8)
        tensors = [text, *self.parameters(), *(best.weights if best else ())]
        return safetensors.torch.save({str(i): tensor.cpu() for i, tensor in enumerate(tensors)})

    def restore(self, checkpoint: bytes) -> None:
        stored = safetensors.torch.load(checkpoint)
        text, *tensors = (stored[str(i)].to(self.moments.mean.device) for i in range(len(stored)))
        counters = json.loads(bytes(text.tolist()))
        by_step = {run.step: run for run in self.running}
        self.epoch = counters["epoch"]
        self.running = []
        self.peaks = {step: (score, epoch) for step, (score, epoch) in counters["peaks"]}
        for step, rows_seen, updates in counters["running"]:
            by_step[step].rows_seen = rows_seen
            by_step[step].updates = updates
            self.running.append(by_step[step])
        for tensor, value in zip(self.parameters(), tensors, strict=False):
            tensor.copy_(value)
        if counters["best"]:
            score, step, epoch = counters["best"]
            self.best = Best(score, step, epoch, (tensors[-2], tensors[-1]))


def divergence(steps: Sequence[float]) -> InputError:
    """Build the error for SGD whose numbers overflowed."""
    tried = ", ".join(f"{step:g}" for step in steps)
    return InputError(
        f"SGD diverged with step={tried}: its weights or scores are not finite. "
        "Give a smaller step."
    )


def update_averages(averages: list[Tensor], current: list[Tensor], updates: int) -> None:
    for average, tensor in zip(averages, current, strict=False):
        average.lerp_(tensor, (_FORGETTING + 1) / (_FORGETTING + updates))


def default_batch_size(rows: int) -> int:
    """Return a size that gives fast matrix products, and still many steps in an epoch."""
    return min(256, max(1, rows // 32))
