"""From finished stages to the plain values that are reported."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from univ_ray.data.ingest import Ingest
from univ_ray.data.samples import SPLITS
from univ_ray.data.shards import Codec
from univ_ray.data.thumbnails import thumbnails
from univ_ray.evaluation.intervals import Evidence
from univ_ray.evaluation.universality import ScoreTable
from univ_ray.jobs.comparison import Comparison, Method
from univ_ray.report.findings import DataFacts, Diagnosis, Findings, MethodFacts, NetworkFacts
from univ_ray.runtime.stages import Stage, with_needs
from univ_ray.runtime.training import TrainingStage
from univ_ray.training.stage import Train


def of_comparison(job: str, comparison: Comparison, parameters: dict[str, Any]) -> Findings:
    stages = comparison.stages()
    methods = [of_method(method) for method in comparison.methods]
    roles = {source.key: "source" for source in comparison.sources}
    data = [of_data(s, roles.get(s.key, "target")) for s in stages if isinstance(s, Ingest)]
    first_seed = with_needs(net for m in comparison.methods for net in m.models[0].networks)
    return Findings(
        job=job,
        protocol=comparison.protocol,
        split=comparison.settings.score_on,
        seeds=comparison.settings.every_seed,
        evidence=_evidence(methods, comparison.reference),
        metrics={name: next(iter(r.scores)) for name, r in methods[0].results[0].items()},
        methods=methods,
        networks=[of_network(stage) for stage in first_seed if isinstance(stage, Train)],
        data=list({(one.role, one.name): one for one in data}.values()),
        settings=parameters,
        sections=comparison.sections(),
        download=comparison.download,
        remarks=comparison.remarks,
        diagnoses=list(_diagnoses(comparison.methods)),
    )


def _diagnoses(methods: Sequence[Method]) -> Iterator[Diagnosis]:
    """Pick each target's method by its held-out training rows. Among equals, the later one."""
    examined = {method.name: method.examinations() for method in reversed(methods)}
    for target in methods[0].scorers[0]:
        stages = {name: own[target] for name, own in examined.items() if target in own}
        if stages:
            method = max(stages, key=lambda name: stages[name].result.held_out)
            data, result = stages[method].vectors.data, stages[method].result
            ids = [error.id for error in result.mistakes.errors]
            pictures = thumbnails(data.samples, ids) if isinstance(data.codec, Codec) else {}
            yield Diagnosis(target, method, data.samples.task != "single-label", result, pictures)


def of_data(stage: Ingest, role: str) -> DataFacts:
    samples = stage.samples
    return DataFacts(
        name=stage.label,
        role=role,
        classes=len(samples.classes),
        splits={split: stage.rows(split) for split in SPLITS},
        skipped=sorted([*samples.skipped, *stage.result.unreadable]),
        notes=list(samples.notes),
        how=samples.how,
        warnings=list(samples.warnings),
    )


def of_network(stage: Train) -> NetworkFacts:
    return NetworkFacts(
        name=stage.label,
        classes=stage.classes[0],
        width=stage.result.width,
        epochs=stage.epochs,
        seconds=_training_seconds([stage]),
        curve=stage.result.curve,
    )


def of_method(method: Method) -> MethodFacts:
    networks = method.models[0].networks
    seconds_by_seed = [_training_seconds(with_needs(row.values())) for row in method.scorers]
    return MethodFacts(
        name=method.name,
        about=method.about,
        control_of=method.control_of,
        networks=len(networks),
        width=sum(network.result.width for network in networks),
        parameters=sum(network.result.parameters for network in networks),
        multiply_adds=sum(network.result.multiply_adds for network in networks),
        training_seconds=float(np.mean(seconds_by_seed)),
        results=[{name: stage.result for name, stage in row.items()} for row in method.scorers],
        classes={name: s.result.mistakes.classes for name, s in method.examinations().items()},
    )


def _training_seconds(stages: Iterable[Stage]) -> float:
    """Sum the epochs' time: starting a trainer and waiting for a lane are not the method's."""
    trained = (stage for stage in stages if isinstance(stage, TrainingStage))
    return sum(end - start for stage in trained for start, end in stage.result.epochs)


def _evidence(methods: list[MethodFacts], reference: str) -> Evidence:
    results = [[list(row.values()) for row in method.results] for method in methods]
    scores = np.array([[[r.score for r in row] for row in own] for own in results])
    resamples = np.array([[[r.resamples for r in row] for row in own] for own in results])
    targets = list(methods[0].results[0])
    table = ScoreTable([method.name for method in methods], targets, scores.mean(1), reference)
    groups = np.array([result.groups for result in results[0][0]])
    return Evidence(table, scores.swapaxes(0, 1), resamples.mean(1).transpose(2, 0, 1), groups)
