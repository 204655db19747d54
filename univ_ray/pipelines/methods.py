"""From a method's recipe to its networks. recipes.yaml holds the built-in recipes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from univ_ray.config import read_config, validated, with_options
from univ_ray.errors import InputError, suggest
from univ_ray.pipelines.comparison import Model
from univ_ray.pipelines.workshop import PROBLEMS, Workshop
from univ_ray.runtime.derived import Reduced, Tapped
from univ_ray.runtime.stages import NetworkStage, with_needs
from univ_ray.runtime.train import Train
from univ_ray.settings import MethodRecipe, MuldipSettings

_GROWN_LAYERS = {"grow": 1, "grow-deeper": 2}


@functools.cache
def built_in_recipes() -> dict[str, MethodRecipe]:
    listed = read_config(Path(__file__).with_name("recipes.yaml"))
    return {name: MethodRecipe.model_validate(steps) for name, steps in listed.items()}


def recipe_named(method: str, settings: MuldipSettings) -> MethodRecipe:
    """`muldip:narrow=false` is that recipe with that change."""
    if taken := settings.recipes.keys() & built_in_recipes().keys():
        raise InputError(f"recipes.{min(taken)}: a built-in method has that name. Choose another.")
    known, (name, options) = built_in_recipes() | settings.recipes, with_options(method)
    if name not in known and name in PROBLEMS:
        raise InputError(
            f"methods: {name!r} is a source problem. Give reference:problems={name}, or a recipe."
        )
    if name not in known:
        raise InputError(f"methods: there is no method {name!r}. {suggest(name, known)}")
    recipe = validated(MethodRecipe, known[name].model_dump() | options, f"{method}: ")
    if not (recipe.then or recipe.distil):
        for key in recipe.model_dump(include={"alpha", "epochs", "narrow"}, exclude_none=True):
            raise InputError(f"{method}: {key} is for a second phase, and it has none. Set `then`.")
    return recipe


def chosen_recipes(settings: MuldipSettings) -> dict[str, MethodRecipe]:
    """Universality is measured against the reference, so that is always there."""
    return {name: recipe_named(name, settings) for name in ["reference", *settings.methods]}


def build(recipe: MethodRecipe, shop: Workshop) -> Model:
    if recipe.control_of:
        return _control(recipe_named(recipe.control_of, shop.settings), shop)
    trained = _first_phase(recipe, shop)
    if recipe.then:
        trained = [_second_phase(recipe, shop, trained, index) for index in range(len(trained))]
    if recipe.distil:
        trained = [_student(recipe, shop, trained)]
    return _frozen(recipe, shop, trained)


def _first_phase(recipe: MethodRecipe, shop: Workshop) -> list[Train]:
    courses = shop.courses(recipe.problems)
    if not recipe.joint:
        names = [course.name for course in courses]
        return [shop.network(c, replica=names[:i].count(c.name)) for i, c in enumerate(courses)]
    if len({(course.data.key, course.variation) for course in courses}) > 1:
        raise InputError(f"joint={recipe.joint} needs problems that label the same images.")
    name = "multi-task" if recipe.joint == "softmax" else "multi-label"
    labels = [stage for course in courses for stage in course.labels]
    return [shop.network(replace(courses[0], name=name, labels=labels), loss=recipe.joint)]


def _second_phase(recipe: MethodRecipe, shop: Workshop, trained: list[Train], index: int) -> Train:
    fsft, first, step = shop.settings.fsft, trained[index], recipe.then or ""
    alpha, epochs = fsft.alpha if recipe.alpha is None else recipe.alpha, _epochs(recipe, shop)
    if step in _GROWN_LAYERS:
        return shop.retrained(first, step, epochs, kept_rate=alpha, grow=_GROWN_LAYERS[step])

    # Narrowed, the necks together are as wide as one network's.
    parts = len(trained) if (fsft.narrow if recipe.narrow is None else recipe.narrow) else 1
    width = max(1, (first.recipe.width + parts - 1 - index % parts) // parts)
    if step == "fsft":
        label = "FSFT" + f" at {alpha:g}" * (alpha != fsft.alpha)
        label += f" (1/{parts} width)" * (parts > 1)
        return shop.retrained(first, label, epochs, kept_rate=alpha, width=width)
    course, *others = shop.courses([step])
    if others:
        raise InputError(f"then={step} is several problems, and a second phase has one.")
    return shop.retrained(first, f"then {step}", epochs, course, kept_rate=alpha, width=width)


def _student(recipe: MethodRecipe, shop: Workshop, teachers: list[Train]) -> Train:
    """It starts from the first teacher's backbone."""
    (course,), epochs = shop.courses(["original"]), _epochs(recipe, shop)
    rate = shop.reference().recipe.kept_rate if recipe.alpha is None else recipe.alpha
    changes = {"kept_rate": rate, "width": shop.source.width, "grow": 0}
    return shop.retrained(teachers[0], "distilled", epochs, course, teachers, **changes)


def _epochs(recipe: MethodRecipe, shop: Workshop) -> int:
    full = shop.settings.train.epochs
    if recipe.epochs == "all":
        return full
    return recipe.epochs or shop.settings.fsft.epochs or math.ceil(full / 2)


def _frozen(recipe: MethodRecipe, shop: Workshop, trained: Sequence[NetworkStage]) -> Model:
    if recipe.readout:
        trained = [Tapped(network, shop.settings.readout) for network in trained]
    if recipe.reduce:
        width = shop.source.width if recipe.reduce == "reference" else recipe.reduce
        return Model([Reduced(trained, shop.source.data, width)])
    return Model(trained, normalize=not recipe.readout)  # A read-out evens its parts itself.


def _control(other: MethodRecipe, shop: Workshop) -> Model:
    """Seeds of the reference that cost at least as much to train, read out in the same way."""
    if other.control_of:
        raise InputError("control_of names a method that is itself a control. Name another.")
    stages = with_needs(build(other, shop).networks)
    cost = sum(stage.cost for stage in stages if isinstance(stage, Train))
    count = math.ceil(round(cost / shop.reference().cost, 6))
    return _frozen(other, shop, [shop.reference(replica) for replica in range(count)])
