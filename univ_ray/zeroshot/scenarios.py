"""Zero-shot, generalised zero-shot and few-shot: their training rows, test rows and scores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

from univ_ray.data.draws import stratified_choice
from univ_ray.data.splits import VALIDATION_SHARE
from univ_ray.evaluation import metrics
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import Grouping, Measured, Predictions
from univ_ray.evaluation.outcome import Outcome
from univ_ray.zeroshot.methods import Estimator

FOLDS = 4
_METRIC = "mean_per_class_accuracy"
_HANDICAPS = 200


@dataclass(frozen=True)
class Problem:
    features: np.ndarray
    labels: np.ndarray
    withheld: np.ndarray  # by row: in the data's own test split
    unseen: np.ndarray  # by class
    seed: int  # of the splits
    groups: np.ndarray | None = None  # by row, unless each stands alone

    @property
    def novel(self) -> np.ndarray:
        """A mask of the rows of unseen classes."""
        return self.unseen[self.labels]

    def rows(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.features[kept], self.labels[kept]

    def groups_of(self, kept: np.ndarray) -> np.ndarray | None:
        return None if self.groups is None else self.groups[kept]

    def grouping(self, test: np.ndarray) -> Grouping | None:
        """Return the `test` rows' groups. One that also has a training row counts as leaked."""
        return Grouping.of(self.groups, test, ~self.novel & ~self.withheld)

    def draw(self, among: np.ndarray, share: float) -> np.ndarray:
        chosen = np.zeros(len(among), bool)
        rng = np.random.default_rng(self.seed)
        chosen[among] = stratified_choice(self.labels[among], share, rng, self.groups_of(among))
        return chosen

    @property
    def has_folds(self) -> bool:
        """Whether two seen classes have training rows, which can then stand in for unseen ones."""
        return len(np.unique(self.labels[~self.novel & ~self.withheld])) >= 2

    def folds(self) -> list[Problem]:
        """Make cross-validation problems in which each seen class is unseen once."""
        features, labels = self.rows(~self.novel & ~self.withheld)
        classes = np.random.default_rng(self.seed).permutation(np.unique(labels))
        parts = np.array_split(classes, min(FOLDS, len(classes) // 2))
        every, none = np.arange(len(self.unseen)), np.zeros(len(labels), bool)
        groups = self.groups_of(~self.novel & ~self.withheld)
        hidden = (np.isin(every, part) for part in parts)
        return [Problem(features, labels, none, unseen, self.seed, groups) for unseen in hidden]


def zero_shot(problem: Problem, estimator: Estimator) -> Outcome:
    classifier = estimator.fit(*problem.rows(~problem.novel & ~problem.withheld))
    measured = _among_unseen(problem, classifier, problem.novel)
    scores = measured.scores | _attribute_scores(problem, estimator, classifier)
    return Outcome(replace(measured, scores=scores), {}, classifier.among(problem.unseen))


def few_shot(problem: Problem, estimator: Estimator, shots: int, draws: int) -> Outcome:
    """Test on half of each unseen class, with shots drawn from the other half."""
    test, _ = select_test_rows(problem, False, shots)
    rng = np.random.default_rng(problem.seed)
    pool = np.flatnonzero(problem.novel & ~test)
    by_draw = []
    for _ in range(draws):
        known = ~problem.novel & ~problem.withheld
        for label in np.flatnonzero(problem.unseen):
            known[rng.permutation(pool[problem.labels[pool] == label])[:shots]] = True
        classifier = estimator.fit(*problem.rows(known), few_shot=True)
        by_draw.append(_among_unseen(problem, classifier, test))
    return Outcome(metrics.average_draws(by_draw), {}, classifier.among(problem.unseen))


def generalised(problem: Problem, estimator: Estimator) -> Outcome:
    """Test among all classes, with the seen ones' scores lowered (Chao et al., 2016)."""
    problem = _with_seen_test_rows(problem)
    handicap = 0.0  # Without training, the seen classes have no advantage.
    if estimator.is_trained:
        handicap = _best_handicap(_with_seen_test_rows(problem.folds()[0]), estimator)
    classifier, labels, scores = _score_among_all(problem, estimator)
    lowered = np.float32(handicap) * ~problem.unseen
    right = (scores - lowered).argmax(1) == labels
    novel = problem.unseen[labels]
    grouping = problem.grouping(problem.novel | problem.withheld)
    measured = metrics.measure(partial(_harmonic, labels, right, novel), len(labels), grouping)
    calibrated = replace(classifier, biases=classifier.biases - lowered)
    return Outcome(measured, {"handicap": handicap}, calibrated)


def select_test_rows(
    problem: Problem, generalised: bool, shots: int
) -> tuple[np.ndarray, np.ndarray]:
    """Mask a scenario's test rows, and give their classes as its classifier numbers them."""
    if generalised:
        test = problem.novel | _with_seen_test_rows(problem).withheld
        return test, problem.labels[test]
    test = problem.draw(problem.novel, 0.5) if shots else problem.novel
    return test, problem.unseen.cumsum()[problem.labels[test]] - 1


def _among_unseen(problem: Problem, classifier: Classifier, test: np.ndarray) -> Measured:
    features, labels = problem.rows(test)
    truth = problem.unseen.cumsum()[labels] - 1
    scores = classifier.among(problem.unseen).margins(features)
    return Predictions.of(truth, scores, "single-label").measured(_METRIC, problem.grouping(test))


def _attribute_scores(
    problem: Problem, estimator: Estimator, classifier: Classifier
) -> dict[str, float]:
    """Measure the mean AUC of the attributes that some unseen classes have and some lack."""
    embedding = classifier.embedding
    features, labels = problem.rows(problem.novel)
    if "attributes" not in embedding or embedding["axes"] is not None:
        return {}
    present = (estimator.vectors[0] > embedding["threshold"])[labels]
    varied = present.any(0) & ~present.all(0)
    if not varied.any():
        return {}
    scores = features @ embedding["weights"][varied].T
    areas = [roc_auc_score(*pair) for pair in zip(present[:, varied].T, scores.T, strict=True)]
    return {"attribute_auc": 100 * float(np.mean(areas))}


def _with_seen_test_rows(problem: Problem) -> Problem:
    if (problem.withheld & ~problem.novel).any():
        return problem
    return replace(problem, withheld=problem.draw(~problem.novel, VALIDATION_SHARE))


def _score_among_all(
    problem: Problem, estimator: Estimator
) -> tuple[Classifier, np.ndarray, np.ndarray]:
    test = problem.novel | problem.withheld
    classifier = estimator.fit(*problem.rows(~test))
    features, labels = problem.rows(test)
    absent = np.bincount(problem.labels, minlength=len(problem.unseen)) == 0  # from a fold
    return classifier, labels, np.where(absent, -np.inf, classifier.margins(features))


def _best_handicap(fold: Problem, estimator: Estimator) -> float:
    _, labels, scores = _score_among_all(fold, estimator)
    seen, unseen = (np.where(mask, scores, -np.inf) for mask in (~fold.unseen, fold.unseen))
    leads = seen.max(1) - unseen.max(1)
    guesses = (seen.argmax(1), unseen.argmax(1))
    once = np.ones((1, len(labels)), int)

    def harmonic_mean(handicap: float) -> float:
        right = np.where(leads > handicap, *guesses) == labels
        return float(_harmonic(labels, right, fold.unseen[labels], once)["harmonic_mean"][0])

    return max(np.quantile(leads, np.linspace(0, 1, _HANDICAPS)).tolist(), key=harmonic_mean)


def _harmonic(
    labels: np.ndarray, right: np.ndarray, novel: np.ndarray, counts: np.ndarray
) -> dict[str, np.ndarray]:
    seen, unseen = (
        metrics.mean_per_class(labels, right, counts * side) for side in (~novel, novel)
    )
    mean = 2 * seen * unseen / (seen + unseen).clip(min=1e-12)
    return {"harmonic_mean": mean, "seen_accuracy": seen, "unseen_accuracy": unseen}
