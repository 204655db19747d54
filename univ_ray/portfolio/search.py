"""Searching a fine-tuning's settings with Ray Tune, on a sample, before the long run."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from univ_ray.errors import OutOfTime
from univ_ray.jobs.execution import Executor, without_ray
from univ_ray.portfolio.builder import Builder
from univ_ray.portfolio.candidates import (
    Candidate,
    FineTuning,
    Member,
    Step,
    is_student,
    list_streamed,
)
from univ_ray.portfolio.leaderboard import Lead
from univ_ray.portfolio.state import FitState
from univ_ray.portfolio.streaming import StreamingPlanner
from univ_ray.runtime import clock
from univ_ray.runtime.plan import Demand
from univ_ray.runtime.search import Range, Runner, Trial, search
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.tracking.runs import Tracker
from univ_ray.training.clustering import default_group_count
from univ_ray.training.fine_tuning import default_batch_size, default_rate

_PLANNED_SHARE, _MAX_SHARE = 0.15, 0.2  # of the time left
_EPOCHS = (1, 3)  # of a trial's rounds. Only the better half gets the second.
_EPOCHS_A_TRIAL = 3.5  # on average, with the extraction of its features
_SECONDS_A_TRIAL = 30  # on its own worker, to start processes and to cross-validate
_TRIAL_COUNTS = (16, 12, 8, 6)
_MIN_IMAGES, _MIN_IMAGES_A_CLASS, _MAX_IMAGES = 2000, 10, 100_000
_MIN_LEAD = 1.0  # over the default settings, in percent of the loss


@dataclass(frozen=True)
class SearchPlan:
    space: dict[str, Range]
    trials: int
    images: int  # that each trains on
    seconds: float  # that all take together

    def __str__(self) -> str:
        settings = ", ".join(self.space)
        return f"searching {settings}: {self.trials} trials on {self.images:,} images"


class Search:
    """Decides whether a step is worth a search, and runs it. The journal keeps what it found."""

    def __init__(self, state: FitState) -> None:
        self.state = state
        self.planner = StreamingPlanner(state, prepare=lambda stage: None)

    def should_precede(self, step: Step, seconds: float) -> bool:
        return self.plan(step, seconds) is not None

    def plan(self, step: Step, seconds: float) -> SearchPlan | None:
        """Plan the most trials, on a large enough sample, that fit into a share of the time."""
        state, tunings = self.state, list_streamed(step)
        is_settled = state.journal.searched is not None or step == state.journal.begun
        if is_settled or not tunings or self.planner.tried or not state.settings.trials:
            return None
        if is_student(step[0]):
            return None
        if not (space := self._space(tunings)) or not self.planner.is_promising(seconds):
            return None
        data, hardware = state.data, state.hardware
        stage = state.builder.training(self.planner.model, replace(tunings[0], seconds=None))
        an_image = (
            state.budget.estimate_training(stage, hardware.units) / stage.epochs / stage.images
        )
        an_image *= _EPOCHS_A_TRIAL * (2 if "clusters" in space else 1)
        fewest = min(data.source_images, max(_MIN_IMAGES, _MIN_IMAGES_A_CLASS * data.classes))
        for count in _TRIAL_COUNTS:
            trials = min(count, state.settings.trials)
            fixed = trials * _SECONDS_A_TRIAL / min(trials, hardware.units)
            affordable = (_PLANNED_SHARE * seconds - fixed) / (trials * an_image)
            if (images := int(min(affordable, data.source_images, _MAX_IMAGES))) >= fewest:
                return SearchPlan(space, trials, images, fixed + trials * images * an_image)
        return None

    def run(self, step: Step, seconds: float, executor: Executor, tracker: Tracker) -> None:
        """Run the trials, and record in the journal which values the long run should have."""
        state, plan = self.state, self.plan(step, seconds)
        assert plan
        executor.note(str(plan))
        deadline = clock.now() + _MAX_SHARE * seconds
        builder = state.builder.for_trials(state.data.subset(plan.images))
        tunings = list_streamed(step)
        default = self.planner.member(tunings[0])
        defaults = {"rate_factor": 1.0, "depth": tunings[0].depth, "flip": tunings[0].flip}
        defaults["clusters"] = max(tuning.clusters for tuning in tunings)
        defaults = {name: defaults[name] for name in plan.space}
        trials: list[Trial] = []

        def record(trial: Trial) -> None:
            trials.append(trial)
            if trial.error:
                executor.note(f"a trial ended early: {trial.error}")
            name, curve = f"trial {len(trials)}", enumerate(trial.gains, start=1)
            points = [{"step": number, "gain": gain} for number, gain in curve]
            tracker.log_curve(name, name, trial.values, points, "FINISHED")

        with contextlib.suppress(OutOfTime):
            state.budget.run(executor, builder.stages([(Member(default.model),)]), deadline)
            stages = builder.stages([_describe_trial(builder, default, defaults, _EPOCHS[-1])])
            pending = executor.pending(in_dependency_order(stages))
            resources = without_ray(pending, state.settings) or executor.plan(Demand(plan.trials))
            search(
                partial(_run_trial, builder, default),
                plan.space,
                len(_EPOCHS),
                [],
                replace(resources, deadline=deadline),
                record,
                trials=plan.trials,
                stop_early=True,
                seed=state.settings.every_seed[0],
                first=defaults,
            )
        state.journal.searched = chosen = choose_values(trials, defaults)
        state.save_journal()
        values = ", ".join(f"{name}={value}" for name, value in chosen.items())
        executor.note(f"after {len(trials)} trials: {values or 'none beat the default settings'}")

    def _space(self, tunings: list[FineTuning]) -> dict[str, Range]:
        """List the settings that the user has left open."""
        settings, space = self.state.settings.finetune, {}
        if not settings.learning_rate:
            space["rate_factor"] = Range((0.25, 4.0), "log")
        if not settings.depth:
            depths = ("top", "lora", "all") if self.planner.can_train_top() else ("lora", "all")
            space["depth"] = Range(depths, "choice")
        if settings.flip is None:
            space["flip"] = Range((False, True), "choice")
        if any(tuning.clusters for tuning in tunings):
            classes = self.state.data.clusterable_classes
            counts = {max(2, classes // 10), default_group_count(classes), classes // 2}
            space["clusters"] = Range(tuple(sorted(counts)), "choice")
        return space


def choose_values(trials: list[Trial], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the best finished trial's values, or none if it is no clear gain on the defaults."""
    finished = [trial for trial in trials if len(trial.gains) == len(_EPOCHS)]
    if not finished:
        return {}
    best = max(finished, key=lambda trial: trial.gains[-1])
    for trial in finished:
        if trial.values == defaults and best.gains[-1] < trial.gains[-1] + _MIN_LEAD:
            return {}
    return {n: round(v, 2) if isinstance(v, float) else v for n, v in best.values.items()}


def _describe_trial(
    builder: Builder, default: Member, values: Mapping[str, Any], epochs: int
) -> Candidate:
    """Return a trial's candidate. It trains on one worker, with a batch and a rate to suit that."""
    settings, images = builder.settings.finetune, builder.data.source_images
    depth = values.get("depth", default.tops[0].depth)
    batch_size = settings.batch_size or default_batch_size(images, 1)
    spec = builder.pretrained(default.model).spec
    rate = settings.learning_rate or values["rate_factor"] * default_rate(spec, depth, batch_size)
    flip = values.get("flip", default.tops[0].flip)
    tuning = FineTuning(images, epochs, rate, depth=depth, batch_size=batch_size, flip=flip)
    coarse = [replace(tuning, clusters=values["clusters"])] if "clusters" in values else []
    return tuple(replace(default, tops=(each,)) for each in (tuning, *coarse))


def _run_trial(
    builder: Builder, default: Member, values: dict[str, Any], run: Runner
) -> Iterator[float]:
    baseline = builder.results((Member(default.model),))
    for epochs in _EPOCHS:
        candidate = _describe_trial(builder, default, values, epochs)
        run(builder.stages([candidate]))
        yield Lead.measure(builder.results(candidate), baseline).gain
