"""Ways to score frozen features on a target. Every choice is made before the test split is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import Task, truth_of
from univ_ray.data.splits import VALIDATION_SHARE, stratified_choice
from univ_ray.evaluation import metrics
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import Answers, Measured
from univ_ray.linear import LinearProbe, SGDLinear
from univ_ray.linear.descent import DEFAULT_STEPS
from univ_ray.neighbours import cosine_search
from univ_ray.settings import ProbeSettings
from univ_ray.storage import Location

_NEIGHBOUR_COUNTS = (1, 3, 5, 10, 20, 50)
_VOTE_TEMPERATURE = 0.07
_DEPTHS = (1, 2, 5, 10, 20, 50, 100)  # of retrieval, for a curve up to the chosen one


@dataclass(frozen=True)
class Target:
    features: np.ndarray
    truth: np.ndarray  # class indices, or a multi-label matrix of 1, 0 and -1 (ignored)
    splits: np.ndarray
    classes: list[str]
    task: Task

    @classmethod
    def from_table(
        cls, table: pa.Table, features: np.ndarray, classes: list[str], task: Task
    ) -> Target:
        truth = truth_of(table, len(classes), task)
        return cls(features, truth, table["split"].to_numpy().astype(str), classes, task)

    def positives(self, rows: np.ndarray) -> np.ndarray:
        """Rows x classes: 1 where the row has the class."""
        truth = self.truth[rows]
        matrix = truth == 1 if truth.ndim == 2 else truth[:, None] == np.arange(len(self.classes))
        return matrix.astype(np.float32)

    def answers(self, split: str, scores: np.ndarray) -> Answers:
        return Answers.of(self.truth[self.splits == split], scores, self.task)

    def without_test(self) -> Target:
        """The validation split in the test split's place, and a new one from the training rows."""
        kept = self.splits != "test"
        truth, splits = self.truth[kept], np.where(self.splits[kept] == "val", "test", "train")
        train = np.flatnonzero(splits == "train")
        strata = truth[train].argmax(1) if truth.ndim == 2 else truth[train]
        splits[train[stratified_choice(strata, VALIDATION_SHARE, np.random.default_rng(0))]] = "val"
        return replace(self, features=self.features[kept], truth=truth, splits=splits)


@dataclass(frozen=True)
class Outcome:
    measured: Measured
    details: dict[str, float] = field(default_factory=dict)
    classifier: Classifier | None = None

    def saved(self, file: Location) -> dict[str, Any]:
        """Write the classifier, and return the rest as JSON."""
        if self.classifier:
            self.classifier.save(file)
        return {
            "scores": self.measured.scores,
            "resamples": self.measured.resamples,
            "details": self.details,
            "has_classifier": self.classifier is not None,
        }


def evaluate(target: Target, settings: ProbeSettings, seed: int, device: str = "cpu") -> Outcome:
    return _PROTOCOLS[settings.protocol](target, settings, seed, device)


def _fit(
    target: Target, rows: np.ndarray, probe: LinearProbe | SGDLinear, metric: str | None = None
) -> Classifier:
    """With a `metric`, the probe makes its choices by it on the validation split."""
    multi_label, truth = target.task != "single-label", target.truth[rows]
    # A class can lack training rows if all of them were unreadable; it is then never predicted.
    fitted = np.arange(len(target.classes)) if multi_label else np.unique(truth)

    def rate(scores: np.ndarray) -> float:
        complete = np.full((len(scores), len(target.classes)), -np.inf)
        complete[:, fitted] = scores
        return target.answers("val", complete).score(metric or "")

    probe.fit(target.features[rows], truth, target.splits[rows] == "val", rate)
    weights = np.zeros((len(target.classes), probe.coef_.shape[1]), np.float32)
    biases = np.full(len(target.classes), -np.inf, np.float32)
    weights[fitted], biases[fitted] = probe.coef_, probe.intercept_
    return Classifier(weights, biases, target.classes, multi_label, getattr(probe, "loss", "hinge"))


