"""Scoring models that already exist, alone or fused, with no training."""

from __future__ import annotations

from pathlib import Path

from univ_ray.data.named import check_paths, short_names
from univ_ray.errors import InputError, suggest
from univ_ray.networks.names import is_saved_model, members
from univ_ray.networks.spec import ModelSpec
from univ_ray.pipelines.comparison import Method, compare, read_targets, stage_store
from univ_ray.runtime.imports import Import
from univ_ray.settings import TransferSettings
from univ_ray.storage import Location
from univ_ray.tracking.findings import Findings


def transfer(settings: TransferSettings) -> Findings:
    check_paths(settings.targets)
    names = _method_names(settings.models)
    written = Path(settings.out, "models").resolve()
    for part in (part for model in settings.models for part in members(model)):
        if Path(part).exists() and Path(part).resolve().is_relative_to(written):
            raise InputError(f"{part}: this job would write over it. Choose another --out.")
    reference = settings.reference or settings.models[0]
    reference = names.get(reference, reference)
    if reference not in names.values():
        raise InputError(
            f"reference={reference!r} is not a model. {suggest(reference, names.values())}"
        )

    targets, store = read_targets(settings), stage_store(settings)
    methods = [_method(name, members(model), store) for model, name in names.items()]
    return compare("transfer", settings, methods, reference, targets)


def _method_names(models: list[str]) -> dict[str, str]:
    """A pretrained model keeps its name, a folder gives its own, and a fusion joins their ends."""
    parts = list(dict.fromkeys(part for model in models for part in members(model)))
    folders = [part for part in parts if is_saved_model(part) or Location.of(part).is_dir()]
    short = dict(zip(folders, short_names(folders), strict=True))
    names = [
        short.get(own[0], own[0])
        if len(own) == 1
        else "+".join(short.get(part) or part.rpartition("/")[2] for part in own)
        for own in map(members, models)
    ]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two models are both called {twice[0]!r}. Remove or rename one.")
    return dict(zip(models, names, strict=True))


def _method(name: str, parts: list[str], store: Location) -> Method:
    networks, normalize = [], len(parts) > 1
    for part in parts:
        spec = ModelSpec.read(Location.of(part)) if is_saved_model(part) else None
        networks += [
            Import(store, part, index) for index in range(len(spec.networks) if spec else 1)
        ]
        normalize |= bool(spec and spec.normalize)
    inputs = dict.fromkeys(f"{n.spec.backbone} at {n.view.size} pixels" for n in networks)
    return Method(name, "; ".join(inputs), networks, normalize)
