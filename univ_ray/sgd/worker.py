"""What each worker of a `TrainSGD` stage runs. Several workers average their weights each epoch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from univ_ray.data.loader import Loader
from univ_ray.data.samples import Task
from univ_ray.data.shards import Batch
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import Predictions
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.linear.descent import DEFAULT_STEPS, Moments, Rows, SGDSettings, StepSearch, Weights
from univ_ray.linear.quantizer import ProductQuantizer
from univ_ray.models.devices import upload
from univ_ray.models.spec import probe_file
from univ_ray.runtime.worker import Worker
from univ_ray.training.parallel import all_gather

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Choices:
    """The step size and the epoch that validation chose."""

    details: dict[str, float]


def train_classifier(
    settings: ProbeSettings,
    classes: list[str],
    task: Task,
    loader: Loader,
    scoring: Loader,
    centroids: np.ndarray | None,
    worker: Worker,
) -> Choices | None:
    """Train on `loader`, whose rows are codes if there are `centroids`; validate on `scoring`."""
    width = scoring.shards.row_bytes // 4
    quantizer = None if centroids is None else ProductQuantizer(centroids, width)

    def to_device(batches: Iterable[Batch]) -> Iterator[Rows]:
        for rows, labels in batches:
            features = quantizer.decode(rows) if quantizer else rows
            yield upload(features, worker.device), upload(labels, worker.device)

    def validate(weights: Weights) -> float:
        """Score each worker's share of the rows. All get one score, and so stop together."""
        share = scoring.every_row("val", _ROWS_AT_ONCE, worker.rank, worker.size)
        by_rank = all_gather(_predict(share, weights, task))
        parts = [part for worker_parts in by_rank for part in worker_parts]
        return Predictions.joined(parts).score(settings.metric)

    def batches(epoch: int) -> Iterator[Rows]:
        return to_device(loader.training(epoch, worker.rank, worker.size))

    moments = Moments.of(to_device(loader.every_row("train", _ROWS_AT_ONCE)), len(classes))
    lam = settings.lam or 0
    rules = SGDSettings(settings.protocol, lam, settings.rho, settings.decay, settings.average)
    steps = settings.step or [DEFAULT_STEPS[settings.protocol]]
    search = StepSearch(rules, steps, moments, loader.seed + worker.rank)
    if checkpoint := worker.resume():
        search.restore(checkpoint)
    for epoch in search.run(batches, settings.epochs, validate, settings.patience, worker.size):
        worker.history.epochs.append(epoch.span)
        scores = {} if epoch.score is None else {"validation": epoch.score}
        worker.log(step=search.epoch, epoch=search.epoch, **scores)
        worker.checkpoint(search.checkpoint)
    if worker.rank:
        return None

    best = search.chosen
    details = {"step": best.step, "epochs": best.epoch, "bytes_per_row": loader.shards.row_bytes}
    if settings.patience:
        details["validation"] = best.score
    coefficients, biases = (part.cpu().numpy() for part in best.weights)
    classifier = Classifier(coefficients, biases, classes, task != "single-label", "hinge")
    classifier.save(probe_file(worker.folder))
    return Choices(details)


def _predict(batches: Iterable[Batch], weights: Weights, task: Task) -> list[Predictions]:
    parts = []
    for features, truth in batches:
        scores = torch.addmm(weights[1], upload(features, weights[0].device), weights[0].T)
        # A copy: a view would keep all of its shard in memory.
        parts.append(Predictions.of(truth.copy(), scores.cpu().numpy(), task))
    return parts
