"""What each worker of a `Descend` stage runs. Several workers average their weights each epoch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from univ_ray.data.loader import Loader
from univ_ray.data.samples import Task
from univ_ray.data.shards import Batch
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import Answers, Grouping
from univ_ray.evaluation.protocols import ProbeSettings
from univ_ray.evaluation.target import Outcome, Scored
from univ_ray.linear.descent import DEFAULT_STEPS, Moments, Rows, Rules, StepSearch, Weights
from univ_ray.linear.quantizer import ProductQuantizer
from univ_ray.models.devices import upload
from univ_ray.runtime.worker import Worker
from univ_ray.training.parallel import gathered

_ROWS_AT_ONCE = 256


def train_classifier(
    settings: ProbeSettings,
    classes: list[str],
    task: Task,
    loader: Loader,
    scoring: Loader,
    centroids: np.ndarray | None,
    grouping: Grouping | None,
    worker: Worker,
) -> Scored | None:
    """Train on `loader`, whose rows are codes if there are `centroids`; score on `scoring`."""
    width = scoring.shards.row_bytes // 4
    quantizer = None if centroids is None else ProductQuantizer(centroids, width)

    def on_device(batches: Iterable[Batch]) -> Iterator[Rows]:
        for rows, labels in batches:
            features = quantizer.decode(rows) if quantizer else rows
            yield upload(features, worker.device), upload(labels, worker.device)

    def validate(weights: Weights) -> float:
        """Share the rows out. All workers get one score, and so stop together."""
        own = scoring.every_row("val", _ROWS_AT_ONCE, worker.rank, worker.size)
        parts = [part for theirs in gathered(_answers(own, weights, task)) for part in theirs]
        return Answers.joined(parts).score(settings.metric)

    def batches(epoch: int) -> Iterator[Rows]:
        return on_device(loader.training(epoch, worker.rank, worker.size))

    moments = Moments.of(on_device(loader.every_row("train", _ROWS_AT_ONCE)), len(classes))
    lam = settings.lam or 0
    rules = Rules(settings.protocol, lam, settings.rho, settings.decay, settings.average)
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
    tested = replace(scoring, held=False).every_row("test", _ROWS_AT_ONCE)
    answers = Answers.joined(_answers(tested, best.weights, task))
    coefficients, biases = (part.cpu().numpy() for part in best.weights)
    classifier = Classifier(coefficients, biases, classes, task != "single-label", "hinge")
    return Outcome(answers.measured(settings.metric, grouping), details, classifier).saved(
        worker.folder
    )


def _answers(batches: Iterable[Batch], weights: Weights, task: Task) -> list[Answers]:
    parts = []
    for features, truth in batches:
        scores = torch.addmm(weights[1], upload(features, weights[0].device), weights[0].T)
        # A copy: a view would keep all of its shard in memory.
        parts.append(Answers.of(truth.copy(), scores.cpu().numpy(), task))
    return parts
