"""A source problem: the label table that a network is trained on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from univ_ray.keys import key_values
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location, digest

LEFT_OUT = -1


@dataclass(frozen=True)
class Problem:
    """A label table: the images of class `c` get the label `group_of[c]`, or are left out."""

    group_of: list[int]
    groups: list[str]

    @classmethod
    def from_keys(cls, keys: Sequence[str], name: Callable[[str], str] = str) -> Problem:
        """Number the groups as they first appear, so that equal groupings have equal tables."""
        index = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return cls([index[key] for key in keys], [name(key) for key in index])

    @classmethod
    def of_only(cls, classes: Sequence[str], kept: Sequence[int]) -> Problem:
        """Keep the classes with these indices, and leave the others out."""
        index = {label: number for number, label in enumerate(sorted(kept))}
        group_of = [index.get(c, LEFT_OUT) for c in range(len(classes))]
        return cls(group_of, [classes[c] for c in index])


class ProblemStage(Stage[Problem]):
    """A stage whose result is a source problem."""

    kind = "problem"

    def labelling(self) -> tuple[np.ndarray, bool]:
        """Return a table of new labels, and whether its index is an image's row or its class."""
        return np.array(self.result.group_of), False


class GivenProblem(ProblemStage):
    """A label table that is known without computing anything."""

    def __init__(self, store: Location, name: str, problem: Problem) -> None:
        super().__init__(store, name, {"table": digest(key_values(problem))})
        self._problem = problem

    def run(self, plan: Plan) -> Problem:
        return self._problem
