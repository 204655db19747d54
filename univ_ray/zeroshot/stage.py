"""Scoring one zero-shot method in one scenario, with all the features in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Shards
from univ_ray.evaluation.metrics import averaged
from univ_ray.evaluation.stage import Vectors
from univ_ray.evaluation.target import Outcome, Scored
from univ_ray.keys import keyed
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location
from univ_ray.zeroshot.settings import EmbeddingSettings
from univ_ray.zeroshot.side_information import SideInformation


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

    def run(self, plan: Plan) -> Scored:
        data = self.vectors.shards, list(self.vectors.data.samples.classes), self.vectors.score_on
        how = self.vectors.data.groups, self.scenario, self.approach, plan.device
        return run_remotely(plan, _recognise, *data, *how, self.folder)


def _recognise(
    shards: Shards,
    classes: list[str],
    score_on: str,
    groups: np.ndarray | None,
    scenario: Scenario,
    approach: Approach,
    device: str,
    out: Location,
) -> Scored:
    from univ_ray.zeroshot import scenarios
    from univ_ray.zeroshot.methods import Estimator

    rows, features = shards.read_all()
    # By id: in the shards' order, other unseen images would shuffle the seen ones differently.
    order = np.argsort(rows["id"].to_numpy(), kind="stable")
    labels = single_labels(rows)[order]
    withheld = rows["split"].to_numpy()[order] == "test"
    unseen = np.array(scenario.unseen)
    if groups is not None:
        groups = groups[rows["row"].to_numpy()[order]]
    seed = scenario.split_seed
    whole = scenarios.Problem(features[order], labels, withheld, unseen, seed, groups)
    estimator = Estimator(
        approach.information, approach.early, approach.settings, classes, approach.seed, device
    )

    def outcome(problem: scenarios.Problem) -> Outcome:
        if scenario.shots:
            return scenarios.few_shot(problem, estimator, scenario.shots, scenario.draws)
        if scenario.generalised:
            return scenarios.generalised(problem, estimator)
        return scenarios.zero_shot(problem, estimator)

    if score_on == "val":
        return Outcome(averaged([outcome(f).measured for f in whole.folds()])).saved(out)
    return outcome(whole).saved(out)
