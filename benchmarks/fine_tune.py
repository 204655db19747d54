"""The rival of `fit`: all of a pretrained model fine-tuned on each target, for a share of the time.

Reading the images and scoring are not counted against it.
"""

import copy
import math
import time
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from univ_ray.data.reading import read_views
from univ_ray.data.samples import Samples, truth_of
from univ_ray.evaluation.protocols import evaluate
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.target import Target
from univ_ray.models.devices import as_input, autocast
from univ_ray.models.representation import Representation

HEAD_RATE, BATCH, WARMUP = 1e-3, 32, 0.1


def fine_tuned_scores(
    start: Representation, samples: Samples, seconds: float, rate: float
) -> dict[str, float]:
    """Give the test score of its own head, and of our probe on its features."""
    model = copy.deepcopy(start)
    rows, (images,), _ = read_views(samples.root, samples.table, model.views)
    y_true = truth_of(rows, len(samples.classes), samples.task)
    splits = rows["split"].to_numpy().astype(str)
    target = Target(images, y_true, splits, list(samples.classes), samples.task)
    known = np.flatnonzero(target.splits != "test")
    truth = torch.from_numpy(target.truth)
    head = nn.Linear(model.width, len(samples.classes))
    groups = [{"params": model.parameters()}, {"params": head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)

    rng = np.random.default_rng(0)
    waiting: list[int] = []
    started = time.perf_counter()
    while (done := (time.perf_counter() - started) / seconds) < 1:
        waiting = waiting if len(waiting) >= BATCH else rng.permutation(known).tolist()
        batch, waiting = waiting[:BATCH], waiting[BATCH:]
        pixels = as_input(torch.from_numpy(images[batch]))
        pixels[::2] = pixels[::2].flip(3)
        with autocast(torch.device("cpu")):
            scores = head(model(pixels)).float()
        if truth.ndim == 1:
            loss = nn.functional.cross_entropy(scores, truth[batch], label_smoothing=0.1)
        else:
            loss = nn.functional.binary_cross_entropy_with_logits(scores, truth[batch].float())
        loss.backward()
        share = min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
        for group, peak in zip(optimizer.param_groups, (rate, HEAD_RATE), strict=True):
            group["lr"] = peak * share
        optimizer.step()
        optimizer.zero_grad()

    features = model.embed([images], "auto")
    target = replace(target, features=features)
    with torch.no_grad():
        margins = head(torch.from_numpy(features[target.splits == "test"])).numpy()
    probed = evaluate(target, ProbeSettings(), seed=0).measured
    return {"head": target.measure(margins, "accuracy").score, "probe": probed.score}
