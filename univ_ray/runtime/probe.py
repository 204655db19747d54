"""Scoring one method on one target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import Task
from univ_ray.networks.spec import probe_file
from univ_ray.runtime.features import Features, feature_parts
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.session import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.settings import ProbeSettings
from univ_ray.storage import Location


class Probe(Stage):
    """The result: `test` (metrics, the one that counts first), `details`, `has_classifier`."""

    kind = "probe"

    def __init__(
        self,
        method: str,
        features: Sequence[Features],
        normalize: bool,
        settings: ProbeSettings,
        seed: int,
    ) -> None:
        self.features, self.normalize, self.settings = features, normalize, settings
        self.seed = seed if settings.protocol == "kshot" else 0  # The others draw nothing.
        data = features[0].data
        inputs = {"normalize": normalize, "seed": self.seed, **settings.model_dump()}
        cost = len(data.samples) * len(features)
        super().__init__(data.store, f"{method} on {data.label}", inputs, features, cost)

    def run(self, plan: Plan) -> dict[str, Any]:
        samples = self.features[0].data.samples
        target = ([stage.folder for stage in self.features], list(samples.classes), samples.task)
        how = (self.normalize, self.settings, self.seed, plan.device)
        return run_remotely(plan, _probe, *target, *how, self.folder)


def _probe(
    folders: list[Location],
    classes: list[str],
    task: Task,
    normalize: bool,
    settings: ProbeSettings,
    seed: int,
    device: str,
    out: Location,
) -> dict[str, Any]:
    import torch

    from univ_ray.evaluation.protocols import Target, evaluate
    from univ_ray.networks.representation import fuse

    tables, matrices = zip(*map(_whole, folders), strict=True)
    features = fuse([torch.from_numpy(matrix) for matrix in matrices], normalize).numpy()
    outcome = evaluate(
        Target.from_table(tables[0], features, classes, task), settings, seed, device
    )
    if outcome.classifier:
        outcome.classifier.save(probe_file(out))
    has_classifier = outcome.classifier is not None
    return {"test": outcome.test, "details": outcome.details, "has_classifier": has_classifier}


def _whole(folder: Location) -> tuple[pa.Table, np.ndarray]:
    tables, matrices = zip(*feature_parts(folder), strict=True)
    return pa.concat_tables(tables), np.concatenate(matrices)
