"""Linear classifiers by SGD, on features that need not fit in memory."""

from pydantic import PositiveInt

from univ_ray.config import Preset, variant
from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError
from univ_ray.evaluation.protocols import PROTOCOLS, ProbeSettings
from univ_ray.evaluation.stage import Probe, Vectors
from univ_ray.jobs.comparison import Comparison, Method, Model, vectors
from univ_ray.jobs.models import imported, model_names
from univ_ray.jobs.settings import TargetSettings
from univ_ray.runtime.stages import Stage
from univ_ray.settings import Listed, Names, PathText
from univ_ray.sgd.stages import Descend


class LinearSettings(TargetSettings):
    models: Listed[PathText] = []
    out: PathText = "runs/linear"
    methods: Names = [name for name, protocol in PROTOCOLS.items() if protocol.is_sgd]
    pq: PositiveInt | None = None


class MethodSettings(ProbeSettings):
    """What a method's name may set."""

    pq: PositiveInt | None = None


def plan(settings: LinearSettings, catalogue: Catalogue) -> Comparison:
    if "protocol" in settings.probe.model_fields_set:
        raise InputError(f"This job compares protocols. Write methods={settings.probe.protocol}.")
    variants = {name: _variant(name, settings) for name in settings.methods}
    if len({own.measures for own in variants.values()}) > 1:
        raise InputError("These methods have different metrics. Run a job for each metric.")
    names = model_names(settings.models, settings)
    targets = catalogue.targets(settings.targets, settings.split_seed, images=bool(names))
    first = next(iter(targets.values()))
    models = {name: imported(given, settings, first) for given, name in names.items()}

    methods = []
    for model_name, model in (models or {"": Model()}).items():
        seen = {name: vectors(model, name, samples, settings) for name, samples in targets.items()}
        for method, own in variants.items():
            name = f"{model_name}/{method}" if len(models) > 1 else method
            scorers = [
                {target: _scorer(name, rows, own, seed, settings) for target, rows in seen.items()}
                for seed in settings.every_seed
            ]
            methods.append(Method(name, own.about, [model], scorers))
    return Comparison(settings, "linear classifiers", methods, methods[0].name)


def _variant(method: str, settings: LinearSettings) -> MethodSettings:
    """Parse `w-ovr:rho=0.2:pq=8` as the job's probe with that protocol and those changes."""
    presets = {name: Preset(one.about, {"protocol": name}) for name, one in PROTOCOLS.items()}
    _, own = variant(method, presets, MethodSettings(**dict(settings.probe), pq=settings.pq))
    unused = {key for key in MethodSettings.model_fields if f":{key}=" in method}
    unused -= {"pq", *own.in_effect()}
    if own.pq and not PROTOCOLS[own.protocol].is_sgd:
        unused.add("pq")
    if unused:
        raise InputError(f"{method}: {own.protocol} makes no use of {min(unused)}. Remove it.")
    return own


def _scorer(name: str, rows: Vectors, own: MethodSettings, seed: int, job: LinearSettings) -> Stage:
    if PROTOCOLS[own.protocol].is_sgd:
        return Descend(name, rows, own, seed, own.pq, job.resources)
    return Probe(name, rows, own, seed)
