"""The way of every job: plan a comparison, run its stages, and record what it found."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

from univ_ray import terminal
from univ_ray.config import flatten
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.ingest import Ingest
from univ_ray.errors import InputError, some
from univ_ray.jobs import facts
from univ_ray.jobs.comparison import Comparison, Method, stage_store
from univ_ray.jobs.execution import execute, preview
from univ_ray.jobs.predictions import write_predictions
from univ_ray.jobs.settings import JobSettings
from univ_ray.models.features import FeatureStage
from univ_ray.models.saving import save_model
from univ_ray.models.spec import Reading, probe_file
from univ_ray.report.findings import Findings
from univ_ray.report.page import write_report
from univ_ray.report.tables import print_findings, write_tables
from univ_ray.runtime.locks import make_writable, sole_use
from univ_ray.runtime.memory import release_unused
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location, digest
from univ_ray.tracking.runs import Tracker


@dataclass(frozen=True)
class Job:
    """A command that compares methods. A feature gives only the function that plans it."""

    name: str
    planner: Callable[[Any, Catalogue], Comparison]

    @property
    def settings(self) -> type[JobSettings]:
        return get_type_hints(self.planner)["settings"]

    def plan(self, settings: JobSettings, catalogue: Catalogue | None = None) -> Comparison:
        """Check the inputs and describe the stages, without running any."""
        output_folder(settings)
        catalogue = catalogue or Catalogue(stage_store(settings), settings)
        comparison = self.planner(settings, catalogue)
        catalogue.check()
        release_unused()
        return comparison

    def preview(self, settings: JobSettings) -> None:
        catalogue = Catalogue(stage_store(settings), settings)
        comparison = self.plan(settings, catalogue)
        catalogue.announce()
        preview(comparison.stages(), settings)

    def run(self, settings: JobSettings) -> Findings:
        catalogue = Catalogue(stage_store(settings), settings)
        comparison = self.plan(settings, catalogue)
        catalogue.announce()
        # Not the resources: a job that resumes on another machine is the same job.
        names = [comparison.reference, *(method.name for method in comparison.methods)]
        keys = [stage.key for stage in comparison.stages()]
        with recording(self.name, settings, [names, keys]) as tracker:
            catalogue.records.save()
            return conclude(self.name, comparison, tracker)


@contextlib.contextmanager
def recording(job: str, settings: JobSettings, identity: Any) -> Iterator[Tracker]:
    """Lock the job's output folder, and open the MLflow run of the job with this `identity`."""
    out = output_folder(settings)
    key = digest([job, str(out), identity])
    _warn_if_temporary(out)
    with sole_use(out), contextlib.ExitStack() as stack:
        make_writable(stage_store(settings))
        yield stack.enter_context(Tracker(settings.tracking, out, job, key, parameters(settings)))
    _warn_if_temporary(out)  # Of a submitted job's log, people read the end.


def _warn_if_temporary(out: Location) -> None:
    if "/runtime_resources/working_dir_files/" in out.path:
        terminal.say(
            f"{out} is in Ray's temporary copy of --working-dir, which Ray may delete. "
            "Give --out an absolute path or a bucket.",
            stderr=True,
        )


def conclude(job: str, comparison: Comparison, tracker: Tracker) -> Findings:
    execute(comparison.stages(), comparison.settings, tracker)
    return publish(job, comparison).announce(tracker)


@dataclass(frozen=True)
class Published:
    """What a job has left in its output folder."""

    out: Location
    findings: Findings
    models: dict[str, Location]
    files: list[Location]

    def announce(self, tracker: Tracker) -> Findings:
        """Print it, and record it in MLflow."""
        print_findings(self.findings)
        terminal.say(f"Report  {self.out / 'report.html'}")
        terminal.say(f"Models  {self.out / 'models'}")
        tracker.log_findings(self.findings, self.models, self.files)
        terminal.say(f"MLflow  {tracker.how_to_open}")
        return self.findings


def publish(job: str, comparison: Comparison) -> Published:
    """Write a finished comparison's models, tables and report."""
    out = output_folder(comparison.settings)
    findings = facts.of_comparison(job, comparison, parameters(comparison.settings))
    models = {
        m.name: _save_model(m, comparison.sources, out / "models") for m in comparison.methods
    }
    files = [*write_tables(findings, out), *write_predictions(comparison, out)]
    files.append(write_report(findings, out / "report.html"))
    return Published(out, findings, models, files)


def parameters(settings: JobSettings) -> dict[str, Any]:
    return flatten(settings.model_dump(exclude={"tracking": {"uri"}}))  # It may hold a password.


def output_folder(settings: JobSettings) -> Location:
    out = Location.of(settings.out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: this is a file, and --out must be a folder.")
    return out


def _save_model(method: Method, sources: Sequence[Ingest], models: Location) -> Location:
    # A name may hold a path, in an option; its dots must not lead out of the folder.
    folder = models / re.sub(r"(^|/)[./]+", r"\1_", method.name)
    model = method.models[0]
    readings = {target: _reading(scorer) for target, scorer in method.scorers[0].items()}
    probes = {
        target: (probe_file(stage.folder), readings[target])
        for target, stage in method.examinations().items()
        if method.saves_probes and method.scorers[0][target].result.has_classifier
    }
    ranges = [s.samples.pixel_max for s in sources] + [r.pixel_max for r in readings.values()]
    pixel_max = next(filter(None, ranges), None)
    networks = [network.folder for network in model.networks]
    if lost := save_model(folder, networks, model.normalize, probes, method.attachments, pixel_max):
        terminal.say(
            f"{folder}: its networks have changed, so its probes for {some(lost)} no longer fit. "
            "Give those targets again to fit new ones.",
            stderr=True,
        )
    return folder


def _reading(scorer: Stage) -> Reading:
    features = next((need for need in scorer.needs if isinstance(need, FeatureStage)), None)
    if not features:
        return Reading()
    precision = features.computed_in.replace("int8", "fp32")  # with which it was found to agree
    return Reading(precision=precision, pixel_max=features.data.samples.pixel_max)
