"""The `muldip` job: a network for each source problem, FSFT, fusion, and the comparison."""

from univ_ray.data.catalogue import Catalogue
from univ_ray.data.named import check_paths
from univ_ray.jobs.comparison import Comparison, Method, Model, probes
from univ_ray.jobs.models import describe_model
from univ_ray.muldip.builder import Builder
from univ_ray.muldip.group_report import group_sections
from univ_ray.muldip.recipes import build, chosen_recipes
from univ_ray.muldip.settings import MuldipSettings
from univ_ray.muldip.source import Source

_PRETRAINED_BASELINE = "download"  # the method's name


def plan(settings: MuldipSettings, catalogue: Catalogue) -> Comparison:
    recipes = chosen_recipes(settings)
    extra = [settings.extra] if settings.extra else []
    check_paths([settings.source, *extra, *settings.targets, *settings.hierarchy.files()])
    source = Source(settings, catalogue)
    targets = catalogue.targets(settings.targets, settings.split_seed)
    builders = [Builder(source, seed) for seed in settings.every_seed]

    methods = []
    if source.pretrained:
        frozen = [Model([source.pretrained])] * len(builders)
        about = f"The pretrained baseline, frozen: {describe_model(frozen[0])}."
        methods.append(
            Method(
                _PRETRAINED_BASELINE,
                about,
                frozen,
                probes(_PRETRAINED_BASELINE, frozen, targets, settings),
            )
        )
    for name, recipe in recipes.items():
        models = [build(recipe, builder) for builder in builders]
        scorers = probes(name, models, targets, settings)
        methods.append(Method(name, recipe.about, models, scorers, recipe.control_of))

    trained = [network for method in methods for network in method.models[0].networks]
    return Comparison(
        settings,
        settings.probe.about,
        methods,
        "reference",
        source.ingests(),
        pretrained_baseline=_PRETRAINED_BASELINE if source.pretrained else None,
        sections=lambda: group_sections(source, trained),
        bounds={"half": max(3, len(source.classes) // 2)},
    )
