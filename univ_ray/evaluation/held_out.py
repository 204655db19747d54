"""The exam of a protocol's classifier: fitted again without some of its rows, and tried on them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.examination import Exam, learning_curve
from univ_ray.evaluation.familiarity import Familiarity
from univ_ray.evaluation.protocols import PROTOCOLS, ProbeSettings, Refit
from univ_ray.evaluation.target import Scored, Target

_FOLDS = 10
_ENOUGH_ROWS = 1000  # for one temperature; further folds are not fitted
_MOST_ROWS = 20_000  # of a fold; they are in a shuffled order


@dataclass(frozen=True)
class Examiner:
    settings: ProbeSettings
    scored: Scored
    seed: int
    factors: np.ndarray | None  # see `Vectors.factors`
    # Whether a network trained on the training split. Only validation rows are then held out.
    seen: bool

    def exam(
        self, whole: Target, ids: list[str], classifier: Classifier | None, device: str
    ) -> Exam:
        from univ_ray.linear.base import stratified_folds
        from univ_ray.linear.refits import Refits

        target = whole
        if (factors := self.factors) is not None:
            target = replace(whole, features=whole.features[:, factors > 0] * factors[factors > 0])
        known = target.splits != "test"
        features, truth = target.features[known], target.truth[known]
        groups = np.arange(len(truth)) if target.groups is None else target.groups[known]
        validated = target.splits[known] == "val"
        is_fair = validated if self.seen and validated.any() else np.ones(len(truth), bool)

        details = self.scored.details
        loss = "logistic" if self.settings.protocol == "logistic" else "squared_hinge"
        penalty = details["lambda"] * len(truth) if "lambda" in details else 1.0
        refits = Refits(features, truth, len(target.classes), loss, penalty, device)
        margins, folds = refits.margins, [validated]
        if refit := PROTOCOLS[self.settings.protocol].refit:
            margins = partial(
                refit, Refit(target.of(known), self.settings, details, self.seed, device)
            )
        else:
            own_groups = None if target.groups is None else groups
            folds = stratified_folds(truth, _FOLDS, own_groups, seed=0) or folds
        scores = []
        labels: list[np.ndarray] = []
        for held in folds:
            if sum(map(len, labels)) < _ENOUGH_ROWS and (asked := held & is_fair).any():
                rows = np.flatnonzero(asked)[:_MOST_ROWS]
                scores.append(margins(~held, features[rows]))
                labels.append(truth[rows])

        test = target.features[~known]
        every = np.ones(len(truth), bool)
        tested = classifier.margins(whole.features[~known]) if classifier else margins(every, test)
        curve = learning_curve(refits, target, test, self.settings.metric)
        if classifier:
            counts = np.array(list(map(len, target.members(known))))
            curve.append((float(counts[counts > 0].mean()), self.scored.score))
        return Exam(
            target.classes,
            target.task,
            (np.concatenate(scores), np.concatenate(labels)),
            [(np.array(ids, object)[~known].tolist(), tested, target.truth[~known])],
            classifier,
            Familiarity.fit(whole.features[known], factors, groups, is_fair),
            curve,
        )
