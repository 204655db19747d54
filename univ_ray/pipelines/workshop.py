"""What methods are made from: one seed's source problems, and networks trained on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from univ_ray.errors import InputError, suggest
from univ_ray.networks.spec import VARIATIONS
from univ_ray.pipelines.source import Source
from univ_ray.problems import groupings
from univ_ray.problems.given import NEEDED_SETTING
from univ_ray.problems.groupings import Problem
from univ_ray.runtime import problems
from univ_ray.runtime.features import Features
from univ_ray.runtime.ingest import DataStage, Ingest
from univ_ray.runtime.problems import ProblemStage
from univ_ray.runtime.train import Recipe, Train
from univ_ray.storage import digest

PROBLEMS = (
    *("original", *NEEDED_SETTING, "clustering", "names", "random", "finer", *VARIATIONS),
    *("parts", "added", "added-generic", "selected", "groupings"),
)
# Steps that suit a network trained from scratch would undo a pretrained one.
_PRETRAINED_RATE = 0.1


@dataclass(frozen=True)
class Course:
    """What one network is trained on."""

    name: str
    data: DataStage
    labels: Sequence[ProblemStage]
    variation: str | None = None


class Workshop:
    """It only describes stages. Equal descriptions have equal keys, and are trained once."""

    def __init__(self, source: Source, seed: int) -> None:
        self.source, self.settings, self.seed = source, source.settings, seed

    def courses(self, names: Sequence[str]) -> list[Course]:
        return [course for name in names for course in self._courses(name)]

    def network(self, course: Course, replica: int = 0, **changes: Any) -> Train:
        """`changes` are to the `Recipe`."""
        source, name = self.source, f"{course.name} {replica + 1}" if replica else course.name
        rate = _PRETRAINED_RATE if source.pretrained else 1.0
        recipe = Recipe(source.spec, self.settings.train, self._seed(name), source.width, rate)
        recipe = replace(recipe, variation=course.variation, **changes)
        label = f"{name}, seed {self.seed}" if len(self.settings.every_seed) > 1 else name
        resources = self.settings.resources
        return Train(
            label, course.data, course.labels, recipe, source.pretrained, resources=resources
        )

    def reference(self, replica: int = 0) -> Train:
        return self.network(self._courses("original")[0], replica)

    def retrained(
        self,
        first: Train,
        step: str,
        epochs: int,
        course: Course | None = None,
        teachers: Sequence[Train] = (),
        **changes: Any,
    ) -> Train:
        """A second phase, by default on the same problem. `changes` are to the `Recipe`."""
        settings = first.recipe.settings.model_copy(update={"epochs": epochs})
        recipe = replace(first.recipe, settings=settings, seed=first.recipe.seed + 1, **changes)
        if course:
            recipe = replace(recipe, variation=course.variation, loss="softmax")
        data, labels = (course.data, course.labels) if course else (first.source, first.problems)
        return Train(
            f"{first.label} {step}", data, labels, recipe, first, teachers, first.resources
        )

    def _courses(self, name: str) -> list[Course]:
        source, settings = self.source, self.settings
        if name == "groupings":
            chosen = settings.groupings or [*source.tables, "clustering"]
            return self.courses([one for one in chosen if one != "groupings"])
        if name in VARIATIONS:
            return [replace(self._courses("original")[0], name=name, variation=name)]
        if name == "parts":
            parts = groupings.by_splitting(source.classes, settings.parts, self.seed)
            stages = [self._given(f"part {i}", part) for i, part in enumerate(parts, start=1)]
            return [
                Course(s.label, problems.Subset(source.data, s, 1 / len(parts)), [s])
                for s in stages
            ]
        if name == "selected":
            pool = source.extra if settings.extra else source.data
            stage = problems.SelectedProblem(self._seen(pool), settings.ftdg, self.seed)
            return [Course(name, problems.Subset(pool, stage), [stage])]
        if name in ("added", "added-generic"):
            own = Problem.from_keys(source.enlarged.samples.classes)
            table = own if name == "added" else source.with_extra_groups()
            return [Course(name, source.enlarged, [self._given(name, table)])]
        return [Course(name, source.data, [self._relabelling(name)])]

    def _relabelling(self, name: str) -> ProblemStage:
        """Another label for each of the source's images."""
        source, seed, clusters = self.source, self.seed, self.source.clusters
        match name:
            case "original":
                return self._given(name, Problem.from_keys(source.classes))
            case "random":
                return self._given(name, groupings.at_random(len(source.classes), clusters, seed))
            case "clustering":
                return problems.ClusteredProblem(self._seen(source.data), clusters, seed)
            case "finer":
                return problems.FinerProblem(self._seen(source.data), self.settings.subclasses)
            case "names":
                names, encoder = source.class_names, self.settings.encoder
                return problems.NamedProblem(source.store, names, encoder, clusters, seed)
        if name in source.tables:
            return self._given(name, source.tables[name])
        if name in NEEDED_SETTING:
            raise InputError(f"The {name} grouping needs hierarchy.{NEEDED_SETTING[name]}. Set it.")
        raise InputError(f"There is no source problem {name!r}. {suggest(name, PROBLEMS)}")

    def _given(self, name: str, table: Problem) -> ProblemStage:
        if len(table.groups) < 2:
            raise InputError(
                f"The {name} grouping puts every class in {table.groups[0]!r}, which leaves "
                "nothing to learn. Choose finer groups, or a deeper hierarchy.level."
            )
        return problems.GivenProblem(self.source.store, name, table)

    def _seen(self, data: Ingest) -> Features:
        return Features(self.reference(), data, self.settings.precision)

    def _seed(self, name: str) -> int:
        """From the name, so that adding a network leaves the others' seeds, and stages, alone."""
        return int(digest([self.seed, name]), 16) % 2**31
