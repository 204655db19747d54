"""Scoring models that already exist, alone or fused, with no training."""

from __future__ import annotations

from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError, suggest
from univ_ray.pipelines.comparison import PROTOCOLS, Comparison, Method, probes
from univ_ray.pipelines.models import described, imported, model_names
from univ_ray.settings import TransferSettings


def plan(settings: TransferSettings, catalogue: Catalogue) -> Comparison:
    names = model_names(settings.models, settings)
    reference = settings.reference or settings.models[0]
    reference = names.get(reference, reference)
    if reference not in names.values():
        raise InputError(
            f"reference={reference!r} is not a model. {suggest(reference, names.values())}"
        )
    targets, methods = catalogue.targets(settings.targets, settings.split_seed), []
    for given, name in names.items():
        model = imported(given, settings, images=next(iter(targets.values())))
        models = [model] * len(settings.every_seed)
        methods.append(
            Method(name, described(model), models, probes(name, models, targets, settings))
        )
    return Comparison("transfer", settings, PROTOCOLS[settings.probe.protocol], methods, reference)
