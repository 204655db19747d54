"""The stage that evaluates one method on one target: scores, calibration and predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from univ_ray.errors import InputError
from univ_ray.evaluation.outcome import PREDICTIONS_FILE, Outcome, Scored
from univ_ray.evaluation.protocols import evaluate
from univ_ray.evaluation.settings import PROTOCOLS, ProbeSettings
from univ_ray.evaluation.target import StoredTarget
from univ_ray.evaluation.vectors import Vectors
from univ_ray.keys import key_values
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

_SECONDS_A_ROW = 0.0007


class Evaluation(Stage[Scored]):
    """Scores a classifier. Its folder holds that classifier, calibrated, and its predictions."""

    format = 2
    uses_gpu = True
    classifies = True  # whether it predicts classes, as retrieval does not

    def __init__(
        self,
        label: str,
        vectors: Vectors,
        inputs: Mapping[str, Any],
        more_needs: Sequence[Stage] = (),
        fits: int = 1,
    ) -> None:
        self.vectors = vectors
        samples = vectors.data.samples
        inputs = {**vectors.inputs, **inputs, "rows": samples.scoring_fingerprint}
        cost = len(samples) * len(vectors.needs) * fits
        super().__init__(vectors.data.store, label, inputs, [*vectors.needs, *more_needs], cost)

    @property
    def predictions(self) -> Location:
        return self.folder / PREDICTIONS_FILE

    def work(self) -> Callable[[str], Outcome]:
        """Return the function that a worker calls with its device."""
        raise NotImplementedError

    def run(self, plan: Plan) -> Scored:
        return run_remotely(plan, _run_and_save, self.work(), plan.device, self.folder)

    def estimate_seconds(self, units: int, rate: float) -> float:
        return self.vectors.estimate_seconds(_SECONDS_A_ROW * len(self.vectors.data.samples), units)


class Probe(Evaluation):
    """Fits and evaluates a protocol's classifier, with all the target's features in memory."""

    kind = "probe"

    def __init__(self, method: str, vectors: Vectors, settings: ProbeSettings, seed: int) -> None:
        self.settings = settings = settings.for_target(vectors.data.samples)
        if settings.is_stacked:
            raise InputError("probe.protocol=stacked: this job lacks it. Choose svm or logistic.")
        protocol = PROTOCOLS[settings.protocol]
        self.seed = seed if protocol.draws else 0
        self.uses_gpu = protocol.uses_gpu
        self.classifies = settings.protocol != "retrieval"
        inputs = {"seed": self.seed, **key_values(settings, settings.in_effect())}
        super().__init__(f"{method} on {vectors.data.label}", vectors, inputs)

    def work(self) -> Callable[[str], Outcome]:
        target, weights = self.vectors.stored_target(), self.vectors.part_weights()
        return partial(_probe, target, weights, self.settings, self.seed)


def _run_and_save(work: Callable[[str], Outcome], device: str, folder: Location) -> Scored:
    return work(device).saved(folder)


def _probe(
    stored: StoredTarget,
    weights: np.ndarray | None,
    settings: ProbeSettings,
    seed: int,
    device: str,
) -> Outcome:
    target = stored.read()
    if weights is None:
        return evaluate(target, settings, seed, device)
    weighted = replace(target, features=target.features[:, weights > 0] * weights[weights > 0])
    outcome = evaluate(weighted, settings, seed, device)
    return replace(
        outcome, classifier=outcome.classifier and outcome.classifier.fold_in_weights(weights)
    )
