"""Linear classifiers by SGD, on features that need not fit in memory."""

from pydantic import PositiveInt

from univ_ray.config import Preset, variant
from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError
from univ_ray.evaluation.settings import PROTOCOLS, STACKED, ProbeSettings
from univ_ray.evaluation.stage import Probe
from univ_ray.evaluation.vectors import Vectors
from univ_ray.jobs.comparison import Comparison, Method, Model, vectors
from univ_ray.jobs.models import import_model, model_names
from univ_ray.jobs.settings import TargetSettings
from univ_ray.runtime.stages import Stage
from univ_ray.settings import Listed, Names, PathText
from univ_ray.sgd.evaluation import StreamedEvaluation
from univ_ray.sgd.stages import TrainSGD


class LinearSettings(TargetSettings):
    models: Listed[PathText] = []
    """The [models](models.md#naming-a-model) that give the features (`--model`). Without any, the
    targets are files of features."""
    out: PathText = "runs/linear"
    methods: Names = [name for name, protocol in PROTOCOLS.items() if protocol.is_sgd]
    """[Protocols with options](linear.md#the-job). The first is the reference."""
    pq: PositiveInt | None = None
    """Product quantisation: keep one byte for each run of this many dimensions."""


class MethodSettings(ProbeSettings):
    """What a method's name may set."""

    pq: PositiveInt | None = None


def plan(settings: LinearSettings, catalogue: Catalogue) -> Comparison:
    if "protocol" in settings.probe.model_fields_set:
        raise InputError(f"This job compares protocols. Write methods={settings.probe.protocol}.")
    variants = {name: _parse_method(name, settings) for name in settings.methods}
    if len({probe.measures for probe in variants.values()}) > 1:
        raise InputError("These methods have different metrics. Run a job for each metric.")
    names = model_names(settings.models, settings)
    targets = catalogue.targets(settings.targets, settings.split_seed, images=bool(names))
    first = next(iter(targets.values()))
    models = {name: import_model(given, settings, first) for given, name in names.items()}

    methods = []
    for model_name, model in (models or {"": Model()}).items():
        features = {
            name: vectors(model, name, samples, settings) for name, samples in targets.items()
        }
        for method, probe in variants.items():
            name = f"{model_name}/{method}" if len(models) > 1 else method
            scorers = [
                {
                    target: _plan_scorer(name, rows, probe, seed, settings)
                    for target, rows in features.items()
                }
                for seed in settings.every_seed
            ]
            methods.append(Method(name, probe.about, [model], scorers))
    return Comparison(settings, "linear classifiers", methods, methods[0].name)


def _parse_method(method: str, settings: LinearSettings) -> MethodSettings:
    """Parse `w-ovr:rho=0.2:pq=8` as the job's probe with that protocol and those changes."""
    presets = {name: Preset(entry.about, {"protocol": name}) for name, entry in PROTOCOLS.items()}
    del presets[STACKED]
    _, probe = variant(method, presets, MethodSettings(**dict(settings.probe), pq=settings.pq))
    unused = {key for key in MethodSettings.model_fields if f":{key}=" in method}
    unused -= {"pq", *probe.in_effect()}
    if probe.pq and not PROTOCOLS[probe.protocol].is_sgd:
        unused.add("pq")
    if unused:
        raise InputError(f"{method}: {probe.protocol} makes no use of {min(unused)}. Remove it.")
    return probe


def _plan_scorer(
    name: str, rows: Vectors, probe: MethodSettings, seed: int, job: LinearSettings
) -> Stage:
    if PROTOCOLS[probe.protocol].is_sgd:
        return StreamedEvaluation(TrainSGD(name, rows, probe, seed, probe.pq, job.resources))
    return Probe(name, rows, probe, seed)
