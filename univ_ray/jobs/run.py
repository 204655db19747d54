"""Running a job: plan a comparison, run its stages, and write and log the results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, get_type_hints

from univ_ray import terminal
from univ_ray.config import flatten
from univ_ray.data.catalogue import Catalogue
from univ_ray.jobs import facts
from univ_ray.jobs.changes import compare_runs
from univ_ray.jobs.chosen_model import choose_model
from univ_ray.jobs.comparison import Comparison, Method, stage_store
from univ_ray.jobs.earlier_runs import keep_earlier_results, record_run
from univ_ray.jobs.execution import execute, preview
from univ_ray.jobs.output_folder import JOB_FILES, check_output, open_output, output_folder
from univ_ray.jobs.predictions import write_predictions
from univ_ray.jobs.saved_models import model_files, set_aside_damaged_weights, write_model
from univ_ray.jobs.settings import JobSettings
from univ_ray.jobs.summary import print_one_target, suggest_command, write_summary
from univ_ray.migrate import convert_store
from univ_ray.models.recommended import SUMMARY_FILE
from univ_ray.report.findings import Results
from univ_ray.report.page import write_report
from univ_ray.report.tables import print_findings, write_tables
from univ_ray.runtime.locks import lock_output, make_writable
from univ_ray.runtime.memory import release_unused
from univ_ray.storage import Location, digest
from univ_ray.tracking.datasets import DataSet
from univ_ray.tracking.runs import Tracker


class JobPlan(Protocol):
    """What a job will do. It may choose its later stages by the results of the earlier ones."""

    @property
    def methods(self) -> Sequence[Method]:
        """The methods whose models it will save, as far as they are known beforehand."""

    @property
    def data_sets(self) -> Sequence[DataSet]:
        """Its sources and its targets."""

    @property
    def identity(self) -> Any:
        """A JSON value that is equal for the runs that continue one another."""

    def preview(self) -> None:
        """Print what `run` would do."""

    def run(self, tracker: Tracker, publish: Callable[[Comparison], object]) -> Comparison:
        """Run the stages, and return the finished comparison. `publish` saves an interim one."""


@dataclass(frozen=True)
class _FixedPlan:
    """The plan of a job whose stages are all known before any has run."""

    comparison: Comparison

    @property
    def methods(self) -> Sequence[Method]:
        return self.comparison.methods

    @property
    def data_sets(self) -> Sequence[DataSet]:
        return self.comparison.data_sets

    @property
    def identity(self) -> Any:
        # Not the resources: a job that resumes on another machine is the same job.
        names = [self.comparison.reference, *(method.name for method in self.methods)]
        return [names, [stage.key for stage in self.comparison.stages()]]

    def preview(self) -> None:
        preview(self.comparison.stages(), self.comparison.settings)

    def run(self, tracker: Tracker, publish: Callable[[Comparison], object]) -> Comparison:
        execute(self.comparison.stages(), self.comparison.settings, tracker)
        return self.comparison


PlanT = TypeVar("PlanT", bound=Comparison | JobPlan)


@dataclass(frozen=True)
class Job(Generic[PlanT]):
    """A command that compares methods. A feature gives only the function that plans it.

    That returns a `Comparison` or, if the job plans as it goes, a `JobPlan` of its own.
    """

    name: str
    planner: Callable[[Any, Catalogue], PlanT]

    @property
    def settings(self) -> type[JobSettings]:
        return get_type_hints(self.planner)["settings"]

    @property
    def plans_ahead(self) -> bool:
        """Whether all of its stages follow from its settings, so that `tune` can search those."""
        return get_type_hints(self.planner)["return"] is Comparison

    def plan(self, settings: JobSettings, catalogue: Catalogue | None = None) -> PlanT:
        """Check the inputs and describe the work, without running any."""
        catalogue = catalogue or Catalogue(stage_store(settings), settings)
        plan = self.planner(settings, catalogue)
        catalogue.check()
        release_unused()
        return plan

    def preview(self, settings: JobSettings) -> None:
        plan, _ = self._prepare(settings)
        check_output(self.name, settings, plan.methods)
        plan.preview()

    def run(self, settings: JobSettings) -> Results:
        plan, catalogue = self._prepare(settings)
        with recording(self.name, settings, plan.identity, plan.methods, plan.data_sets) as tracker:
            catalogue.records.save()
            return conclude(self.name, plan, tracker)

    def _prepare(self, settings: JobSettings) -> tuple[JobPlan, Catalogue]:
        output_folder(settings)
        catalogue = Catalogue(stage_store(settings), settings)
        plan = _as_plan(self.plan(settings, catalogue))
        catalogue.announce()
        return plan, catalogue


def _as_plan(plan: Comparison | JobPlan) -> JobPlan:
    return _FixedPlan(plan) if isinstance(plan, Comparison) else plan


@contextlib.contextmanager
def recording(
    job: str,
    settings: JobSettings,
    identity: Any,
    methods: Sequence[Method] = (),
    data_sets: Sequence[DataSet] = (),
) -> Iterator[Tracker]:
    """Check and lock the output folder, and open the MLflow run of the job with this `identity`.

    `methods` are those whose models the job will save.
    """
    check_output(job, settings, methods)
    out = Location.of(settings.out)
    key = digest([job, str(out), identity])
    _warn_if_temporary(out)
    with lock_output(out), contextlib.ExitStack() as stack:
        make_writable(stage_store(settings))
        convert_store(stage_store(settings))
        set_aside_damaged_weights(open_output(settings), methods)
        tracker = Tracker(settings.tracking, out, job, key, parameters(settings), data_sets)
        yield stack.enter_context(tracker)
    _warn_if_temporary(out)  # Of a submitted job's log, people read the end.


def _warn_if_temporary(out: Location) -> None:
    if "/runtime_resources/working_dir_files/" in out.path:
        terminal.say(
            f"{out} is in Ray's temporary copy of --working-dir, which Ray may delete. "
            "Give --out an absolute path or a bucket.",
            stderr=True,
        )


def conclude(job: str, plan: Comparison | JobPlan, tracker: Tracker) -> Results:
    """Run a plan, and then write, print and log its results."""
    comparison = _as_plan(plan).run(tracker, partial(publish, job))
    return publish(job, comparison).announce(tracker)


@dataclass(frozen=True)
class Published:
    """What a job has left in its output folder."""

    out: Location
    findings: Results
    models: dict[str, Location]
    files: list[Location]

    def announce(self, tracker: Tracker) -> Results:
        """Print it, and record it in MLflow."""
        findings, recommendation = self.findings, self.findings.recommendation
        if recommendation and len(findings.table.targets) == 1:
            print_one_target(findings)
        else:
            print_findings(findings)
        for verdict in findings.changes.verdicts if findings.changes else ():
            terminal.say(f"Since the run before, {verdict}")
        terminal.say(f"Report  {self.out / 'report.html'}")
        if recommendation:
            terminal.say(f"Model   {self.models[recommendation.method]}")
        else:
            terminal.say(f"Models  {self.out / 'models'}")
        tracker.log_findings(findings, self.models, self.files)
        terminal.say(f"MLflow  {tracker.how_to_open}")
        if recommendation:
            terminal.say(f"Next    {suggest_command(findings, findings.settings['out'])}")
        return findings


def publish(job: str, comparison: Comparison) -> Published:
    """Write a finished comparison's models, tables and report."""
    output = open_output(comparison.settings)
    methods = comparison.methods
    findings = facts.of_comparison(job, comparison, parameters(comparison.settings))
    by_name = {method.name: method for method in methods}
    best = {diagnosis.target: by_name[diagnosis.method] for diagnosis in findings.diagnoses}
    run = record_run(best, findings.settings)
    if run_before := keep_earlier_results(output, run.images):
        findings = replace(findings, changes=compare_runs(run_before, run, best))
    earlier = [*JOB_FILES, SUMMARY_FILE]
    earlier += [name for method in methods for name in model_files(output, method.name)]
    with output.writing(supersedes=earlier) as scratch:
        models = {m.name: write_model(output, m, comparison.sources, scratch) for m in methods}
        findings = replace(findings, chosen=choose_model(comparison, scratch, output.folder))
        run.write(scratch)
        files = [*write_tables(findings, scratch), *write_predictions(comparison, scratch)]
        files.append(write_report(findings, scratch / "report.html"))
        if findings.recommendation:
            files.append(write_summary(findings, scratch))
    out = output.folder
    return Published(out, findings, models, [out / file.name for file in files])


def parameters(settings: JobSettings) -> dict[str, Any]:
    return flatten(settings.model_dump(exclude={"tracking": {"uri"}}))  # It may hold a password.
