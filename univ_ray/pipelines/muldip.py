"""The main job: several source problems, a network on each, FSFT, fusion, and the evidence."""

from __future__ import annotations

import inspect

from univ_ray.data.layouts import read_samples
from univ_ray.data.named import check_paths
from univ_ray.data.splits import as_source
from univ_ray.errors import InputError, suggest
from univ_ray.pipelines.comparison import Method, compare, read_targets, stage_store
from univ_ray.pipelines.methods import METHODS
from univ_ray.pipelines.workshop import Workshop
from univ_ray.settings import MuldipSettings
from univ_ray.tracking.findings import Findings


def muldip(settings: MuldipSettings) -> Findings:
    # Universality is measured against the reference, so it is always there.
    names = list(dict.fromkeys(["reference", *settings.methods]))
    for name in names:
        if name not in METHODS:
            raise InputError(f"methods: there is no method {name!r}. {suggest(name, METHODS)}")
    files = settings.hierarchy.model_dump(exclude={"level"}, exclude_none=True).values()
    check_paths([settings.source, *settings.targets, *files])

    source = as_source(read_samples(settings.source), settings.split_seed)
    targets = read_targets(settings)
    shop = Workshop(settings, source, stage_store(settings))
    methods = [Method(n, inspect.getdoc(METHODS[n]) or "", METHODS[n](shop)) for n in names]
    return compare("muldip", settings, methods, "reference", targets, shop.source)
