"""A worker's way through its epochs, with checkpoints that a resumed run continues exactly."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from univ_ray.networks.loop import Loop
from univ_ray.networks.parallel import gathered
from univ_ray.runtime.crew import Crew


def run_epochs(
    loop: Loop,
    crew: Crew,
    batches: Callable[[int], Iterable[Sequence[np.ndarray]]],
    validate: Callable[[], dict[str, float]],
    epochs: int,
    seed: int,
    checkpoint_minutes: float,
) -> None:
    """`batches(epoch)` must give the same ones whenever it is asked. The first worker validates."""
    crew.resume(loop.restore)
    per_epoch, started = loop.steps // epochs, time.time()

    def checkpoint(ended: float) -> None:
        nonlocal started
        crew.progress["epochs"].append([started, ended])
        states = gathered(loop.random_state())
        crew.checkpoint(lambda: loop.checkpoint(states))
        started = time.time()

    def log(loss: float) -> None:
        crew.log(step=loop.step, epoch=loop.step / per_epoch, loss=loss)
        due = time.time() - started > 60 * checkpoint_minutes
        if loop.step % per_epoch and gathered(due)[0]:
            checkpoint(time.time())

    for epoch in range(loop.step // per_epoch, epochs):
        torch.manual_seed(np.random.default_rng([seed, epoch, crew.rank]).integers(2**63))
        if taken := loop.step % per_epoch:
            loop.continue_randomness(crew.rank)
        remaining, started = itertools.islice(batches(epoch), taken, None), time.time()
        loop.train_epoch(remaining, log)
        ended = time.time()
        if crew.rank == 0:
            crew.progress["curve"][-1] |= validate()
        checkpoint(ended)
