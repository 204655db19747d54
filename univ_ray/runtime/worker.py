"""What each worker of a `Train` stage runs: the training loop between its feed and its crew."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from univ_ray.data.shards import Batch
from univ_ray.networks import tasks
from univ_ray.networks.devices import on_device
from univ_ray.networks.network import Network
from univ_ray.networks.training import Learner
from univ_ray.runtime.crew import Crew
from univ_ray.runtime.train import Assignment

_VALIDATION_BATCH = 128


def train_network(job: Assignment, crew: Crew) -> None:
    recipe, feed = job.recipe, job.feed
    torch.manual_seed(recipe.seed)
    network, task = _initial_network(job), _task(job, crew.device)
    steps = feed.steps_per_epoch * recipe.settings.epochs
    learner = Learner(network, task, recipe.settings, steps, crew.device, recipe.kept_rate)
    crew.resume(learner.restore)

    def log(loss: float) -> None:
        crew.log(step=learner.step, epoch=learner.step / feed.steps_per_epoch, loss=loss)

    for epoch in range(learner.step // feed.steps_per_epoch, recipe.settings.epochs):
        # Seeded by epoch, so that a resumed run repeats an undisturbed one.
        torch.manual_seed(np.random.default_rng([recipe.seed, epoch, crew.rank]).integers(2**63))
        batches, started = feed.training(epoch, crew.rank, crew.size), time.time()
        learner.train_epoch(_relabelled(batches, job), log)
        crew.progress["epochs"].append([started, time.time()])
        if crew.rank == 0:
            validation = learner.validate(
                _relabelled(feed.every_row("val", _VALIDATION_BATCH), job)
            )
            crew.progress["curve"][-1]["val_top1"] = validation.top1
            crew.progress["val_images"] = validation.images
        crew.checkpoint(learner.checkpoint)

    if crew.rank == 0:
        network.save(crew.folder)
        crew.progress |= network.size() | {"workers": crew.size}


def _relabelled(batches: Iterable[Batch], job: Assignment) -> Iterator[Batch]:
    for images, class_and_row in batches:
        labels = [table[class_and_row[:, int(by_row)]] for table, by_row in job.labellings]
        yield images, np.stack(labels, axis=1)


def _initial_network(job: Assignment) -> Network:
    recipe = job.recipe
    network = Network.load(job.start) if job.start else Network(recipe.spec)
    network.spec = network.spec.model_copy(update={"view": recipe.spec.view})
    if recipe.grow:
        network.grow(network.usual_growth(recipe.grow))
    else:
        network.renew_neck(recipe.width)
    return network


def _task(job: Assignment, device: torch.device) -> tasks.Task:
    recipe, smoothing = job.recipe, job.recipe.settings.label_smoothing
    if job.teachers:
        teachers = [on_device(Network.load(folder), device) for folder in job.teachers]
        return tasks.Distillation(job.classes, smoothing, teachers)
    kind = tasks.MultiLabel if recipe.loss == "sigmoid" else tasks.Task
    return kind(job.classes, smoothing, recipe.variation)
