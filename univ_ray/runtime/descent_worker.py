"""What each worker of a `Descend` stage runs. Several workers average their weights each epoch."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import distributed

from univ_ray.data.shards import Batch
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import Answers
from univ_ray.evaluation.protocols import Outcome
from univ_ray.linear.descent import DEFAULT_STEPS, Contest, Moments, Rows, Rules, Weights
from univ_ray.linear.quantizer import ProductQuantizer
from univ_ray.networks.devices import upload
from univ_ray.networks.spec import probe_file
from univ_ray.runtime.crew import Crew
from univ_ray.runtime.descent import Lesson, read_centroids
from univ_ray.runtime.feed import Feed

_ROWS_AT_ONCE = 256


def train_classifier(lesson: Lesson, crew: Crew) -> None:
    settings, feed = lesson.settings, lesson.training
    width = lesson.scoring.shards.row_bytes // 4
    quantizer = ProductQuantizer(read_centroids(lesson.codes), width) if lesson.codes else None

    def on_device(batches: Iterable[Batch]) -> Iterator[Rows]:
        for rows, labels in batches:
            features = quantizer.decode(rows) if quantizer else rows
            yield upload(features, crew.device), upload(labels, crew.device)

    def rate(weights: Weights) -> float:
        """On the first worker, so that all of them stop together."""
        own = (
            0
            if crew.rank
            else _answers(lesson, lesson.scoring, "val", weights).score(settings.metric)
        )
        return float(_summed(torch.tensor(own, dtype=torch.float64, device=crew.device), crew))

    moments = Moments.of(on_device(feed.every_row("train", _ROWS_AT_ONCE)), len(lesson.classes))
    rules = Rules(
        settings.protocol, settings.lam or 0, settings.rho, settings.decay, settings.average
    )
    steps = settings.step or [DEFAULT_STEPS[settings.protocol]]
    contest = Contest(rules, steps, moments, feed.seed + crew.rank)
    crew.resume(contest.restore)
    while contest.running and contest.epoch < settings.epochs:
        batches, started = feed.training(contest.epoch, crew.rank, crew.size), time.time()
        contest.run_epoch(on_device(batches))
        for tensor in contest.learnt():
            _summed(tensor, crew).div_(crew.size)
        crew.progress["epochs"].append([started, time.time()])
        rated = {"validation": contest.judge(rate, settings.patience)} if settings.patience else {}
        crew.log(step=contest.epoch, epoch=contest.epoch, **rated)
        crew.checkpoint(contest.checkpoint)

    if crew.rank == 0:
        best = contest.best
        weights = best.weights if best else contest.running[0].classifier()
        details = {
            "step": steps[0],
            "epochs": contest.epoch,
            "bytes_per_row": feed.shards.row_bytes,
        }
        if best:
            details |= {"step": best.step, "epochs": best.epoch, "validation": best.score}
        answers = _answers(lesson, replace(lesson.scoring, held=False), "test", weights)
        coefficients, biases = (part.cpu().numpy() for part in weights)
        multi_label = lesson.task != "single-label"
        classifier = Classifier(coefficients, biases, lesson.classes, multi_label, "hinge")
        outcome = Outcome(answers.measured(settings.metric), details, classifier)
        crew.progress |= outcome.saved(probe_file(crew.folder)) | {"workers": crew.size}


def _answers(lesson: Lesson, feed: Feed, split: str, weights: Weights) -> Answers:
    parts = []
    for features, truth in feed.every_row(split, _ROWS_AT_ONCE):
        scores = torch.addmm(weights[1], upload(features, weights[0].device), weights[0].T)
        # A copy: a view would keep all of its shard in memory.
        parts.append(Answers.of(truth.copy(), scores.cpu().numpy(), lesson.task))
    return Answers.joined(parts)


def _summed(tensor: torch.Tensor, crew: Crew) -> torch.Tensor:
    if crew.size > 1:
        distributed.all_reduce(tensor)
    return tensor
