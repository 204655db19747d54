"""Linear classifiers by SGD, on features that need not fit in memory."""

from __future__ import annotations

from typing import get_args

from univ_ray.config import validated, with_options
from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError, suggest
from univ_ray.pipelines.comparison import PROTOCOLS, Comparison, Method, Model, vectors
from univ_ray.pipelines.models import imported, model_names
from univ_ray.runtime.descent import Descend
from univ_ray.runtime.probe import Probe, Vectors
from univ_ray.runtime.stages import Stage
from univ_ray.settings import LinearSettings, Objective


def plan(settings: LinearSettings, catalogue: Catalogue) -> Comparison:
    if "protocol" in settings.probe.model_fields_set:
        raise InputError(f"This job compares protocols. Write methods={settings.probe.protocol}.")
    variants = {name: _variant(name, settings) for name in settings.methods}
    if len({own.probe.measures for own in variants.values()}) > 1:
        raise InputError("These methods have different metrics. Run a job for each metric.")
    names = model_names(settings.models, settings)
    targets = catalogue.targets(settings.targets, settings.split_seed, images=bool(names))
    first = next(iter(targets.values()))
    models = {name: imported(given, settings, first) for given, name in names.items()}

    methods = []
    for model_name, model in (models or {"": Model()}).items():
        seen = {name: vectors(model, name, samples, settings) for name, samples in targets.items()}
        for variant, own in variants.items():
            name = f"{model_name}/{variant}" if len(models) > 1 else variant
            scorers = [
                {target: _scorer(name, rows, own, seed) for target, rows in seen.items()}
                for seed in settings.every_seed
            ]
            methods.append(Method(name, PROTOCOLS[own.probe.protocol], [model], scorers))
    return Comparison("linear", settings, "linear classifiers", methods, methods[0].name)


def _variant(method: str, settings: LinearSettings) -> LinearSettings:
    """`w-ovr:rho=0.2:pq=8` is the job's settings with that objective and those changes."""
    protocol, options = with_options(method)
    if protocol not in PROTOCOLS:
        raise InputError(f"methods: there is no {protocol!r}. {suggest(protocol, PROTOCOLS)}")
    values = settings.model_dump() | {"pq": options.pop("pq", settings.pq)}
    values["probe"] |= options | {"protocol": protocol}
    own = validated(LinearSettings, values, f"{method}: ")
    unused = options.keys() - own.probe.in_effect().keys()
    if own.pq and protocol not in get_args(Objective):
        unused.add("pq")
    if unused:
        raise InputError(f"{method}: {protocol} makes no use of {min(unused)}. Remove it.")
    return own


def _scorer(name: str, rows: Vectors, settings: LinearSettings, seed: int) -> Stage:
    if settings.probe.protocol not in get_args(Objective):
        return Probe(name, rows, settings.probe, seed)
    return Descend(name, rows, settings.probe, seed, settings.pq, settings.resources)
