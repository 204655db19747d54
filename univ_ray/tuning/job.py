"""Searching any job's settings on validation data, and then testing the best, once."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import yaml
from pydantic import ValidationError

from univ_ray import terminal
from univ_ray.config import validate_settings
from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError, StageError, check_format, count_of, suggest
from univ_ray.jobs.comparison import Comparison, Method, stage_store
from univ_ray.jobs.execution import demand_of, execute, preview
from univ_ray.jobs.output_folder import open_output, output_folder
from univ_ray.jobs.run import Job, conclude, recording
from univ_ray.jobs.settings import JobSettings
from univ_ray.runtime.search import Range, Runner, Trial, search
from univ_ray.runtime.session import session
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.storage import Location, digest
from univ_ray.tracking.runs import Tracker
from univ_ray.tuning.report import search_section, values_text
from univ_ray.tuning.spaces import TuneSettings, search_space, with_values

TRIAL_FORMAT = 1
# Where settings suit several jobs, the first of these is taken.
_LIKELIEST_JOBS = ("muldip", "transfer", "linear", "analyze", "zeroshot", "semantic")


@dataclass(frozen=True)
class SearchedMethod:
    """The method whose settings are searched. A trial scores one target in each round."""

    job: Job
    settings: JobSettings
    method: str
    catalogue: Catalogue

    def plan(self, values: Mapping[str, Any]) -> tuple[Comparison, Method]:
        comparison = self.job.plan(with_values(self.settings, values), self.catalogue)
        by_name = {method.name: method for method in comparison.methods}
        if self.method not in by_name:
            raise InputError(
                f"search.method: the job has no {self.method!r}. {suggest(self.method, by_name)}"
            )
        return comparison, by_name[self.method]

    def rounds(self, values: Mapping[str, Any]) -> list[list[Stage]]:
        """List, for each target, the stages that score the method on its validation split."""
        scorers = self.plan({**values, "score_on": "val"})[1].scorers
        return [[row[target] for row in scorers] for target in scorers[0]]

    def keys(self, values: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(stage.key for stages in self.rounds(values) for stage in stages)

    def gains(self, values: dict[str, Any], run: Runner) -> Iterator[float]:
        """Score one target after another, and yield the mean gain over the untuned settings.

        Gains, unlike scores, compare between trials that were stopped after different targets.
        """
        gains = []
        for tried, given in zip(self.rounds(values), self.rounds({}), strict=True):
            run(tried)
            gains.append(_score(tried) - _score(given))
            yield fmean(gains)


def tune(values: Mapping[str, Any], jobs: Mapping[str, Job], dry_run: bool) -> None:
    """Search the settings of the job that `values` name or fit, and test the best."""
    options = validate_settings(TuneSettings, {"search": values.get("search", {})}).search
    values = {"out": "runs/tune", **{key: v for key, v in values.items() if key != "search"}}
    if options.job and options.job not in jobs:
        remedy = suggest(options.job, jobs)
        raise InputError(f"search.job: there is no job {options.job!r}. {remedy}")
    job = jobs[options.job] if options.job else job_for(values, jobs.values())
    settings = validate_settings(job.settings, values)
    output_folder(settings)
    catalogue = Catalogue(stage_store(settings), settings)
    given = job.plan(settings, catalogue)
    catalogue.announce()
    searched = SearchedMethod(job, settings, options.method or given.methods[-1].name, catalogue)
    space = search_space(options, settings, given.bounds)
    at_the_ends = _keys_at_the_ends(searched, space)

    rounds = searched.rounds({})
    baseline = in_dependency_order(stage for stages in rounds for stage in stages)
    if dry_run:
        preview(baseline, settings)
        terminal.say(f"Then {count_of(options.trials, 'trial')} over {', '.join(space)}.")
        return
    identity = [
        searched.keys({}),
        at_the_ends,
        {name: asdict(span) for name, span in space.items()},
    ]
    folder = Location.of(settings.out) / "trials" / digest(identity)
    untuned = searched.plan({})[1]
    saved = [untuned, replace(untuned, name=f"{untuned.name}-tuned")]
    with (
        recording("tune", settings, [identity, options.trials], saved, given.data_sets) as tracker,
        contextlib.ExitStack() as stack,
    ):
        catalogue.records.save()
        trials = _read_trials(folder)[: options.trials]
        if len(trials) < options.trials:
            slots = options.concurrent or options.trials - len(trials)
            demand = replace(demand_of(baseline), slots=slots)
            plan = stack.enter_context(session(settings.resources, demand))
        # First and alone: it is the baseline, and it makes the stages that all trials share.
        execute(baseline, settings, tracker)
        for number, trial in enumerate(trials, start=1):
            _log(tracker, number, trial, len(rounds))

        def ended(trial: Trial) -> None:
            trials.append(trial)
            (folder / f"{len(trials)}.json").write_json({"format": TRIAL_FORMAT, **asdict(trial)})
            terminal.say(_log(tracker, len(trials), trial, len(rounds)), stderr=True)

        if len(trials) < options.trials:
            folder.mkdir()
            search(
                searched.gains,
                space,
                len(rounds),
                list(trials),
                plan,
                ended,
                trials=options.trials,
                stop_early=options.stop_early,
                seed=settings.seed,
            )
        best = _best(trials, len(rounds))
        _write_config(searched, best)
        start = fmean(map(_score, rounds))
        section = search_section(space, trials, len(rounds), start, best)
        comparison, before = searched.plan({})
        _, tuned = searched.plan(best)
        after = replace(tuned, name=f"{before.name}-tuned", about=values_text(best))
        final = replace(comparison, methods=[before, after], reference=before.name)
        conclude("tune", replace(final, more_stages=(), sections=lambda: [section]), tracker)
    terminal.say(f"Config  univ-ray {job.name} --config {Location.of(settings.out) / 'best.yaml'}")


def job_for(values: Mapping[str, Any], jobs: Iterable[Job]) -> Job:
    """Find the job that these settings fit best."""

    def count_errors(job: Job) -> int:
        try:
            job.settings.model_validate(values)
        except ValidationError as error:
            return error.error_count()
        return 0

    return min(jobs, key=lambda job: (count_errors(job), _rank_in_a_tie(job.name)))


def _rank_in_a_tie(job: str) -> int:
    return _LIKELIEST_JOBS.index(job) if job in _LIKELIEST_JOBS else len(_LIKELIEST_JOBS)


def _score(stages: Sequence[Stage]) -> float:
    return fmean(stage.result.score for stage in stages)


def _keys_at_the_ends(
    searched: SearchedMethod, space: Mapping[str, Range]
) -> list[tuple[str, ...]]:
    """Return the stage keys at each range's ends. Refuse a setting that changes no key."""
    # A setting may count only under some value of another, as rho does under w-ovr.
    choices = {name: values for name, values in space.items() if values.scale == "choice"}
    others = [{}, *({name: value} for name, choice in choices.items() for value in choice.ends)]
    all_keys = []
    for name, values in space.items():
        keys = [[searched.keys(other | {name: v}) for v in values.ends] for other in others]
        if all(len(set(ends)) == 1 for ends in keys):
            how = "methods=w-ovr" if searched.job.name == "linear" else "probe.protocol=w-ovr"
            hint = f" It needs {how}." if name in ("probe.rho", "probe.step") else ""
            raise InputError(
                f"{name} has no effect on {searched.method}.{hint} "
                "Leave it out, or choose another search.method."
            )
        all_keys += [key for ends in keys for key in ends]
    return all_keys


