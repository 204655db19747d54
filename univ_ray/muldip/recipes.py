"""From a method's recipe to its networks. recipes.yaml holds the built-in recipes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from univ_ray.config import Preset, read_config, variant
from univ_ray.errors import InputError
from univ_ray.jobs.comparison import Model
from univ_ray.models.derived import Interpolated, MultiLayer
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.muldip.builder import PROBLEMS, Builder, SourceProblem
from univ_ray.muldip.reduction import Reduced
from univ_ray.muldip.settings import MethodRecipe, MuldipSettings
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.training.settings import Depth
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
    unused = list(recipe.model_dump(include={"alpha", "epochs", "narrow"}, exclude_none=True))
    if unused and not (recipe.then or recipe.distil):
        raise InputError(
            f"{method}: {unused[0]} is for a second phase, and it has none. Set `then`."
        )
    return recipe


def chosen_recipes(settings: MuldipSettings) -> dict[str, MethodRecipe]:
    """List the methods' recipes, and always the reference: universality is measured against it."""
    return {name: recipe_named(name, settings) for name in ["reference", *settings.methods]}


def build(recipe: MethodRecipe, builder: Builder) -> Model:
    """Describe the stages that make a method's model."""
    if recipe.control_of:
        return _control(recipe_named(recipe.control_of, builder.settings), builder)
    if recipe.top:
        return _fuse(recipe, builder, [_merge_top_blocks(recipe, builder)])
    if recipe.finetune:
        return _fuse(recipe, builder, _fine_tune(recipe.finetune, recipe, builder))
    trained = _first_phase(recipe, builder)
    if recipe.then:
        trained = [_second_phase(recipe, builder, trained, index) for index in range(len(trained))]
    if recipe.distil:
        trained = [_student(recipe, builder, trained)]
    return _fuse(recipe, builder, trained)


def _merge_top_blocks(recipe: MethodRecipe, builder: Builder) -> NetworkStage:
    """Fine-tune the top blocks on each problem, and interpolate towards the mean of the copies."""
    pretrained = _pretrained_for("top", recipe, builder)
    copies = [builder.top_blocks(pretrained, *each) for each in _replicas(recipe, builder)]
    return Interpolated(pretrained, copies, builder.settings.top.mix)


def _fine_tune(depth: Depth, recipe: MethodRecipe, builder: Builder) -> list[Train]:
    pretrained = _pretrained_for("finetune", recipe, builder)
    return [builder.fine_tuned(pretrained, depth, *each) for each in _replicas(recipe, builder)]


def _pretrained_for(step: str, recipe: MethodRecipe, builder: Builder) -> Import:
    """Return the network that `top` or `finetune` starts from. No other training may go with it."""
    if not builder.source.pretrained:
        raise InputError(f"{step} tunes a pretrained network. Set train.pretrained=true.")
    if recipe.top and recipe.finetune:
        raise InputError("top and finetune are two ways to fine-tune. Remove one.")
    if recipe.joint or recipe.then or recipe.distil:
        raise InputError(f"{step} cannot be combined with joint, then or distil. Remove one.")
    size, own_size = builder.source.spec.view.size, builder.source.pretrained.spec.view.size
    if size != own_size:
        raise InputError(
            f"image_size={size}: {step} keeps the pretrained network's size, {own_size}. Leave "
            f"image_size out; for a library's model, write train.backbone=NAME@{size}."
        )
    return builder.source.pretrained


def _replicas(recipe: MethodRecipe, builder: Builder) -> list[tuple[SourceProblem, int]]:
    """List the recipe's problems, each with the number of times that it has come before."""
    problems = builder.problems(recipe.problems)
    names = [problem.name for problem in problems]
    return [(problem, names[:i].count(problem.name)) for i, problem in enumerate(problems)]


def _first_phase(recipe: MethodRecipe, builder: Builder) -> list[Train]:
    if not recipe.joint:
        return [builder.network(*each) for each in _replicas(recipe, builder)]
    problems = builder.problems(recipe.problems)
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
        return builder.second_phase(
            first, step, epochs, lr_multiplier=alpha, grow=_GROWN_LAYERS[step]
        )

    # Narrowed, the necks together are as wide as one network's.
    parts = len(trained) if (fsft.narrow if recipe.narrow is None else recipe.narrow) else 1
    width = max(1, (builder.source.width + parts - 1 - index % parts) // parts)
    if step == "fsft":
        label = "FSFT" if alpha == fsft.alpha else f"FSFT at {alpha:g}"
        if parts > 1:
            label += f" (1/{parts} width)"
        return builder.second_phase(first, label, epochs, lr_multiplier=alpha, width=width)
    problem, *others = builder.problems([step])
    if others:
        raise InputError(f"then={step} is several problems, and a second phase has one.")
    return builder.second_phase(
        first, f"then {step}", epochs, problem, lr_multiplier=alpha, width=width
    )


def _student(recipe: MethodRecipe, builder: Builder, teachers: list[Train]) -> Train:
    """Distil the teachers into a network that starts from the first one's backbone."""
    (problem,) = builder.problems(["original"])
    epochs = _epochs(recipe, builder)
    rate = builder.reference().recipe.lr_multiplier if recipe.alpha is None else recipe.alpha
    changes = {"lr_multiplier": rate, "width": builder.source.width, "grow": 0}
    return builder.second_phase(teachers[0], "distilled", epochs, problem, teachers, **changes)


def _epochs(recipe: MethodRecipe, builder: Builder) -> int:
    full = builder.settings.train.epochs
    if recipe.epochs == "all":
        return full
    return recipe.epochs or builder.settings.fsft.epochs or math.ceil(full / 2)


def _fuse(recipe: MethodRecipe, builder: Builder, trained: Sequence[NetworkStage]) -> Model:
    """Make one model of the trained networks: with multi-layer features, or reduced, if asked."""
    if recipe.readout:
        trained = [MultiLayer(network, builder.settings.readout) for network in trained]
    if recipe.reduce:
        width = builder.source.width if recipe.reduce == "reference" else recipe.reduce
        return Model([Reduced(trained, builder.source.data, width)])
    return Model(trained, normalize=not recipe.readout)  # Multi-layer features are normalised.


def _control(other: MethodRecipe, builder: Builder) -> Model:
    """Build the control: more seeds of the reference, with at least the same training cost."""
    if other.control_of:
        raise InputError("control_of names a method that is itself a control. Name another.")
    if other.top or other.finetune:
        count = len(builder.problems(other.problems))
        return build(other.model_copy(update={"problems": ["original"] * count}), builder)
    stages = in_dependency_order(build(other, builder).networks)
    cost = sum(stage.cost for stage in stages if isinstance(stage, Train))
    count = math.ceil(round(cost / builder.reference().cost, 6))
    return _fuse(other, builder, [builder.reference(replica) for replica in range(count)])
