"""Ways to score frozen features on a target. Every choice is made before the test split is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from univ_ray.evaluation import metrics
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.learning_curve import add_learning_curve, refits_of
from univ_ray.evaluation.metrics import PER_CLASS
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.evaluation.outcome import Outcome, calibrate_and_test
from univ_ray.evaluation.settings import PROTOCOLS, ProbeSettings
from univ_ray.evaluation.target import Target
from univ_ray.neighbours import cosine_search

if TYPE_CHECKING:
    from univ_ray.linear import LinearProbe, SGDLinear

_FOLDS = 10
_ENOUGH_HELD_OUT = 1000  # rows for one temperature; further folds are not fitted
_MORE_IF_UNEQUAL = 5  # times as many, so that rare classes are among them
_MOST_HELD_OUT = 20_000  # rows of a fold; they are in a shuffled order
_NEIGHBOUR_COUNTS = (1, 3, 5, 10, 20, 50)
_VOTE_TEMPERATURE = 0.07
_UNVOTED = 0.01  # is added to each share of the votes, so that it has a logarithm
_DEPTHS = (1, 2, 5, 10, 20, 50, 100)  # of retrieval, for a curve up to the chosen one


@dataclass(frozen=True)
class Fitted:
    """What a protocol has learnt from the training and validation rows."""

    details: dict[str, float]  # what it chose
    margins: Callable[[np.ndarray], np.ndarray]  # of any features: rows x classes
    # Learns in the same way from the masked training rows alone, and gives the features' margins.
    # Without it, the protocol is a linear probe, which is cheap enough to cross-validate.
    refit: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    classifier: Classifier | None = None


def evaluate(target: Target, settings: ProbeSettings, seed: int, device: str = "cpu") -> Outcome:
    """Score a target's features by the protocol that the settings name."""
    run = _sgd_protocol if PROTOCOLS[settings.protocol].is_sgd else _FUNCTIONS[settings.protocol]
    return run(target, settings, seed, device)


def _calibrate_and_test(
    target: Target, fitted: Fitted, settings: ProbeSettings, device: str
) -> Outcome:
    """Calibrate on out-of-fold margins of the training rows, then predict the test rows."""
    from univ_ray.linear.base import stratified_folds

    train, test = target.of(target.splits != "test"), target.of(target.splits == "test")
    loss = "logistic" if settings.protocol == "logistic" else "squared_hinge"
    penalty = fitted.details.get("lambda", 1 / len(train.truth)) * len(train.truth)
    refits = refits_of(train, loss, penalty, settings.metric, device)
    folds = [train.splits == "val"]
    if not fitted.refit:
        folds = stratified_folds(train.truth, _FOLDS, train.groups, seed=0) or folds
    # A network is too sure of the images that it was trained on.
    is_unseen = np.ones(len(train.truth), bool)
    if train.trained_on is not None and (~train.trained_on & np.any(folds, axis=0)).any():
        is_unseen = ~train.trained_on
    enough = _ENOUGH_HELD_OUT * (_MORE_IF_UNEQUAL if settings.metric == PER_CLASS else 1)
    held_rows: list[np.ndarray] = []
    held_margins = []
    for fold in folds:
        rows = np.flatnonzero(fold & is_unseen)[:_MOST_HELD_OUT]
        if len(rows) and sum(map(len, held_rows)) < enough:
            held_rows.append(rows)
            held_margins.append((fitted.refit or refits.margins)(~fold, train.features[rows]))
    classifier = fitted.classifier
    if classifier:
        classifier = replace(classifier, detector=OutOfDistributionDetector.fit(train, is_unseen))
    outcome = calibrate_and_test(
        (train.of(np.concatenate(held_rows)), np.concatenate(held_margins)),
        [(test, fitted.margins(test.features))],
        settings.metric,
        classifier,
        train.class_sizes(),
    )
    add_learning_curve(outcome, refits, train, test, settings.metric, classifier is not None)
    return replace(outcome, details=fitted.details, labels=len(train.truth))


def _fit(
    target: Target,
    rows: np.ndarray,
    probe: LinearProbe | SGDLinear,
    metric: str | None = None,
    **options: Any,
) -> Classifier:
    """Fit the probe on `rows`. It chooses by `metric` on the validation split, or else by folds."""
    multi_label = target.task != "single-label"
    truth = target.truth[rows]
    # A class can lack training rows if all of them were unreadable; it is then never predicted.
    fitted = np.arange(len(target.classes)) if multi_label else np.unique(truth)

    def rate(by: str, scores: np.ndarray) -> float:
        complete = scores
        if len(fitted) < len(target.classes):
            complete = np.full((len(scores), len(target.classes)), -np.inf)
            complete[:, fitted] = scores
        return target.answers("val", complete).score(by)

    if metric:
        is_val = target.splits[rows] == "val"
        probe.fit(target.features[rows], truth, is_val, partial(rate, metric), **options)
    else:
        groups = None if target.groups is None else target.groups[rows]
        probe.fit(target.features[rows], truth, groups=groups, **options)
    weights = np.zeros((len(target.classes), probe.coef_.shape[1]), np.float32)
    biases = np.full(len(target.classes), -np.inf, np.float32)
    weights[fitted], biases[fitted] = probe.coef_, probe.intercept_
    return Classifier(weights, biases, target.classes, multi_label, getattr(probe, "loss", "hinge"))


