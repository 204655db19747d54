"""From finished stages to the plain values that are reported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from univ_ray.data.samples import SPLITS
from univ_ray.runtime.ingest import Ingest
from univ_ray.runtime.stages import NetworkStage, with_needs
from univ_ray.runtime.train import Train
from univ_ray.tracking.findings import DataFacts, MethodFacts, NetworkFacts


def of_data(stage: Ingest, role: str) -> DataFacts:
    samples = stage.samples
    return DataFacts(
        name=stage.label,
        role=role,
        classes=len(samples.classes),
        splits={split: stage.rows(split) for split in SPLITS},
        skipped=sorted([*samples.skipped, *stage.unreadable()]),
        notes=list(samples.notes),
    )


def of_network(stage: Train) -> NetworkFacts:
    return NetworkFacts(
        name=stage.label,
        classes=len(stage.problem.problem.groups),
        width=stage.result["width"],
        epochs=stage.recipe.settings.epochs,
        seconds=sum(end - start for start, end in stage.result["epochs"]),
        curve=stage.result["curve"],
    )


def of_method(
    name: str, about: str, networks: Sequence[NetworkStage], results: dict[str, dict[str, Any]]
) -> MethodFacts:
    trained = [stage for stage in with_needs(networks) if isinstance(stage, Train)]
    return MethodFacts(
        name=name,
        about=about,
        networks=len(networks),
        width=sum(network.result["width"] for network in networks),
        parameters=sum(network.result["parameters"] for network in networks),
        training_seconds=sum(of_network(stage).seconds for stage in trained),
        results=results,
    )
