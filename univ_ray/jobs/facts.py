"""From finished stages to the plain values that are reported."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from univ_ray.data.ingest import Ingest
from univ_ray.data.samples import SPLITS
from univ_ray.data.shards import Codec
from univ_ray.data.thumbnails import thumbnails
from univ_ray.evaluation.intervals import Evidence
from univ_ray.evaluation.outcome import Diagnostics
from univ_ray.evaluation.stage import Evaluation
from univ_ray.evaluation.universality import ScoreTable
from univ_ray.jobs.comparison import Comparison, Method
from univ_ray.report.findings import DataSummary, Diagnosis, MethodSummary, NetworkSummary, Results
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.runtime.training import TrainingStage
from univ_ray.storage import digest
from univ_ray.training.stage import Train


def of_comparison(job: str, comparison: Comparison, parameters: dict[str, Any]) -> Results:
    stages = comparison.stages()
    methods = [of_method(method) for method in comparison.methods]
    roles = {source.key: "source" for source in comparison.sources}
    data = [of_data(s, roles.get(s.key, "target")) for s in stages if isinstance(s, Ingest)]
    first_seed = in_dependency_order(
        net for m in comparison.methods for net in m.models[0].networks
    )
    diagnosed = comparison.methods
    if comparison.recommendation:
        diagnosed = [m for m in diagnosed if m.name == comparison.recommendation.method]
    return Results(
        job=job,
        protocol=comparison.protocol,
        split=comparison.settings.score_on,
        seeds=comparison.settings.every_seed,
        evidence=_evidence(methods, comparison.reference),
        metrics={name: next(iter(r.scores)) for name, r in methods[0].results[0].items()},
        methods=methods,
        networks=[
            of_network(stage)
            for stage in first_seed
            if isinstance(stage, Train) and stage.validates
        ],
        data=list({(entry.role, entry.name): entry for entry in data}.values()),
        settings=parameters,
        sections=comparison.sections(),
        pretrained_baseline=comparison.pretrained_baseline,
        remarks=comparison.remarks,
        diagnoses=list(_diagnoses(diagnosed)),
        recommendation=comparison.recommendation,
    )


def _diagnoses(methods: Sequence[Method]) -> Iterator[Diagnosis]:
    """Diagnose, for each target, the method with the best held-out score. The later wins a tie."""
    evaluations = {method.name: method.evaluations() for method in reversed(methods)}
    for target in methods[0].scorers[0]:
        stages = {name: row[target] for name, row in evaluations.items() if target in row}
        if stages:
            method = max(stages, key=lambda name: _diagnostics(stages[name]).held_out)
            data, result = stages[method].vectors.data, _diagnostics(stages[method])
            ids = [error.id for error in result.mistakes.errors]
            pictures = thumbnails(data.samples, ids) if isinstance(data.codec, Codec) else {}
            yield Diagnosis(target, method, data.samples.task != "single-label", result, pictures)


def _diagnostics(stage: Evaluation) -> Diagnostics:
    assert stage.result.diagnostics
    return stage.result.diagnostics


def of_data(stage: Ingest, role: str) -> DataSummary:
    samples = stage.samples
    return DataSummary(
        name=stage.label,
        role=role,
        classes=len(samples.classes),
        splits={split: stage.rows(split) for split in SPLITS},
        skipped=sorted([*samples.skipped, *stage.result.unreadable]),
        notes=list(samples.notes),
        how=samples.how,
        warnings=list(samples.warnings),
    )


def of_network(stage: Train) -> NetworkSummary:
    return NetworkSummary(
        name=stage.label,
        classes=stage.classes[0],
        width=stage.result.width,
        epochs=stage.epochs,
        seconds=_training_seconds([stage]),
        curve=stage.result.curve,
    )


def of_method(method: Method) -> MethodSummary:
    networks = method.models[0].networks
    seconds_by_seed = [
        _training_seconds(in_dependency_order(row.values())) for row in method.scorers
    ]
    return MethodSummary(
        name=method.name,
        about=method.about,
        control_of=method.control_of,
        networks=len(networks),
        width=sum(network.result.width for network in networks),
        parameters=sum(network.result.parameters for network in networks),
        multiply_adds=sum(network.result.multiply_adds for network in networks),
        training_seconds=float(np.mean(seconds_by_seed)),
        results=[{name: stage.result for name, stage in row.items()} for row in method.scorers],
        classes={
            name: _diagnostics(s).mistakes.classes for name, s in method.evaluations().items()
        },
        model_key=digest([stage.key for stage in method.stages()]),
    )


def _training_seconds(stages: Iterable[Stage]) -> float:
    """Sum the epochs' time: starting a trainer and waiting for resources are not the method's."""
    trained = (stage for stage in stages if isinstance(stage, TrainingStage))
    return sum(end - start for stage in trained for start, end in stage.result.epochs)


def _evidence(methods: list[MethodSummary], reference: str) -> Evidence:
    results = [[list(row.values()) for row in method.results] for method in methods]
    scores = np.array([[[r.score for r in row] for row in seeds] for seeds in results])
    resamples = np.array([[[r.resamples for r in row] for row in seeds] for seeds in results])
    targets = list(methods[0].results[0])
    table = ScoreTable([method.name for method in methods], targets, scores.mean(1), reference)
    groups = np.array([result.groups for result in results[0][0]])
    return Evidence(table, scores.swapaxes(0, 1), resamples.mean(1).transpose(2, 0, 1), groups)
