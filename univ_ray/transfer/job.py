"""Scoring models that already exist, alone or fused, with no training."""

from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError, suggest
from univ_ray.jobs.comparison import Comparison, Method, Model, probes
from univ_ray.jobs.models import describe_model, import_model, model_names
from univ_ray.jobs.settings import TargetSettings
from univ_ray.models.derived import MultiLayer
from univ_ray.models.spec import EVERY_LAYER
from univ_ray.settings import PathList, PathText


class TransferSettings(TargetSettings):
    models: PathList
    """The [models](models.md#naming-a-model) to score (`--model`)."""
    out: PathText = "runs/transfer"
    reference: str | None = None
    """The model that the others are compared with (`--reference`). By default the first."""
    layers: bool = False
    """Take each model's features from every layer."""
    mirror: bool = False
    """Average the features with those of the mirrored image."""


def plan(settings: TransferSettings, catalogue: Catalogue) -> Comparison:
    names = model_names(settings.models, settings)
    reference = settings.reference or settings.models[0]
    reference = names.get(reference, reference)
    if reference not in names.values():
        raise InputError(
            f"reference={reference!r} is not a model. {suggest(reference, names.values())}"
        )
    targets = catalogue.targets(settings.targets, settings.split_seed)
    methods = []
    for given, name in names.items():
        model = import_model(given, settings, images=next(iter(targets.values())))
        about = describe_model(model)
        if settings.layers or settings.mirror:
            changes = {"flip": settings.mirror} | ({} if settings.layers else {"layers": 0})
            readout = EVERY_LAYER.model_copy(update=changes)
            about = f"{about}, multi-layer"
            model = Model([MultiLayer(network, readout) for network in model.networks])
        models = [model] * len(settings.every_seed)
        scorers = probes(name, models, targets, settings)
        methods.append(Method(name, about, models, scorers))
    return Comparison(settings, settings.probe.about, methods, reference)