def _linear(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    is_logistic = settings.protocol == "logistic"
    probe = LinearProbe(settings.lam, "logistic" if is_logistic else "squared_hinge", device)
    classifier = _fit(target, target.splits != "test", probe, settings.metric)
    details = {"lambda": probe.lam_}
    if probe.validation_scores_:
        details["validation"] = probe.validation_scores_[probe.lam_]
    return _tested(target, classifier, settings.metric, details)


def _descent(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    probe = SGDLinear(
        settings.protocol,  # type: ignore[arg-type]
        lam=settings.lam or 0.0,
        patience=settings.patience or None,
        refit=True,
        device=device,
        random_state=seed % 2**32,
        **settings.model_dump(include={"rho", "step", "decay", "average", "epochs"}),
    )
    classifier = _fit(target, target.splits != "test", probe, settings.metric)
    details = {"step": probe.step_, "epochs": probe.n_iter_}
    if probe.validation_scores_:
        details["validation"] = max(probe.validation_scores_)
    return _tested(target, classifier, settings.metric, details)


def _tested(
    target: Target, classifier: Classifier, metric: str, details: dict[str, float]
) -> Outcome:
    scores = classifier.margins(target.features[target.splits == "test"])
    return Outcome(target.answers("test", scores).measured(metric), details, classifier)


def _few_shot(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    """The penalty is fixed: a validation split would be more labels than the shots allow."""
    rng, pool = np.random.default_rng(seed), np.flatnonzero(target.splits != "test")
    members = [pool[column > 0] for column in target.positives(pool).T]
    test_features, draws = target.features[target.splits == "test"], []
    for _ in range(settings.draws):
        rows = np.unique(np.concatenate([rng.permutation(m)[: settings.shots] for m in members]))
        probe = LinearProbe(settings.lam or 1 / len(rows), device=device)
        scores = _fit(target, rows, probe).margins(test_features)
        draws.append(target.answers("test", scores).measured(settings.metric))
    spread = float(np.std([next(iter(draw.scores.values())) for draw in draws], ddof=1))
    return Outcome(metrics.averaged(draws), {"std_over_draws": spread})


def _nearest_neighbours(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    """Votes weighted by cosine similarity (Wu et al., 2018); k is chosen on validation rows."""

    def votes(known: np.ndarray, asked: np.ndarray, counts: tuple[int, ...]) -> list[np.ndarray]:
        rows = target.features
        similarity, index = cosine_search(rows[known], rows[asked], max(counts))
        weights, positives = np.exp((similarity - 1) / _VOTE_TEMPERATURE), target.positives(known)
        sums, tallies = np.zeros((len(index), len(target.classes)), np.float32), {}
        for rank in range(index.shape[1]):
            sums += weights[:, rank, None] * positives[index[:, rank]]
            if rank + 1 in counts or rank + 1 == index.shape[1]:
                tallies[rank + 1] = sums / weights[:, : rank + 1].sum(1, keepdims=True)
        return [tallies[min(count, index.shape[1])] for count in counts]

    train, val, test = (target.splits == split for split in ("train", "val", "test"))
    rated = [
        target.answers("val", scores).score(settings.metric)
        for scores in votes(train, val, _NEIGHBOUR_COUNTS)
    ]
    count = _NEIGHBOUR_COUNTS[int(np.argmax(rated))]
    (scores,) = votes(train | val, test, (count,))
    details = {"neighbours": count, "validation": max(rated)}
    return Outcome(target.answers("test", scores).measured(settings.metric), details)


def _retrieval(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    """Test images query all the others; a hit is relevant if it shares a class."""
    test = target.splits == "test"
    _, index = cosine_search(target.features[~test], target.features[test], settings.retrieved)
    gallery = target.positives(~test).T.astype(bool)
    relevant, available = [], []
    for classes, hits in zip(target.positives(test), index, strict=True):
        matches = gallery[classes > 0].any(0)
        relevant.append(matches[hits])
        available.append(matches.sum())
    by_depth = {
        f"map@{k}": metrics.retrieval_precisions(np.array(relevant)[:, :k], np.array(available))
        for k in (*(k for k in _DEPTHS if k < settings.retrieved), settings.retrieved)
    }
    name, precisions = by_depth.popitem()
    return Outcome(
        metrics.measure(lambda n: {name: metrics.weighted_mean(precisions, n)}, len(precisions)),
        {shallower: 100 * float(values.mean()) for shallower, values in by_depth.items()},
    )


_PROTOCOLS: dict[str, Callable[[Target, ProbeSettings, int, str], Outcome]] = {
    "svm": _linear,
    "logistic": _linear,
    **dict.fromkeys(DEFAULT_STEPS, _descent),
    "kshot": _few_shot,
    "knn": _nearest_neighbours,
    "retrieval": _retrieval,
}
