"""The stacked head's stages: cross-validating a candidate, teaching, and the evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from univ_ray.data import leaks
from univ_ray.evaluation.class_vectors import ClassVectors
from univ_ray.evaluation.cross_validation import (
    SAMPLE_ROWS,
    SAMPLE_ROWS_A_CLASS,
    StoredHead,
    answer_unlabelled,
    count_kernel_samples,
    cross_validate,
)
from univ_ray.evaluation.head import MOST_ROWS
from univ_ray.evaluation.outcome import Outcome
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.stacked import evaluate_head
from univ_ray.evaluation.stage import Evaluation, Probe
from univ_ray.evaluation.teaching import FOLDS
from univ_ray.evaluation.vectors import CVResult, Vectors
from univ_ray.models.derived import Scaled
from univ_ray.models.features import Features, fuse_shards
from univ_ray.models.stages import training_tables
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

_EASY_LOSS = 0.05  # added to the baseline's loss, so that a solved target shows no large gain
_SECONDS, _SECONDS_A_KERNEL = 0.3, 2.5  # on one core; the latter at `MOST_ROWS`
_SECONDS_A_SAMPLED_ROW = 1e-4  # for each group of layers


class CrossValidation(Stage[CVResult]):
    """Weighs a target's layers, networks and class names, and scores the result out of fold.

    It reads no test image. With `use_names`, each network that has a text tower adds the names.
    A student is `taught` by a teacher's answers, with its own features of the same images.
    """

    kind = "cv"

    def __init__(
        self,
        label: str,
        vectors: Vectors,
        settings: ProbeSettings,
        use_names: bool = True,
        taught: tuple["TeacherAnswers", Features] | None = None,
    ) -> None:
        samples = vectors.data.samples
        self.vectors = vectors
        self.taught = taught
        self.settings = settings = settings.for_target(samples)
        self.names: dict[int, ClassVectors] = {}
        if use_names and settings.is_stacked:
            planned = (ClassVectors.plan(s.network, samples.classes) for s in vectors.features)
            self.names = {index: stage for index, stage in enumerate(planned) if stage}
        inputs = {
            **vectors.inputs,
            "rows": samples.scoring_fingerprint,
            "cross_validated": leaks.is_cross_validated(samples.table),
            "metric": settings.metric,
            "stacked": settings.is_stacked,
        }
        needs = [*vectors.needs, *self.names.values(), *(taught or ())]
        cost = len(samples) * len(vectors.needs)
        super().__init__(
            vectors.data.store, f"{label} on {vectors.data.label}", inputs, needs, cost
        )

    @property
    def stored_head(self) -> StoredHead:
        return StoredHead(self.folder, self.result)

    def estimate_seconds(self, units: int, rate: float) -> float:
        kernels = 1 + sum(4 if stage.is_view else 1 for stage in self.vectors.features)
        rows, classes = len(self.vectors.data.samples), len(self.vectors.data.samples.classes)
        if rows <= MOST_ROWS:
            rows += len(self.taught[1].data.samples) if self.taught else 0
            return _SECONDS + _SECONDS_A_KERNEL * kernels * (rows / MOST_ROWS) ** 2
        sampled = min(rows, max(SAMPLE_ROWS, SAMPLE_ROWS_A_CLASS * classes))
        weighing = _SECONDS_A_KERNEL * count_kernel_samples(classes) if kernels > 2 else 0
        return _SECONDS + kernels * (weighing + _SECONDS_A_SAMPLED_ROW * sampled)

    @property
    def name_files(self) -> dict[int, Location]:
        return {index: stage.file for index, stage in self.names.items()}

    def run(self, plan: Plan) -> CVResult:
        teachers, taught = [], None
        if self.taught:  # No row on which the teacher's networks were trained is scored.
            answers, features = self.taught
            teachers, taught = answers.teacher.vectors.networks, (features.shards, answers.file)
        data = self.vectors.stored_target(teachers), self.vectors.parts, self.name_files
        options = self.settings.metric, not self.settings.is_stacked
        return run_remotely(plan, cross_validate, *data, *options, self.folder, taught)


class TeacherAnswers(Stage[None]):
    """A candidate's probabilities for unlabelled images, given its `features` of them."""

    kind = "teacher"

    def __init__(self, teacher: CrossValidation, features: Sequence[Features]) -> None:
        self.teacher = teacher
        self.features = features
        label = f"the teacher of {teacher.vectors.data.label}"
        super().__init__(teacher.store, label, {}, [teacher, *features], FOLDS * teacher.cost)
        self.file = self.folder / "answers.safetensors"

    def estimate_seconds(self, units: int, rate: float) -> float:
        return FOLDS * self.teacher.estimate_seconds(units, rate)

    def run(self, plan: Plan) -> None:
        teacher, vectors = self.teacher, self.teacher.vectors
        data = vectors.stored_target(), vectors.parts, teacher.name_files, teacher.settings.metric
        unlabelled = fuse_shards(self.features, normalize=False)
        run_remotely(plan, answer_unlabelled, *data, unlabelled, self.file)