def fit_linear_probe(
    target: Target, settings: ProbeSettings, device: str
) -> tuple[Classifier, dict[str, float]]:
    """Fit SVMs or a logistic regression on all but the test rows. Return what it chose, too."""
    from univ_ray.linear.probe import LinearProbe, cross_validates

    is_logistic = settings.protocol == "logistic"
    probe = LinearProbe(
        settings.lam,
        "logistic" if is_logistic else "squared_hinge",
        device,
    )
    train = target.splits != "test"
    by_folds = cross_validates(int(train.sum()), len(target.classes)) or "val" not in target.splits
    weights = None
    if settings.metric == PER_CLASS and target.task == "single-label":
        weights = 1 / np.bincount(target.truth[train])[target.truth[train]]
    metric = None if by_folds else settings.metric
    classifier = _fit(target, train, probe, metric, sample_weight=weights)
    details = {"lambda": probe.lam_}
    if probe.validation_scores_:
        details["validation"] = probe.validation_scores_[probe.lam_] * (100 if by_folds else 1)
    return classifier, details


def _linear(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    classifier, details = fit_linear_probe(target, settings, device)
    fitted = Fitted(details, classifier.margins, classifier=classifier)
    return _calibrate_and_test(target, fitted, settings, device)


def _sgd_probe(settings: ProbeSettings, seed: int, device: str) -> SGDLinear:
    from univ_ray.linear import SGDLinear

    return SGDLinear(
        settings.protocol,  # type: ignore[arg-type]
        lam=settings.lam or 0.0,
        patience=settings.patience or None,
        refit=True,
        device=device,
        random_state=seed % 2**32,
        **settings.model_dump(include={"rho", "step", "decay", "average", "epochs"}),
    )


def _sgd_protocol(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    probe = _sgd_probe(settings, seed, device)
    classifier = _fit(target, target.splits != "test", probe, settings.metric)
    details = {"step": probe.step_, "epochs": probe.n_iter_}
    if probe.validation_scores_:
        details["validation"] = max(probe.validation_scores_)

    def refit(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
        again = _sgd_probe(settings, seed, device)
        again.set_params(step=probe.step_, epochs=max(1, probe.n_iter_), patience=None)
        return _fit(target.of(target.splits != "test"), rows, again).margins(queries)

    fitted = Fitted(details, classifier.margins, refit, classifier)
    return _calibrate_and_test(target, fitted, settings, device)


def _few_shot(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    """Average the scores of all draws. The predictions are those of the first."""
    is_train = target.splits != "test"
    classifiers = list(_fit_on_shots(target, is_train, settings, seed, device))
    test_features = target.features[~is_train]
    draws = [target.measure(probe.margins(test_features), settings.metric) for probe in classifiers]
    details = {"std_over_draws": float(np.std([draw.score for draw in draws], ddof=1))}

    def refit(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
        return next(_fit_on_shots(target.of(is_train), rows, settings, seed, device)).margins(
            queries
        )

    fitted = Fitted(details, classifiers[0].margins, refit)
    # Each class has as many shots, so its decisions are balanced already.
    as_drawn = settings.model_copy(update={"metric": "accuracy"})
    outcome = _calibrate_and_test(target, fitted, as_drawn, device)
    return replace(outcome, measured=metrics.average_draws(draws))


def _fit_on_shots(
    target: Target, train: np.ndarray, settings: ProbeSettings, seed: int, device: str
) -> Iterator[Classifier]:
    """Fit an SVM on each draw, at a fixed penalty: validating takes more labels than the shots."""
    from univ_ray.linear import LinearProbe

    rng = np.random.default_rng(seed)
    pool = np.flatnonzero(train)
    members = [pool[places] for places in target.members(pool)]
    for _ in range(settings.draws):
        rows = np.unique(np.concatenate([rng.permutation(m)[: settings.shots] for m in members]))
        yield _fit(target, rows, LinearProbe(settings.lam or 1 / len(rows), device=device))


def _vote(
    target: Target, train: np.ndarray, queries: np.ndarray, counts: tuple[int, ...]
) -> list[np.ndarray]:
    """Vote for each number of neighbours, weighted by cosine similarity (Wu et al., 2018)."""
    similarity, index = cosine_search(target.features[train], queries, max(counts))
    weights = np.exp((similarity - 1) / _VOTE_TEMPERATURE)
    positives = target.positives(train)
    sums = np.zeros((len(index), len(target.classes)), np.float32)
    tallies = {}
    for rank in range(index.shape[1]):
        sums += weights[:, rank, None] * positives[index[:, rank]]
        if rank + 1 in counts or rank + 1 == index.shape[1]:
            tallies[rank + 1] = sums / weights[:, : rank + 1].sum(1, keepdims=True)
    return [tallies[min(count, index.shape[1])] for count in counts]


def _nearest_neighbours(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    train, val, test = (target.splits == split for split in ("train", "val", "test"))
    validated = _vote(target, train, target.features[val], _NEIGHBOUR_COUNTS)
    rated = [target.answers("val", scores).score(settings.metric) for scores in validated]
    count = _NEIGHBOUR_COUNTS[int(np.argmax(rated))]

    def refit(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
        (shares,) = _vote(target.of(~test), rows, queries, (count,))
        return np.log(shares + _UNVOTED)

    details = {"neighbours": count, "validation": max(rated)}
    fitted = Fitted(details, partial(refit, np.ones(np.sum(~test), bool)), refit)
    return _calibrate_and_test(target, fitted, settings, device)


def _retrieval(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    """Query all other images with the test images. A hit is relevant if it shares a class."""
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
    measured = metrics.measure(
        lambda counts: {name: metrics.weighted_mean(precisions, counts)},
        len(precisions),
        target.grouping(np.array(available) > 0),
    )
    return Outcome(measured, {depth: 100 * float(ap.mean()) for depth, ap in by_depth.items()})


# The SGD protocols differ only in their objective, and share `_sgd_protocol`.
_FUNCTIONS = {
    "svm": _linear,
    "logistic": _linear,
    "knn": _nearest_neighbours,
    "kshot": _few_shot,
    "retrieval": _retrieval,
}
