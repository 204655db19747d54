"""Scoring one zero-shot method in one scenario, with all the features in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Shards
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.examination import Exam
from univ_ray.evaluation.metrics import averaged
from univ_ray.evaluation.stage import Vectors
from univ_ray.evaluation.target import Outcome, Scored
from univ_ray.keys import keyed
from univ_ray.models.spec import probe_file
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location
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


class Recognition(Stage[Scored]):
    kind = "zeroshot"
    uses_gpu = True

    def __init__(
        self, label: str, vectors: Vectors, scenario: Scenario, approach: Approach
    ) -> None:
        inputs = {
            **vectors.inputs,
            **keyed(scenario),
            **keyed(approach.settings, approach.settings.in_effect(few_shot=bool(scenario.shots))),
            "sides": [one.key for one in approach.information],
            "early": approach.early,
            "seed": approach.seed,
        }
        cost = len(vectors.data.samples) * (scenario.draws + scenario.generalised)
        super().__init__(vectors.data.store, label, inputs, vectors.needs, cost)
        self.vectors = vectors
        self.scenario = scenario
        self.approach = approach

    @property
    def classifies(self) -> bool:
        return self.vectors.score_on == "test"  # Validation scores are means over folds.

    def run(self, plan: Plan) -> Scored:
        return run_remotely(plan, self._work().score, self.vectors.score_on, plan.device)

    def exam(self) -> Callable[[str], Exam]:
        return self._work().exam

    def _work(self) -> "_Work":
        data = self.vectors.data
        rows = self.vectors.shards, list(data.samples.classes), data.groups
        return _Work(*rows, self.scenario, self.approach, self.folder)


@dataclass(frozen=True)
class _Work:
    """What a worker does for a `Recognition`."""

    shards: Shards
    classes: list[str]
    groups: np.ndarray | None
    scenario: Scenario
    approach: Approach
    folder: Location

    def score(self, score_on: str, device: str) -> Scored:
        from univ_ray.zeroshot import scenarios

        scenario, estimator = self.scenario, self._estimator(device)
        whole, _ = self._problem()

        def outcome(problem: scenarios.Problem) -> Outcome:
            if scenario.shots:
                return scenarios.few_shot(problem, estimator, scenario.shots, scenario.draws)
            if scenario.generalised:
                return scenarios.generalised(problem, estimator)
            return scenarios.zero_shot(problem, estimator)

        if score_on == "val":
            folds = [outcome(fold).measured for fold in whole.folds()]
            return Outcome(averaged(folds)).saved(self.folder)
        return outcome(whole).saved(self.folder)

    def exam(self, device: str) -> Exam:
        """Calibrate on a fold of the seen classes, which stands in for the unseen ones."""
        from univ_ray.zeroshot import scenarios

        whole, ids = self._problem()
        classifier = Classifier.load(probe_file(self.folder))
        test, truth = scenarios.tested(whole, self.scenario.generalised, self.scenario.shots)
        fold = whole.folds()[0]
        estimator, shots = self._estimator(device), self.scenario.shots
        outcome = (
            scenarios.few_shot(fold, estimator, shots, 1)
            if shots
            else scenarios.zero_shot(fold, estimator)
        )
        held, held_truth = scenarios.tested(fold, False, shots)
        assert outcome.classifier
        margins = outcome.classifier.margins(fold.features[held])
        tested = ids[test].tolist(), classifier.margins(whole.features[test]), truth
        return Exam(classifier.classes, "single-label", (margins, held_truth), [tested], classifier)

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

    def _estimator(self, device: str) -> "Estimator":
        from univ_ray.zeroshot.methods import Estimator

        own = self.approach
        return Estimator(own.information, own.early, own.settings, self.classes, own.seed, device)