class HeadEvaluation(Evaluation):
    """Calibrates and scores the stacked head. `evaluate_candidate` describes its arguments."""

    kind = "head"

    def __init__(
        self,
        method: str,
        cv: CrossValidation,
        vectors: Vectors,
        rivals: Sequence[CrossValidation],
        paired_with: Sequence[CrossValidation],
    ) -> None:
        samples = vectors.data.samples
        self.cv = cv
        self.settings = cv.settings
        self.uses_gpu = len(samples) > MOST_ROWS
        if not leaks.is_cross_validated(samples.table):  # A test split guides no choice.
            rivals = paired_with = ()
        self.rivals = _others(rivals, cv)
        tuned = [other for other in paired_with if training_tables(other.vectors.networks)]
        self.paired_with = _others(tuned, cv)
        label, inputs = f"{method} on {vectors.data.label}", {"rivals": len(self.rivals)}
        super().__init__(label, vectors, inputs, [*self.rivals, *self.paired_with])

    def work(self) -> Callable[[str], Outcome]:
        others = [network for other in self.paired_with for network in other.vectors.networks]
        target, weights = self.vectors.stored_target(others), self.vectors.part_weights()
        assert weights is not None
        rivals = [rival.stored_head for rival in self.rivals]
        head, metric = self.cv.stored_head, self.settings.metric
        return partial(evaluate_head, target, weights, head, rivals, metric)


def evaluate_candidate(
    method: str,
    cv: CrossValidation,
    vectors: Vectors,
    seed: int,
    rivals: Sequence[CrossValidation] = (),
    paired_with: Sequence[CrossValidation] = (),
) -> Evaluation:
    """Plan the stage that gives a candidate's classifier, its scores and its predictions.

    Args:
        method: The name under which it is reported.
        cv: The candidate's cross-validation, whose settings name the protocol.
        vectors: The features of the model that is saved: `cv.vectors`, or from `weigh_parts`.
        seed: For a protocol that draws.
        rivals: The candidates among which it was chosen. Its score allows for that choice.
        paired_with: The other methods that it is compared with. No row on which one of their
            networks was trained is scored, so that all are scored on the same rows.
    """
    if not cv.settings.is_stacked:
        return Probe(method, vectors, cv.settings, seed)
    return HeadEvaluation(method, cv, replace(vectors, choice=cv), rivals, paired_with)


def weigh_parts(cross_validations: Sequence[CrossValidation]) -> list[Vectors]:
    """Scale one candidate's layers by its targets' mean weights, and drop those that none uses.

    So the saved model suits a new target too, while each classifier has its own target's weights.
    The stages must have run. The result has the vectors of each.
    """
    by_target = [
        [cv.result.factors[stage.key] for stage in cv.vectors.features] for cv in cross_validations
    ]
    scales = [np.sqrt(np.square(rows).mean(0)).tolist() for rows in zip(*by_target, strict=True)]
    weighted = []
    for cv in cross_validations:
        features = []
        for stage, layer_scales in zip(cv.vectors.features, scales, strict=True):
            assert isinstance(stage, Features)
            if any(layer_scales):
                features.append(stage.continue_with(Scaled(stage.network, layer_scales)))
        weighted.append(replace(cv.vectors, data=features[0].data, features=features, choice=cv))
    return weighted


def compare(candidate: CVResult, baseline: CVResult) -> tuple[float, float]:
    """Return the percentage of the baseline's loss that it removes, and its standard error.

    Only the rows on which both were scored count.
    """
    _, here, there = np.intersect1d(candidate.ids, baseline.ids, return_indices=True)
    losses, base = np.array(candidate.losses)[here], np.array(baseline.losses)[there]
    removed = 100 * (base - losses) / (base.mean() + _EASY_LOSS)
    return float(removed.mean()), float(removed.std() / np.sqrt(len(removed)))


def _others(stages: Sequence[CrossValidation], cv: CrossValidation) -> list[CrossValidation]:
    """List each stage but `cv` once, in an order that keeps the key steady."""
    by_key = {stage.key: stage for stage in stages if stage.key != cv.key}
    return [by_key[key] for key in sorted(by_key)]
