"""Ways to score frozen features on a target. Every choice is made before the test split is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from univ_ray.errors import suggest
from univ_ray.evaluation import metrics
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.target import Outcome, Target
from univ_ray.neighbours import cosine_search
from univ_ray.settings import Listed, Section

if TYPE_CHECKING:
    from univ_ray.linear import LinearProbe, SGDLinear

_NEIGHBOUR_COUNTS = (1, 3, 5, 10, 20, 50)
_VOTE_TEMPERATURE = 0.07
_UNVOTED = 0.01  # is added to each share of the votes, so that it has a logarithm
_DEPTHS = (1, 2, 5, 10, 20, 50, 100)  # of retrieval, for a curve up to the chosen one


def evaluate(target: Target, settings: ProbeSettings, seed: int, device: str = "cpu") -> Outcome:
    return PROTOCOLS[settings.protocol].run(target, settings, seed, device)


def _fit(
    target: Target, rows: np.ndarray, probe: LinearProbe | SGDLinear, metric: str | None = None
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
        probe.fit(target.features[rows], truth, target.splits[rows] == "val", partial(rate, metric))
    else:
        groups = None if target.groups is None else target.groups[rows]
        probe.fit(target.features[rows], truth, groups=groups)
    weights = np.zeros((len(target.classes), probe.coef_.shape[1]), np.float32)
    biases = np.full(len(target.classes), -np.inf, np.float32)
    weights[fitted], biases[fitted] = probe.coef_, probe.intercept_
    return Classifier(weights, biases, target.classes, multi_label, getattr(probe, "loss", "hinge"))


def _linear(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    from univ_ray.linear.probe import LinearProbe, cross_validates

    is_logistic = settings.protocol == "logistic"
    probe = LinearProbe(
        settings.lam,
        "logistic" if is_logistic else "squared_hinge",
        device,
        per_class=settings.metric == "mean_per_class_accuracy",
    )
    known = target.splits != "test"
    by_folds = cross_validates(int(known.sum()), len(target.classes))
    classifier = _fit(target, known, probe, None if by_folds else settings.metric)
    details = {"lambda": probe.lam_}
    if probe.validation_scores_:
        details["validation"] = probe.validation_scores_[probe.lam_] * (100 if by_folds else 1)
    return _tested(target, classifier, settings.metric, details)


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


def _descent(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    probe = _sgd_probe(settings, seed, device)
    classifier = _fit(target, target.splits != "test", probe, settings.metric)
    details = {"step": probe.step_, "epochs": probe.n_iter_}
    if probe.validation_scores_:
        details["validation"] = max(probe.validation_scores_)
    return _tested(target, classifier, settings.metric, details)


def _tested(
    target: Target, classifier: Classifier, metric: str, details: dict[str, float]
) -> Outcome:
    scores = classifier.margins(target.features[target.splits == "test"])
    return Outcome(target.tested(scores, metric), details, classifier)


def _few_shot(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    test_features = target.features[target.splits == "test"]
    fitted = _on_shots(target, target.splits != "test", settings, seed, device)
    draws = [target.tested(one.margins(test_features), settings.metric) for one in fitted]
    spread = float(np.std([draw.score for draw in draws], ddof=1))
    return Outcome(metrics.averaged(draws), {"std_over_draws": spread})


def _on_shots(
    target: Target, known: np.ndarray, settings: ProbeSettings, seed: int, device: str
) -> Iterator[Classifier]:
    """Fit an SVM on each draw, at a fixed penalty: validating takes more labels than the shots."""
    from univ_ray.linear import LinearProbe

    rng = np.random.default_rng(seed)
    pool = np.flatnonzero(known)
    members = [pool[places] for places in target.members(pool)]
    for _ in range(settings.draws):
        rows = np.unique(np.concatenate([rng.permutation(m)[: settings.shots] for m in members]))
        yield _fit(target, rows, LinearProbe(settings.lam or 1 / len(rows), device=device))


def _votes(
    target: Target, known: np.ndarray, asked: np.ndarray, counts: tuple[int, ...]
) -> list[np.ndarray]:
    """Vote for each number of neighbours, weighted by cosine similarity (Wu et al., 2018)."""
    similarity, index = cosine_search(target.features[known], asked, max(counts))
    weights = np.exp((similarity - 1) / _VOTE_TEMPERATURE)
    positives = target.positives(known)
    sums = np.zeros((len(index), len(target.classes)), np.float32)
    tallies = {}
    for rank in range(index.shape[1]):
        sums += weights[:, rank, None] * positives[index[:, rank]]
        if rank + 1 in counts or rank + 1 == index.shape[1]:
            tallies[rank + 1] = sums / weights[:, : rank + 1].sum(1, keepdims=True)
    return [tallies[min(count, index.shape[1])] for count in counts]


def _nearest_neighbours(target: Target, settings: ProbeSettings, seed: int, device: str) -> Outcome:
    train, val, test = (target.splits == split for split in ("train", "val", "test"))
    validated = _votes(target, train, target.features[val], _NEIGHBOUR_COUNTS)
    rated = [target.answers("val", scores).score(settings.metric) for scores in validated]
    count = _NEIGHBOUR_COUNTS[int(np.argmax(rated))]
    (scores,) = _votes(target, train | val, target.features[test], (count,))
    details = {"neighbours": count, "validation": max(rated)}
    return Outcome(target.tested(scores, settings.metric), details)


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


@dataclass(frozen=True)
class Refit:
    """Fits a protocol's classifier as it was chosen, on the masked rows, and scores `asked`."""

    target: Target
    settings: ProbeSettings
    details: Mapping[str, float]
    seed: int
    device: str

    def by_descent(self, rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
        probe = _sgd_probe(self.settings, self.seed, self.device)
        epochs = max(1, int(self.details["epochs"]))
        probe.set_params(step=self.details["step"], epochs=epochs, patience=None)
        return _fit(self.target, rows, probe).margins(asked)

    def by_first_draw(self, rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
        fitted = _on_shots(self.target, rows, self.settings, self.seed, self.device)
        return next(fitted).margins(asked)

    def by_votes(self, rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
        (shares,) = _votes(self.target, rows, asked, (int(self.details["neighbours"]),))
        return np.log(shares + _UNVOTED)


@dataclass(frozen=True)
class Protocol:
    about: str  # completes "Scored by"
    run: Callable[[Target, ProbeSettings, int, str], Outcome]
    reads: str  # the settings that it uses, beside `metric`
    draws: bool = False  # whether the seed matters
    uses_gpu: bool = True
    # How to fit it again on fewer rows, unless it is a `LinearProbe` or no classifier.
    refit: Callable[[Refit, np.ndarray, np.ndarray], np.ndarray] | None = None

    @property
    def is_sgd(self) -> bool:
        return self.run is _descent


def _sgd(about: str, reads: str = "") -> Protocol:
    return Protocol(
        about,
        _descent,
        f"lam step decay average epochs patience {reads}",
        draws=True,
        refit=Refit.by_descent,
    )


PROTOCOLS = {
    "svm": Protocol("one-vs-rest linear SVMs on frozen features", _linear, "lam"),
    "logistic": Protocol("logistic regression on frozen features", _linear, "lam"),
    "knn": Protocol(
        "weighted nearest neighbours among frozen features",
        _nearest_neighbours,
        "",
        uses_gpu=False,
        refit=Refit.by_votes,
    ),
    "kshot": Protocol(
        "linear SVMs on a few examples of each class, averaged over repeated draws",
        _few_shot,
        "lam shots draws",
        draws=True,
        refit=Refit.by_first_draw,
    ),
    "retrieval": Protocol(
        "cosine retrieval, with each image as a query", _retrieval, "retrieved", uses_gpu=False
    ),
    "u-ovr": _sgd("one-vs-rest SGD"),
    "w-ovr": _sgd("one-vs-rest SGD with weighted positives", "rho"),
    "mul": _sgd("multiclass SGD"),
    "rnk": _sgd("ranking SGD"),
    "war": _sgd("weighted approximate ranking SGD"),
}


class ProbeSettings(Section):
    protocol: str = "svm"
    metric: Literal["accuracy", "mean_per_class_accuracy"] = "accuracy"
    parts: Literal["all", "chosen"] = "all"
    lam: PositiveFloat | None = None
    rho: Annotated[float, Field(gt=0, lt=1)] = 0.1
    step: Annotated[Listed[PositiveFloat], Field(min_length=1)] | None = None
    decay: bool = False
    average: bool = True
    epochs: PositiveInt = 50
    patience: NonNegativeInt = 3
    shots: PositiveInt = 5
    draws: Annotated[int, Field(ge=2)] = 10
    retrieved: PositiveInt = 10
    always_keyed = (
        "protocol metric lam rho step decay average epochs patience shots draws retrieved"
    )

    @model_validator(mode="after")
    def _consistent(self) -> ProbeSettings:
        if self.protocol not in PROTOCOLS:
            remedy = suggest(self.protocol, PROTOCOLS).removesuffix(".")
            raise ValueError(f"there is no protocol {self.protocol!r}. {remedy}")
        if self.decay and not self.lam:
            raise ValueError("a decaying step is 1 / (lam * t), so decay needs lam. Set it")
        if not self.patience and len(self.step or ()) > 1:
            raise ValueError("choosing among steps needs validation, so patience must be above 0")
        return self

    @property
    def measures(self) -> str:
        return f"map@{self.retrieved}" if self.protocol == "retrieval" else self.metric

    @property
    def about(self) -> str:
        return PROTOCOLS[self.protocol].about

    def in_effect(self) -> dict[str, Any]:
        """Give only what the protocol reads, so that changing the rest computes nothing anew."""
        own = PROTOCOLS[self.protocol].reads.split()
        return self.model_dump(include={"protocol", "metric", *own})
