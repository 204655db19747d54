"""What `muldip` and `transfer` share: score each method on each target, and record it all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from univ_ray.data.layouts import read_samples
from univ_ray.data.named import short_names
from univ_ray.data.samples import Samples
from univ_ray.data.shards import Codec
from univ_ray.data.splits import as_target
from univ_ray.errors import InputError
from univ_ray.evaluation.universality import ScoreTable
from univ_ray.networks.spec import assemble, probe_file
from univ_ray.pipelines import facts
from univ_ray.pipelines.execution import execute
from univ_ray.runtime.features import Features
from univ_ray.runtime.ingest import Ingest
from univ_ray.runtime.probe import Probe
from univ_ray.runtime.stages import NetworkStage, with_needs
from univ_ray.runtime.train import Train
from univ_ray.settings import JobSettings, flatten
from univ_ray.storage import Location, digest
from univ_ray.tracking import terminal
from univ_ray.tracking.files import write_tables
from univ_ray.tracking.findings import Findings
from univ_ray.tracking.report import write_report
from univ_ray.tracking.runs import Tracker


@dataclass(frozen=True)
class Method:
    name: str
    about: str
    networks: Sequence[NetworkStage]
    normalize: bool = True


def stage_store(settings: JobSettings) -> Location:
    return Location.of(settings.cache) if settings.cache else _out(settings) / "stages"


def read_targets(settings: JobSettings) -> dict[str, Samples]:
    listed = map(read_samples, settings.targets)
    targets = [as_target(samples, settings.split_seed) for samples in listed]
    return dict(zip(short_names(settings.targets), targets, strict=True))


def compare(
    job: str,
    settings: JobSettings,
    methods: Sequence[Method],
    reference: str,
    targets: dict[str, Samples],
    source: Ingest | None = None,
) -> Findings:
    store, out = stage_store(settings), Path(_out(settings).path)
    views = dict.fromkeys(network.view for method in methods for network in method.networks)
    shards = {
        (name, view): Ingest(store, name, samples, Codec(view), settings.split_seed)
        for name, samples in targets.items()
        for view in views
    }
    probes = {
        method.name: {
            name: Probe(
                method.name,
                [
                    Features(network, shards[name, network.view], settings.precision)
                    for network in method.networks
                ],
                method.normalize,
                settings.probe,
                settings.seed,
            )
            for name in targets
        }
        for method in methods
    }
    stages = with_needs(probe for by_target in probes.values() for probe in by_target.values())
    # The URI may hold a password.
    parameters = flatten(settings.model_dump(exclude={"tracking": {"uri"}}))
    # Not the resources: a job that resumes on another machine is the same job.
    key = digest(
        [
            job,
            str(out),
            reference,
            {m: {t: p.key for t, p in row.items()} for m, row in probes.items()},
        ]
    )

    with _sole_use(out), Tracker(settings.tracking, out, job, key, parameters) as tracker:
        execute(stages, settings, tracker)

        results = {
            m: {t: p.result for t, p in by_target.items()} for m, by_target in probes.items()
        }
        one_view = next(iter(views))
        findings = Findings(
            job=job,
            protocol=settings.probe.protocol,
            table=_score_table(results, reference),
            metrics={name: next(iter(r["test"])) for name, r in results[reference].items()},
            methods=[
                facts.of_method(m.name, m.about, m.networks, results[m.name]) for m in methods
            ],
            networks=[facts.of_network(stage) for stage in stages if isinstance(stage, Train)],
            data=[facts.of_data(source, "source") for source in filter(None, [source])]
            + [facts.of_data(shards[name, one_view], "target") for name in targets],
            settings=parameters,
        )
        models = {m.name: _save_model(m, probes[m.name], out / "models" / m.name) for m in methods}
        files = [*write_tables(findings, out), write_report(findings, out / "report.html")]
        tracker.log_findings(findings, models, files)

    terminal.print_findings(findings)
    terminal.say(f"Report  {Path(settings.out) / 'report.html'}")
    terminal.say(f"Models  {Path(settings.out) / 'models'}")
    terminal.say(f"MLflow  {tracker.how_to_open}")
    return findings


def _out(settings: JobSettings) -> Location:
    out = Location.of(settings.out)
    if out.scheme:
        raise InputError(f"{out}: --out must be a local folder. Set `cache` to keep stages there.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: this is a file, and --out must be a folder.")
    return out


@contextlib.contextmanager
def _sole_use(out: Path) -> Iterator[None]:
    lock = FileLock(out / ".lock", blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{out}: another job is writing there. Wait, or change --out.") from None
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Change --out.") from None
    try:
        yield
    finally:
        lock.release()


def _score_table(results: dict[str, dict[str, Any]], reference: str) -> ScoreTable:
    values = [[next(iter(r["test"].values())) for r in row.values()] for row in results.values()]
    return ScoreTable(list(results), list(results[reference]), np.array(values), reference)


def _save_model(method: Method, probes: dict[str, Probe], folder: Path) -> Path:
    fitted = {t: probe_file(p.folder) for t, p in probes.items() if p.result["has_classifier"]}
    assemble(Location.of(folder), [n.folder for n in method.networks], method.normalize, fitted)
    return folder
