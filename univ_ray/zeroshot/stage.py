"""Scoring one zero-shot method in one scenario, with all the features in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Shards
from univ_ray.evaluation.class_vectors import ClassVectors
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.metrics import average_draws
from univ_ray.evaluation.mistakes import tabulate_predictions
from univ_ray.evaluation.outcome import Diagnostics, Outcome, calibrate_and_test
from univ_ray.evaluation.stage import Evaluation
from univ_ray.evaluation.target import Target
from univ_ray.evaluation.vectors import Vectors
from univ_ray.keys import key_values
from univ_ray.zeroshot.names import StoredNames
from univ_ray.zeroshot.settings import EmbeddingSettings
from univ_ray.zeroshot.side_information import SideInformation

if TYPE_CHECKING:
    from univ_ray.zeroshot.methods import Estimator
    from univ_ray.zeroshot.scenarios import Problem


@dataclass(frozen=True)
class Scenario:
    unseen: list[bool]  # by class
    split_seed: int
    generalised: bool = False
    shots: int = 0
    draws: int = 1
    always_keyed = "generalised shots draws"


@dataclass(frozen=True)
class Approach:
    information: Sequence[SideInformation]
    early: bool
    settings: EmbeddingSettings
    seed: int


class Recognition(Evaluation):
    """Fits and evaluates one zero-shot method in one scenario."""

    kind = "zeroshot"

    def __init__(
        self,
        label: str,
        vectors: Vectors,
        scenario: Scenario,
        approach: Approach,
        names: ClassVectors | None = None,
    ) -> None:
        inputs = {
            **key_values(scenario),
            **key_values(
                approach.settings, approach.settings.in_effect(few_shot=bool(scenario.shots))
            ),
            "sides": [source.key for source in approach.information],
            "early": approach.early,
            "seed": approach.seed,
        }
        fits = scenario.draws + scenario.generalised
        super().__init__(label, vectors, inputs, [names] if names else [], fits)
        self.names = names
        self.scenario = scenario
        self.approach = approach
        self.classifies = vectors.score_on == "test"  # Validation scores are means over folds.

    def work(self) -> Callable[[str], Outcome]:
        data = self.vectors.data
        rows = self.vectors.shards, list(data.samples.classes), data.groups
        names = StoredNames(self.names.file, self.names.columns) if self.names else None
        return _Work(*rows, self.scenario, self.approach, self.vectors.score_on, names).evaluate


@dataclass(frozen=True)
class _Work:
    """What a worker does for a `Recognition`."""

    shards: Shards
    classes: list[str]
    groups: np.ndarray | None
    scenario: Scenario
    approach: Approach
    score_on: str
    names: StoredNames | None

    def evaluate(self, device: str) -> Outcome:
        from univ_ray.zeroshot import scenarios

        whole, ids = self._problem()
        scenario, estimator = self.scenario, self._estimator(whole, device)

        def fit(problem: scenarios.Problem, generalised: bool, draws: int) -> Outcome:
            if scenario.shots:
                return scenarios.few_shot(problem, estimator, scenario.shots, draws)
            if generalised:
                return scenarios.generalised(problem, estimator)
            return scenarios.zero_shot(problem, estimator)

        def test_rows(
            problem: scenarios.Problem, outcome: Outcome, generalised: bool
        ) -> tuple[Target, np.ndarray]:
            assert outcome.classifier
            rows, truth = scenarios.select_test_rows(problem, generalised, scenario.shots)
            features, splits = problem.features[rows], np.full(len(truth), "test")
            target = Target(features, truth, splits, classifier.classes, "single-label")
            image_ids = ids[rows] if problem is whole else None
            return replace(target, ids=image_ids), outcome.classifier.margins(features)

        if self.score_on == "val":
            folds = [fit(fold, scenario.generalised, scenario.draws) for fold in whole.folds()]
            return Outcome(average_draws([outcome.measured for outcome in folds]))
        outcome = fit(whole, scenario.generalised, scenario.draws)
        assert outcome.classifier
        classifier = outcome.classifier
        tests = [test_rows(whole, outcome, scenario.generalised)]
        if not whole.has_folds:
            return _predict_uncalibrated(outcome, classifier, *tests[0])
        # A fold of the seen classes stands in for the unseen ones, to calibrate on.
        fold = whole.folds()[0]
        held_out = test_rows(fold, fit(fold, generalised=False, draws=1), generalised=False)
        calibrated = calibrate_and_test(held_out, tests, "accuracy", classifier)
        return replace(calibrated, measured=outcome.measured, details=outcome.details)

    def _problem(self) -> tuple["Problem", np.ndarray]:
        """Read the problem, and its rows' ids."""
        from univ_ray.zeroshot.scenarios import Problem

        rows, features = self.shards.read_all()
        # By id: in the shards' order, other unseen images would shuffle the seen ones differently.
        order = np.argsort(rows["id"].to_numpy(), kind="stable")
        rows = rows.take(order)
        withheld = rows["split"].to_numpy() == "test"
        groups = None if self.groups is None else self.groups[rows["row"].to_numpy()]
        unseen, seed = np.array(self.scenario.unseen), self.scenario.split_seed
        problem = Problem(features[order], single_labels(rows), withheld, unseen, seed, groups)
        return problem, rows["id"].to_numpy()

    def _estimator(self, problem: "Problem", device: str) -> "Estimator":
        from univ_ray.zeroshot.methods import Estimator

        names = None
        if self.names:
            seen = problem.features[~problem.novel & ~problem.withheld]
            names = self.names.read(seen if len(seen) else problem.features)
        approach = self.approach
        method = approach.information, approach.early, approach.settings
        return Estimator(*method, self.classes, approach.seed, device, names)


def _predict_uncalibrated(
    outcome: Outcome, classifier: Classifier, test: Target, margins: np.ndarray
) -> Outcome:
    """Add the predictions of names alone, where no seen class is there to calibrate on."""
    assert test.ids is not None
    batch = test.ids.tolist(), margins, test.truth
    predictions, mistakes = tabulate_predictions([batch], test.classes, classifier.calibrated)
    # No row is held out. That score only ranks the methods, of which there is one.
    return replace(outcome, diagnostics=Diagnostics(0.0, mistakes), predictions=predictions)
