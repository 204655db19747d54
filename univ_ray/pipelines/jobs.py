"""The way of every job: plan a comparison, run its stages, and record what it found."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any

from univ_ray.config import flatten
from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError
from univ_ray.networks.spec import assemble, probe_file
from univ_ray.pipelines import facts
from univ_ray.pipelines.comparison import Comparison, Method, stage_store
from univ_ray.pipelines.execution import execute, preview
from univ_ray.pipelines.locks import sole_use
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


def preview_job(job: str, settings: JobSettings) -> None:
    preview(plan(job, settings).stages(), settings)


def run_job(job: str, settings: JobSettings) -> Findings:
    comparison = plan(job, settings)
    # Not the resources: a job that resumes on another machine is the same job.
    names = [comparison.reference, *(method.name for method in comparison.methods)]
    with recording(job, settings, [names, [stage.key for stage in comparison.stages()]]) as tracker:
        return conclude(comparison, tracker)


@contextlib.contextmanager
def recording(job: str, settings: JobSettings, identity: Any) -> Iterator[Tracker]:
    """Sole use of the job's folders, and the MLflow run of the job with this `identity`."""
    out = output_folder(settings)
    key = digest([job, str(out), identity])
    _warn_if_temporary(out)
    with contextlib.ExitStack() as stack:
        for folder in dict.fromkeys([out, stage_store(settings)]):
            stack.enter_context(sole_use(folder))
        yield stack.enter_context(Tracker(settings.tracking, out, job, key, parameters(settings)))
    _warn_if_temporary(out)  # Of a submitted job's log, people read the end.


def _warn_if_temporary(out: Location) -> None:
    if "/runtime_resources/working_dir_files/" in out.path:
        terminal.say(
            f"{out} is in Ray's temporary copy of --working-dir, which Ray may delete. "
            "Give --out an absolute path or a bucket.",
            stderr=True,
        )


def conclude(comparison: Comparison, tracker: Tracker) -> Findings:
    settings, out = comparison.settings, output_folder(comparison.settings)
    execute(comparison.stages(), settings, tracker)
    findings = facts.of_comparison(comparison, parameters(settings))
    models = {method.name: _save_model(method, out / "models") for method in comparison.methods}
    files = [*write_tables(findings, out), write_report(findings, out / "report.html")]

    terminal.print_findings(findings)
    terminal.say(f"Report  {out / 'report.html'}")
    terminal.say(f"Models  {out / 'models'}")
    tracker.log_findings(findings, models, files)
    terminal.say(f"MLflow  {tracker.how_to_open}")
    return findings


def parameters(settings: JobSettings) -> dict[str, Any]:
    return flatten(settings.model_dump(exclude={"tracking": {"uri"}}))  # It may hold a password.


def output_folder(settings: JobSettings) -> Location:
    out = Location.of(settings.out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: this is a file, and --out must be a folder.")
    return out


def _save_model(method: Method, models: Location) -> Location:
    # A name may hold a path, in an option; its dots must not lead out of the folder.
    folder, model = models / re.sub(r"(^|/)[./]+", r"\1_", method.name), method.models[0]
    scorers = method.scorers[0].items() if method.saves_probes else ()
    fitted = {name: probe_file(s.folder) for name, s in scorers if s.result["has_classifier"]}
    assemble(folder, [n.folder for n in model.networks], model.normalize, fitted)
    for file in method.attachments:
        file.copy_to(folder / file.name)
    return folder
