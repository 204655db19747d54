"""What each Ray Train worker runs: the training loop between Ray Data and Ray's checkpoints."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray.train
import ray.train.torch
import torch

from univ_ray.data.shards import Batch, Shards, mixed_batches
from univ_ray.networks.network import Network
from univ_ray.networks.training import Learner
from univ_ray.runtime.datasets import stream_batches
from univ_ray.runtime.train import PROGRESS_FILE, Assignment
from univ_ray.storage import Location

_STATE_FILE = "state.safetensors"
_SHUFFLE_BYTES = 2**29
_VALIDATION_BATCH = 128
_PUBLISH_SECONDS = 1.0


def train_worker(job: Assignment) -> None:
    rank, settings = ray.train.get_context().get_world_rank(), job.recipe.settings
    device = _set_up(job, rank)
    torch.manual_seed(job.recipe.seed)
    network = _initial_network(job)
    feed = Feed(job, rank)
    steps = feed.steps_per_epoch * settings.epochs
    learner = Learner(
        network, max(job.group_of) + 1, settings, steps, device, job.recipe.backbone_rate
    )
    progress = Progress(job.folder if rank == 0 else None, _resume(learner))

    def log(loss: float) -> None:
        progress.add(step=learner.step, epoch=learner.step / feed.steps_per_epoch, loss=loss)

    for epoch in range(learner.step // feed.steps_per_epoch, settings.epochs):
        # Seeded by epoch, so that a resumed run repeats an undisturbed one.
        torch.manual_seed(np.random.default_rng([job.recipe.seed, epoch, rank]).integers(2**63))
        batches, started = feed.training(epoch), time.time()
        learner.train_epoch(batches, log)
        progress.state["epochs"].append([started, time.time()])
        if rank == 0:
            validation = learner.validate(feed.validation())
            progress.state["curve"][-1]["val_top1"] = validation.top1
            progress.state["val_images"] = validation.images
        _checkpoint(learner, progress, rank)

    if rank == 0:
        network.save(job.folder)
        progress.state |= network.size() | {"workers": learner.workers}
        progress.publish()


class Feed:
    """Batches from Ray Data: read once and kept if they fit, streamed in each epoch if not.

    Each worker derives its own share from the seed and the epoch. Ray Train's splitting would
    deal the blocks out by timing, which a resumed run could not repeat.
    """

    def __init__(self, job: Assignment, rank: int) -> None:
        self.job, self.rank, self.group_of = job, rank, np.array(job.group_of)
        self.steps_per_epoch = job.source.of("train").rows // job.batch_size
        self._held: dict[str, Batch] = {}

    def training(self, epoch: int) -> Iterator[Batch]:
        job, rng = self.job, np.random.default_rng([self.job.recipe.seed, epoch])
        size = job.batch_size // job.plan.workers
        rows = self.steps_per_epoch * size
        if not job.held:
            share = job.source.of("train").share(self.rank, rows, rng)
            window = _SHUFFLE_BYTES // share.codec.image_bytes
            return mixed_batches(self._stream(share), size, window, rng)
        images, labels = self._whole("train")
        own = rng.permutation(len(labels))[self.rank * rows :][:rows]
        return ((images[batch], labels[batch]) for batch in own.reshape(-1, size))

    def validation(self) -> Iterator[Batch]:
        job = self.job
        for images, labels in (
            [self._whole("val")] if job.held else self._stream(job.source.of("val"))
        ):
            for start in range(0, len(labels), _VALIDATION_BATCH):
                rows = slice(start, start + _VALIDATION_BATCH)
                yield images[rows], labels[rows]

    def _stream(self, shards: Shards) -> Iterator[Batch]:
        return ((images, self.group_of[labels]) for images, labels in stream_batches(shards))

    def _whole(self, split: str) -> Batch:
        if split not in self._held:
            images, labels = zip(*self._stream(self.job.source.of(split)), strict=True)
            self._held[split] = np.concatenate(images), np.concatenate(labels)
        return self._held[split]


class Progress:
    """The curve so far. The driver reads it from the stage's folder, and it ends as the result."""

    def __init__(self, folder: Location | None, state: dict[str, Any] | None) -> None:
        self.folder, self._published = folder, 0.0
        self.state = state or {"curve": [], "epochs": []}

    def add(self, **point: float) -> None:
        self.state["curve"].append(point)
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self.publish()

    def publish(self) -> None:
        if self.folder:
            (self.folder / PROGRESS_FILE).write_json(self.state)
            self._published = time.monotonic()


def _set_up(job: Assignment, rank: int) -> torch.device:
    torch.set_num_threads(job.plan.threads)
    device = ray.train.torch.get_device() if job.plan.gpu else torch.device("cpu")
    if job.plan.gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if job.rendezvous and job.plan.workers > 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        torch.distributed.init_process_group(
            "nccl" if job.plan.gpu else "gloo",
            job.rendezvous,
            rank=rank,
            world_size=job.plan.workers,
        )
    return device


def _initial_network(job: Assignment) -> Network:
    recipe = job.recipe
    network = Network.load(job.start) if job.start else Network(recipe.spec)
    network.spec = network.spec.model_copy(update={"view": recipe.spec.view})
    network.renew_neck(recipe.neck_width(recipe.settings.width or network.default_width))
    return network


def _resume(learner: Learner) -> dict[str, Any] | None:
    checkpoint = ray.train.get_checkpoint()
    if checkpoint is None:
        return None
    with checkpoint.as_directory() as path:
        learner.restore((Location.of(path) / _STATE_FILE).read_bytes())
        return (Location.of(path) / PROGRESS_FILE).read_json()


def _checkpoint(learner: Learner, progress: Progress, rank: int) -> None:
    with tempfile.TemporaryDirectory() as path:
        checkpoint = None
        if rank == 0:
            (Location.of(path) / _STATE_FILE).write_bytes(learner.checkpoint())
            (Location.of(path) / PROGRESS_FILE).write_json(progress.state)
            checkpoint = ray.train.Checkpoint.from_directory(path)
        ray.train.report(progress.state["curve"][-1], checkpoint)
    progress.publish()
