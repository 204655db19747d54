"""The training loop that every trainer shares. It needs only torch."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from univ_ray.errors import StageError, some
from univ_ray.models.devices import (
    has_bf16,
    not_finite,
    on_device,
    upload_batches,
)
from univ_ray.training.optimizers import schedule
from univ_ray.training.pace import Pace, TimeLimit
from univ_ray.training.parallel import all_gather, world_size
from univ_ray.training.state import TrainingState

if TYPE_CHECKING:
    from univ_ray.data.loader import Loader
    from univ_ray.runtime.worker import Worker

# torch's own 65,536 overflows at first, and a short training cannot spare the skipped steps.
_FIRST_LOSS_SCALE = 1024.0
_DIVERGED_LOSS = 4  # times that of guessing
_AVERAGE_EVERY = 8  # steps. Each update reads every weight, which on a CPU is much of a step.
_AVERAGED_SHARE = 0.05  # of the steps so far: the time constant of the moving average
_DIVERGED = "Training diverged: lower the learning rate."


class Trainer(TrainingState):
    """Trains a model for a number of `steps`. A subclass adds the optimisers and the loss."""

    chance_loss = math.inf  # about what an untrained model has, where that is known
    checkpoint_gap = 0  # An epoch's end is saved if the last checkpoint is so many seconds old.
    pace: Pace | None = None
    passes = 1  # in which a worker takes its share of a batch
    mean_share: float | None = None  # of a batch, where the workers' shares may differ

    def __init__(
        self,
        model: nn.Module,
        steps: int,
        device: torch.device,
        compiled: bool = False,
        precision: str = "fp32",
    ) -> None:
        # On all workers or none: their gradients are averaged, so their scales must be equal.
        lacks_bf16 = device.type == "cuda" and not all(all_gather(has_bf16(device)))
        self.precision = "fp16" if precision == "auto" and lacks_bf16 else precision
        self.scaler = torch.amp.GradScaler(
            device.type, _FIRST_LOSS_SCALE, enabled=self.precision == "fp16"
        )
        self.steps = steps
        self.device = device
        self.model = self.parallel = on_device(model, device)
        if world_size() > 1:
            # static_graph copes with parameters that a backbone never uses.
            self.parallel = nn.parallel.DistributedDataParallel(self.model, static_graph=True)
        if compiled:
            self.parallel.compile()

    def accumulate_gradients(self, batch_size: int, images_per_pass: int) -> None:
        """Take the same steps on any number of workers, and in the same memory on each.

        A worker then takes its share of the `batch_size` in passes of at most `images_per_pass`.
        """
        self.mean_share = batch_size / world_size()
        # The same on every worker, as each pass ends in an all-reduce.
        self.passes = math.ceil(self.mean_share / images_per_pass)

    def average_weights(self) -> None:
        """Keep a moving average of the weights (EMA), which takes their place at the end."""
        weights = self.changing_weights().items()
        self.average = {name: w.clone() for name, w in weights if w.is_floating_point()}

    def fit(
        self,
        loader: Loader,
        worker: Worker,
        validate: Callable[[], dict[str, float]],
        checkpoint_minutes: float,
        time_limit: TimeLimit | None = None,
    ) -> None:
        """Train to the end, from the last checkpoint if there is one. Validate after each epoch.

        With a `time_limit`, the schedule has only as many steps as fit into it.
        """
        planned_steps, per_epoch = self.steps, loader.steps_per_epoch
        if checkpoint := worker.resume():
            self.restore(checkpoint)
        if time_limit:
            self.pace = Pace(planned_steps, time_limit.end(worker.history.seconds))
        saved = time.time()
        while self.step < self.steps:
            epoch, taken = divmod(self.step, per_epoch)
            rng = np.random.default_rng([loader.seed, epoch, worker.rank])
            torch.manual_seed(rng.integers(2**63))
            if taken:
                self.continue_randomness(worker.rank)
            started = time.time()
            for loss in self.train_on(loader.rest_of_epoch(epoch, taken, worker.rank, worker.size)):
                progress = {"progress": self.step / self.steps} if self.pace else {}
                worker.log(step=self.step, epoch=self.step / per_epoch, loss=loss, **progress)
                is_due = time.time() - saved > 60 * checkpoint_minutes
                if self.step % per_epoch and all_gather(is_due)[0]:
                    worker.history.epochs.append((started, time.time()))
                    self._save(worker)
                    started = saved = time.time()
            worker.history.epochs.append((started, time.time()))
            worker.history.curve[-1] |= validate()
            gap = min(self.checkpoint_gap, 60 * checkpoint_minutes)
            if all_gather(time.time() - saved >= gap)[0]:
                self._save(worker)
                saved = time.time()
        self.model.load_state_dict(self.average, strict=False)
        if faulty := not_finite(self.model):
            raise StageError(f"its weights {some(faulty, 3)} are not finite. {_DIVERGED}")
        last = [point["loss"] for point in worker.history.curve[-3:]]
        if all_gather(min(last))[0] > _DIVERGED_LOSS * self.chance_loss:
            raise StageError(f"its loss ended at {last[-1]:.3g}, far above chance. {_DIVERGED}")

    def train_on(self, batches: Iterable[Sequence[np.ndarray]]) -> Iterator[float]:
        """Take a step on each batch. Yield the mean loss now and then, which waits for the GPU."""
        self.start_training()
        losses = map(self.train_step, upload_batches(batches, self.device))
        while recent := list(itertools.islice(losses, self._steps_to_next_report())):
            mean = torch.stack(recent).mean().item()
            if not math.isfinite(mean):
                overflow = ", or set train.precision=fp32" if self.precision == "fp16" else ""
                raise StageError(f"the loss became {mean}. Lower the learning rate{overflow}.")
            if self.pace:  # By the first worker's clock, so that all take the same steps.
                self.steps = all_gather(self.pace.refit(self.step, self.steps))[0]
            yield mean

    def _steps_to_next_report(self) -> int:
        every = min(100, max(1, self.steps // 100), max(0, self.steps - self.step))
        return min(every, 1 + self.pace.timed_steps) if self.pace else every

    def train_step(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        loss = self.backward(batch)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * schedule(self.step, self.steps)
            self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()
        self.step += 1
        if self.average and (self.step % _AVERAGE_EVERY == 0 or self.step >= self.steps):
            self._update_average()
        return loss

    def backward(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """Compute the gradients of a batch, and return its loss."""
        losses = []
        for part in zip(*(tensor.tensor_split(self.passes) for tensor in batch), strict=True):
            loss = self.loss(*part)
            if self.mean_share:
                loss = loss * (len(part[0]) / self.mean_share)
            self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def start_training(self) -> None:
        self.model.train()

    def _update_average(self) -> None:
        weight = min(1.0, _AVERAGE_EVERY / (_AVERAGED_SHARE * self.step))
        current = self.model.state_dict()
        for name, average in self.average.items():
            average.lerp_(current[name], weight)

    def _save(self, worker: Worker) -> None:
        states = all_gather(self.random_state())
        worker.checkpoint(lambda: self.checkpoint(states))
