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
from univ_ray.training.parallel import all_gather, world_size
from univ_ray.training.state import TrainingState

if TYPE_CHECKING:
    from univ_ray.data.loader import Loader
    from univ_ray.runtime.worker import Worker

# torch's own 65,536 overflows at first, and a short training cannot spare the skipped steps.
_FIRST_LOSS_SCALE = 1024.0
_DIVERGED_LOSS = 4  # times that of guessing
_DIVERGED = "Training diverged: lower the learning rate."


class Trainer(TrainingState):
    """Trains a model for a number of `steps`. A subclass adds the optimisers and the loss."""

    chance_loss = math.inf  # about what an untrained model has, where that is known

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

    def fit(
        self,
        loader: Loader,
        worker: Worker,
        validate: Callable[[], dict[str, float]],
        checkpoint_minutes: float,
    ) -> None:
        """Train to the end, from the last checkpoint if there is one. Validate after each epoch."""
        if checkpoint := worker.resume():
            self.restore(checkpoint)
        per_epoch = loader.steps_per_epoch
        for epoch in range(self.step // per_epoch, self.steps // per_epoch):
            rng = np.random.default_rng([loader.seed, epoch, worker.rank])
            torch.manual_seed(rng.integers(2**63))
            if taken := self.step % per_epoch:
                self.continue_randomness(worker.rank)
            batches = loader.training(epoch, worker.rank, worker.size)
            started = time.time()
            for loss in self.train_on(itertools.islice(batches, taken, None)):
                worker.log(step=self.step, epoch=self.step / per_epoch, loss=loss)
                due = time.time() - started > 60 * checkpoint_minutes
                if self.step % per_epoch and all_gather(due)[0]:
                    self._save(worker, started, time.time())
                    started = time.time()
            ended = time.time()
            worker.history.curve[-1] |= validate()
            self._save(worker, started, ended)
        if faulty := not_finite(self.model):
            raise StageError(f"its weights {some(faulty, 3)} are not finite. {_DIVERGED}")
        last = [point["loss"] for point in worker.history.curve[-3:]]
        if all_gather(min(last))[0] > _DIVERGED_LOSS * self.chance_loss:
            raise StageError(f"its loss ended at {last[-1]:.3g}, far above chance. {_DIVERGED}")

    def train_on(self, batches: Iterable[Sequence[np.ndarray]]) -> Iterator[float]:
        """Take a step on each batch. Yield the mean loss now and then, which waits for the GPU."""
        self.start_training()
        every = min(100, max(1, self.steps // 100))
        losses = map(self.train_step, upload_batches(batches, self.device))
        while recent := list(itertools.islice(losses, every)):
            mean = torch.stack(recent).mean().item()
            if not math.isfinite(mean):
                overflow = ", or set train.precision=fp32" if self.precision == "fp16" else ""
                raise StageError(f"the loss became {mean}. Lower the learning rate{overflow}.")
            yield mean

    def train_step(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        loss = self.loss(*batch)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * schedule(self.step, self.steps)
            self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()
        self.step += 1
        return loss.detach()

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def start_training(self) -> None:
        self.model.train()

    def _save(self, worker: Worker, started: float, ended: float) -> None:
        worker.history.epochs.append((started, ended))
        states = all_gather(self.random_state())
        worker.checkpoint(lambda: self.checkpoint(states))
