"""What each worker of a `Train` stage runs: the training loop between its feed and its crew."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from univ_ray.data.shards import Batch
from univ_ray.networks import tasks
from univ_ray.networks.devices import on_device
from univ_ray.networks.network import Network
from univ_ray.networks.training import Learner
from univ_ray.runtime.crew import Crew
from univ_ray.runtime.epochs import run_epochs
from univ_ray.runtime.train import Assignment

_VALIDATION_BATCH = 128


def train_network(job: Assignment, crew: Crew) -> None:
    recipe, feed = job.recipe, job.feed
    torch.manual_seed(recipe.seed)
    network, task = _initial_network(job), _task(job, crew.device)
    steps = feed.steps_per_epoch * recipe.settings.epochs
    learner = Learner(
        network, task, recipe.settings, steps, crew.device, recipe.kept_rate, job.resources.compile
    )

    def batches(epoch: int) -> Iterator[Batch]:
        return _relabelled(feed.training(epoch, crew.rank, crew.size), job)

    def validate() -> dict[str, float]:
        # It follows the training batch, so that one setting cures a lack of memory.
        size = min(_VALIDATION_BATCH, 4 * feed.batch_size // crew.size)
        validation = learner.validate(_relabelled(feed.every_row("val", size), job))
        crew.progress["val_images"] = validation.images
        return {"val_top1": validation.top1}

    minutes = job.resources.checkpoint_minutes
    run_epochs(learner, crew, batches, validate, recipe.settings.epochs, recipe.seed, minutes)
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
