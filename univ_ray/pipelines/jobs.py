"""The way of every job: plan a comparison, run its stages, and record what it found."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from univ_ray.config import flatten
from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError
from univ_ray.networks.spec import assemble, probe_file
from univ_ray.pipelines import facts
from univ_ray.pipelines.comparison import Comparison, Method
from univ_ray.pipelines.execution import execute
from univ_ray.settings import JobSettings
from univ_ray.storage import Location, digest
from univ_ray.tracking import terminal
from univ_ray.tracking.files import write_tables
from univ_ray.tracking.findings import Findings
from univ_ray.tracking.report import write_report
from univ_ray.tracking.runs import Tracker


def plan(job: str, settings: JobSettings, catalogue: Catalogue | None = None) -> Comparison:
    """It checks the inputs and describes the stages, without starting Ray."""
    output_folder(settings)
    module = importlib.import_module(f"univ_ray.pipelines.{job}")
    return module.plan(settings, catalogue or Catalogue())


def run_job(job: str, settings: JobSettings) -> Findings:
    comparison = plan(job, settings)
    # Not the resources: a job that resumes on another machine is the same job.
    names = [comparison.reference, *(method.name for method in comparison.methods)]
    with recording(job, settings, [names, [stage.key for stage in comparison.stages()]]) as tracker:
        return conclude(comparison, tracker)


@contextlib.contextmanager
def recording(job: str, settings: JobSettings, identity: Any) -> Iterator[Tracker]:
    """Sole use of the output folder, and the MLflow run of the job with this `identity`."""
    out = output_folder(settings)
    key = digest([job, str(out), identity])
    with _sole_use(out), Tracker(settings.tracking, out, job, key, parameters(settings)) as tracker:
        yield tracker


def conclude(comparison: Comparison, tracker: Tracker) -> Findings:
    settings, out = comparison.settings, output_folder(comparison.settings)
    execute(comparison.stages(), settings, tracker)
    findings = facts.of_comparison(comparison, parameters(settings))
    models = {method.name: _save_model(method, out / "models") for method in comparison.methods}
    files = [*write_tables(findings, out), write_report(findings, out / "report.html")]
    tracker.log_findings(findings, models, files)

    terminal.print_findings(findings)
    terminal.say(f"Report  {Path(settings.out) / 'report.html'}")
    terminal.say(f"Models  {Path(settings.out) / 'models'}")
    terminal.say(f"MLflow  {tracker.how_to_open}")
    return findings


def parameters(settings: JobSettings) -> dict[str, Any]:
    return flatten(settings.model_dump(exclude={"tracking": {"uri"}}))  # It may hold a password.


def output_folder(settings: JobSettings) -> Path:
    out = Location.of(settings.out)
    if out.scheme:
        raise InputError(f"{out}: --out must be a local folder. Set `cache` to keep stages there.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: this is a file, and --out must be a folder.")
    return Path(out.path)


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


def _save_model(method: Method, models: Path) -> Path:
    # A name may hold a path, in an option; its dots must not lead out of the folder.
    folder, model = models / re.sub(r"(^|/)[./]+", r"\1_", method.name), method.models[0]
    scorers = method.scorers[0].items()
    fitted = {name: probe_file(s.folder) for name, s in scorers if s.result["has_classifier"]}
    assemble(Location.of(folder), [n.folder for n in model.networks], model.normalize, fitted)
    return folder
