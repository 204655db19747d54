"""Describes one seed's source problems, and the networks that are trained on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from univ_ray.data.ingest import DataStage, Ingest
from univ_ray.errors import InputError, suggest
from univ_ray.models.derived import SplitPointSearch
from univ_ray.models.features import Features
from univ_ray.models.stages import Import
from univ_ray.muldip.problem_stages import (
    FinerProblem,
    NamedProblem,
    SelectedProblem,
    Subset,
)
from univ_ray.muldip.source import Source
from univ_ray.storage import digest
from univ_ray.training import groupings
from univ_ray.training.clustering import ClusteredProblem
from univ_ray.training.data import TrainingSet
from univ_ray.training.fine_tuning import fine_tune
from univ_ray.training.problems import GivenProblem, Problem, ProblemStage
from univ_ray.training.settings import VARIATIONS, Depth, TrainingSpec
from univ_ray.training.stage import Train

# Steps that suit a network trained from scratch would undo a pretrained one.
_PRETRAINED_LR_MULTIPLIER = 0.1


@dataclass(frozen=True)
class SourceProblem:
    """What one network is trained on."""

    name: str
    data: DataStage
    labels: Sequence[ProblemStage]
    variation: str | None = None


class Builder:
    """Describes one seed's stages. Equal descriptions have equal keys, and are trained once."""

    def __init__(self, source: Source, seed: int) -> None:
        self.source = source
        self.settings = source.settings
        self.seed = seed

    def problems(self, names: Sequence[str]) -> list[SourceProblem]:
        return [problem for name in names for problem in self._problems(name)]

    def network(self, problem: SourceProblem, replica: int = 0, **changes: Any) -> Train:
        """Describe a network trained on `problem`, with `changes` to its `TrainingSpec`."""
        source, settings = self.source, self.settings
        name, label = self._names(problem, replica)
        multiplier = _PRETRAINED_LR_MULTIPLIER if source.pretrained else 1.0
        spec = TrainingSpec(source.spec, settings.train, self._seed(name), source.width, multiplier)
        spec = replace(spec, variation=problem.variation, **changes)
        sets = [TrainingSet(problem.data, problem.labels)]
        return Train(label, sets, spec, source.pretrained, resources=settings.resources)

    def top_blocks(self, pretrained: Import, problem: SourceProblem, replica: int = 0) -> Train:
        """Describe a copy of the pretrained network whose top blocks are trained on `problem`."""
        settings = self.settings
        self._check_relabels("top", problem)
        search = SplitPointSearch(pretrained, settings.top.share)
        cached = Features(pretrained, self.source.data, settings.precision, activations_at=search)
        name, label = self._names(problem, replica)
        sets = [TrainingSet(cached, problem.labels)]
        seed = self._seed(name)
        return Train.from_activations(f"{label} top", sets, settings.top, seed, settings.resources)

    def fine_tuned(
        self, pretrained: Import, depth: Depth, problem: SourceProblem, replica: int = 0
    ) -> Train:
        """Describe a copy of the pretrained network that is fine-tuned on `problem`."""
        settings = self.settings
        self._check_relabels("finetune", problem)
        frozen = Features(pretrained, self.source.data, settings.precision)
        name, label = self._names(problem, replica)
        return fine_tune(
            f"{label} fine-tuned ({depth})",
            [TrainingSet(problem.data, problem.labels, frozen_features=frozen)],
            pretrained,
            settings.finetune.model_copy(update={"depth": depth}),
            self._seed(name),
            settings.resources,
            settings.train.precision,
        )

    def reference(self, replica: int = 0) -> Train:
        return self.network(self._problems("original")[0], replica)

    def second_phase(
        self,
        first: Train,
        step: str,
        epochs: int,
        problem: SourceProblem | None = None,
        teachers: Sequence[Train] = (),
        **changes: Any,
    ) -> Train:
        """Describe a second phase, by default on the same problem, with `changes` to its spec."""
        settings = first.recipe.settings.model_copy(update={"epochs": epochs})
        spec = replace(first.recipe, settings=settings, seed=first.recipe.seed + 1, **changes)
        if problem:
            spec = replace(spec, variation=problem.variation, loss="softmax")
        sets = [TrainingSet(problem.data, problem.labels)] if problem else first.sets
        return Train(f"{first.label} {step}", sets, spec, first, teachers, first.resources)

    def _problems(self, name: str) -> list[SourceProblem]:
        source, settings = self.source, self.settings
        if name == "groupings":
            chosen = settings.groupings or [*source.tables, "clustering"]
            return self.problems([other for other in chosen if other != "groupings"])
        if name in VARIATIONS:
            return [replace(self._problems("original")[0], name=name, variation=name)]
        if name == "parts":
            parts = groupings.by_splitting(source.classes, settings.parts, self.seed)
            stages = [self._given(f"part {i}", part) for i, part in enumerate(parts, start=1)]
            share = 1 / len(parts)
            return [SourceProblem(s.label, Subset(source.data, s, share), [s]) for s in stages]
        if name == "selected":
            pool = source.extra if settings.extra else source.data
            stage = SelectedProblem(self.features(pool), settings.ftdg, self.seed)
            return [SourceProblem(name, Subset(pool, stage), [stage])]
        if name in ("added", "added-generic"):
            by_class = Problem.from_keys(source.enlarged.samples.classes)
            table = by_class if name == "added" else source.with_extra_groups()
            return [SourceProblem(name, source.enlarged, [self._given(name, table)])]
        if name not in _RELABELLINGS:
            raise InputError(f"There is no source problem {name!r}. {suggest(name, PROBLEMS)}")
        labels = _RELABELLINGS[name](self)
        if isinstance(labels, Problem):
            labels = self._given(name, labels)
        return [SourceProblem(name, source.data, [labels])]

    def _check_relabels(self, step: str, problem: SourceProblem) -> None:
        if problem.variation or problem.data is not self.source.data:
            raise InputError(
                f"{step} needs problems that only relabel the source, unlike {problem.name}."
            )

    def _given(self, name: str, table: Problem) -> ProblemStage:
        if len(table.groups) < 2:
            raise InputError(
                f"The {name} grouping puts every class in {table.groups[0]!r}, which leaves "
                "nothing to learn. Choose finer groups, or a deeper hierarchy.level."
            )
        return GivenProblem(self.source.store, name, table)

    def features(self, data: Ingest) -> Features:
        """Describe the reference network's features of a data set."""
        return Features(self.reference(), data, self.settings.precision)

    def _names(self, problem: SourceProblem, replica: int) -> tuple[str, str]:
        """Return the name that seeds a network, and its label."""
        name = f"{problem.name} {replica + 1}" if replica else problem.name
        return name, f"{name}, seed {self.seed}" if len(self.settings.every_seed) > 1 else name

    def _seed(self, name: str) -> int:
        """Derive a seed from the name, so that adding a network leaves the others' stages alone."""
        return int(digest([self.seed, name]), 16) % 2**31


# The source problems that give the source's images other labels: a table, or a stage to find one.
_RELABELLINGS: dict[str, Callable[[Builder], Problem | ProblemStage]] = {
    "original": lambda b: Problem.from_keys(b.source.classes),
    "categorical": lambda b: b.source.grouping("categorical"),
    "superordinate": lambda b: b.source.grouping("superordinate"),
    "hierarchical": lambda b: b.source.grouping("hierarchical"),
    "random": lambda b: groupings.at_random(len(b.source.classes), b.source.clusters, b.seed),
    "clustering": lambda b: ClusteredProblem(b.features(b.source.data), b.source.clusters, b.seed),
    "finer": lambda b: FinerProblem(b.features(b.source.data), b.settings.subclasses),
    "names": lambda b: NamedProblem(
        b.source.store,
        b.source.class_names,
        b.settings.encoder,
        b.source.clusters,
        b.seed,
        b.source.data.samples.earlier,
    ),
}
PROBLEMS = (*_RELABELLINGS, *VARIATIONS, "parts", "added", "added-generic", "selected", "groupings")
