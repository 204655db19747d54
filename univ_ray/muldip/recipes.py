"""From a method's recipe to its networks. recipes.yaml holds the built-in recipes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from univ_ray.config import Preset, read_config, variant
from univ_ray.errors import InputError
from univ_ray.jobs.comparison import Model
from univ_ray.models.derived import Mixed, Tapped
from univ_ray.models.stages import NetworkStage
from univ_ray.muldip.builder import PROBLEMS, Builder
from univ_ray.muldip.frozen_stages import Reduced
from univ_ray.muldip.settings import MethodRecipe, MuldipSettings
from univ_ray.runtime.stages import with_needs
from univ_ray.training.stage import Train

_GROWN_LAYERS = {"grow": 1, "grow-deeper": 2}


@functools.cache
def built_in_recipes() -> dict[str, MethodRecipe]:
    listed = read_config(Path(__file__).with_name("recipes.yaml"))
    return {name: MethodRecipe.model_validate(steps) for name, steps in listed.items()}


def recipe_named(method: str, settings: MuldipSettings) -> MethodRecipe:
    """Look a method's recipe up. `muldip:narrow=false` is that recipe with that change."""
    if taken := settings.recipes.keys() & built_in_recipes().keys():
        raise InputError(f"recipes.{min(taken)}: a built-in method has that name. Choose another.")
    known = built_in_recipes() | settings.recipes
    if method not in known and method in PROBLEMS:
        raise InputError(
            f"methods: {method!r} is a source problem. Give reference:problems={method}, "
            "or a recipe."
        )
    presets = {name: Preset(steps.about, steps.model_dump()) for name, steps in known.items()}
    _, recipe = variant(method, presets, MethodRecipe())
    if not (recipe.then or recipe.distil):
        for key in recipe.model_dump(include={"alpha", "epochs", "narrow"}, exclude_none=True):
            raise InputError(f"{method}: {key} is for a second phase, and it has none. Set `then`.")
    return recipe


def chosen_recipes(settings: MuldipSettings) -> dict[str, MethodRecipe]:
    """List the methods' recipes, and always the reference: universality is measured against it."""
    return {name: recipe_named(name, settings) for name in ["reference", *settings.methods]}


def build(recipe: MethodRecipe, builder: Builder) -> Model:
    if recipe.control_of:
        return _control(recipe_named(recipe.control_of, builder.settings), builder)
    if recipe.top:
        return _frozen(recipe, builder, [_merged_tops(recipe, builder)])
    trained = _first_phase(recipe, builder)
    if recipe.then:
        trained = [_second_phase(recipe, builder, trained, index) for index in range(len(trained))]
    if recipe.distil:
        trained = [_student(recipe, builder, trained)]
    return _frozen(recipe, builder, trained)


def _merged_tops(recipe: MethodRecipe, builder: Builder) -> NetworkStage:
    """Tune a copy of the download's top on each problem, and average them into the download."""
    download = builder.source.pretrained
    if not download:
        raise InputError("top tunes a pretrained network. Set train.pretrained=true.")
    if recipe.joint or recipe.then or recipe.distil:
        raise InputError("top cannot be combined with joint, then or distil. Remove one.")
    problems = builder.problems(recipe.problems)
    names = [problem.name for problem in problems]
    tops = [builder.top(download, own, names[:i].count(own.name)) for i, own in enumerate(problems)]
    return Mixed(download, tops, builder.settings.top.mix)


def _first_phase(recipe: MethodRecipe, builder: Builder) -> list[Train]:
    problems = builder.problems(recipe.problems)
    if not recipe.joint:
        names = [problem.name for problem in problems]
        return [builder.network(c, replica=names[:i].count(c.name)) for i, c in enumerate(problems)]
    if len({(problem.data.key, problem.variation) for problem in problems}) > 1:
        raise InputError(f"joint={recipe.joint} needs problems that label the same images.")
    name = {"softmax": "multi-task", "sigmoid": "multi-label"}.get(recipe.joint, recipe.joint)
    labels = [stage for problem in problems for stage in problem.labels]
    return [builder.network(replace(problems[0], name=name, labels=labels), loss=recipe.joint)]


def _second_phase(
    recipe: MethodRecipe, builder: Builder, trained: list[Train], index: int
) -> Train:
    fsft = builder.settings.fsft
    first = trained[index]
    step = recipe.then or ""
    alpha = fsft.alpha if recipe.alpha is None else recipe.alpha
    epochs = _epochs(recipe, builder)
    if step in _GROWN_LAYERS:
        return builder.retrained(first, step, epochs, kept_rate=alpha, grow=_GROWN_LAYERS[step])

    # Narrowed, the necks together are as wide as one network's.
    parts = len(trained) if (fsft.narrow if recipe.narrow is None else recipe.narrow) else 1
    width = max(1, (first.recipe.width + parts - 1 - index % parts) // parts)
    if step == "fsft":
        label = "FSFT" + f" at {alpha:g}" * (alpha != fsft.alpha)
        label += f" (1/{parts} width)" * (parts > 1)
        return builder.retrained(first, label, epochs, kept_rate=alpha, width=width)
    problem, *others = builder.problems([step])
    if others:
        raise InputError(f"then={step} is several problems, and a second phase has one.")
    return builder.retrained(first, f"then {step}", epochs, problem, kept_rate=alpha, width=width)


def _student(recipe: MethodRecipe, builder: Builder, teachers: list[Train]) -> Train:
    """Distil the teachers into a network that starts from the first one's backbone."""
    (problem,) = builder.problems(["original"])
    epochs = _epochs(recipe, builder)
    rate = builder.reference().recipe.kept_rate if recipe.alpha is None else recipe.alpha
    changes = {"kept_rate": rate, "width": builder.source.width, "grow": 0}
    return builder.retrained(teachers[0], "distilled", epochs, problem, teachers, **changes)


def _epochs(recipe: MethodRecipe, builder: Builder) -> int:
    full = builder.settings.train.epochs
    if recipe.epochs == "all":
        return full
    return recipe.epochs or builder.settings.fsft.epochs or math.ceil(full / 2)


def _frozen(recipe: MethodRecipe, builder: Builder, trained: Sequence[NetworkStage]) -> Model:
    if recipe.readout:
        trained = [Tapped(network, builder.settings.readout) for network in trained]
    if recipe.reduce:
        width = builder.source.width if recipe.reduce == "reference" else recipe.reduce
        return Model([Reduced(trained, builder.source.data, width)])
    return Model(trained, normalize=not recipe.readout)  # A read-out evens its parts itself.


def _control(other: MethodRecipe, builder: Builder) -> Model:
    """Seeds of the reference that cost at least as much to train, read out in the same way."""
    if other.control_of:
        raise InputError("control_of names a method that is itself a control. Name another.")
    if other.top:
        count = len(builder.problems(other.problems))
        return build(other.model_copy(update={"problems": ["original"] * count}), builder)
    stages = with_needs(build(other, builder).networks)
    cost = sum(stage.cost for stage in stages if isinstance(stage, Train))
    count = math.ceil(round(cost / builder.reference().cost, 6))
    return _frozen(other, builder, [builder.reference(replica) for replica in range(count)])