def _read_trials(folder: Location) -> list[Trial]:
    trials: list[Trial] = []
    while stored := (file := folder / f"{len(trials) + 1}.json").read_json():
        check_format(stored.pop("format"), TRIAL_FORMAT, file)
        trials.append(Trial(**stored))
    if all(trial.error for trial in trials):  # The cause may have been mended since.
        folder.remove_dir()
        return []
    return trials


def _log(tracker: Tracker, number: int, trial: Trial, rounds: int) -> str:
    """Log the trial to MLflow, and return it as a line for the terminal."""
    curve = [{"step": step, "gain": gain} for step, gain in enumerate(trial.gains, start=1)]
    status = "FAILED" if trial.error else "FINISHED" if len(curve) == rounds else "KILLED"
    tracker.log_curve(f"trial {number}", f"trial {number}", trial.values, curve, status)
    outcome = f"failed: {trial.error}" if trial.error else f"{trial.gains[-1]:+.2f} points"
    if status == "KILLED":
        outcome += f", stopped after {len(curve)} of {rounds} targets"
    return f"trial {number}: {values_text(trial.values)}: {outcome}"


def _best(trials: Sequence[Trial], rounds: int) -> dict[str, Any]:
    """Pick the best values: none, unless a trial that saw every target beats the given settings."""
    if all(trial.error for trial in trials):
        raise StageError(f"Every trial failed. The last: {trials[-1].error}")
    better = [trial for trial in trials if len(trial.gains) == rounds and trial.gains[-1] > 0]
    return max(better, key=lambda trial: trial.gains[-1]).values if better else {}


def _write_config(searched: SearchedMethod, best: Mapping[str, Any]) -> None:
    out = Location.of(searched.settings.out)
    folders = {"out": (out / "best").uri, "cache": stage_store(searched.settings).uri}
    settings = with_values(searched.settings, {**best, **folders})
    values = settings.model_dump(exclude_unset=True, exclude={"tracking": {"uri"}})
    comment = f"# For `univ-ray {searched.job.name} --config`.\n"
    text = comment + yaml.safe_dump(values, sort_keys=False)
    with open_output(searched.settings).writing() as scratch:
        (scratch / "best.yaml").write_bytes(text.encode())
