"""Trying one candidate after another until the time is up, with the best so far always on disk."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from univ_ray import terminal
from univ_ray.errors import OutOfTime
from univ_ray.fit import report
from univ_ray.fit.builder import Builder
from univ_ray.fit.candidates import Candidate, Member, named
from univ_ray.fit.estimates import Phase
from univ_ray.fit.journal import Entry
from univ_ray.fit.preview import preview
from univ_ray.fit.settings import FitSettings
from univ_ray.fit.state import FitState, rating_of, scoring_of
from univ_ray.fit.strategy import Step, drawn
from univ_ray.jobs.execution import Executor
from univ_ray.jobs.run import Published, publish, recording
from univ_ray.models.passes import WholePass
from univ_ray.report.findings import Findings
from univ_ray.runtime.cluster import is_own
from univ_ray.runtime.groups import Shape, warm_up
from univ_ray.runtime.plan import Demand
from univ_ray.runtime.scheduler import lane_for
from univ_ray.runtime.search import Runner, Trial, search
from univ_ray.runtime.stages import Stage, with_needs
from univ_ray.tracking.runs import Tracker

_GRACE = 1.04  # A step that was estimated to fit may take this share of the budget.
_CLOSING_SECONDS = 10  # for the report, MLflow and Ray's shutdown
_SEARCH_START_SECONDS = 15
_SEARCH_ROUNDS = 4  # of trials side by side, before the best so far is saved


def fit(settings: FitSettings, dry_run: bool = False) -> Findings | None:
    """Find the best representation that `settings.minutes` allow, and score it."""
    started = time.time()
    state = FitState(settings)
    if dry_run:
        preview(state)
        return None
    identity = [state.identity, settings.minutes, settings.trials, settings.probe.in_effect()]
    with recording("fit", settings, identity) as tracker:
        state.catalogue.records.save()
        with Executor(settings, tracker) as executor:
            published = _Run(state, executor, tracker, started).to_the_end()
        return published.announce(tracker)


class _Run:
    def __init__(
        self, state: FitState, executor: Executor, tracker: Tracker, started: float
    ) -> None:
        self.state = state
        self.journal = state.journal
        self.standing = state.standing
        self.executor = executor
        self.tracker = tracker
        self.budget = 60 * state.settings.minutes
        self.on_disk: tuple[Candidate, Candidate] | None = None  # `single` and `fitted`
        self._is_warm = False
        executor.run(with_needs([*state.downloads, state.builder.cutting]))
        executor.pending(
            with_needs(state.builder.stages([e.candidate for e in self.journal.entries]))
        )
        state.recall()
        self.origin = started - self.journal.seconds

    @property
    def spent(self) -> float:
        return time.time() - self.origin

    @property
    def best(self) -> tuple[Candidate, Candidate]:
        return self.standing.single, self.standing.fitted

    def to_the_end(self) -> Published:
        state = self.state
        self.executor.note(report.opening(state))
        for number, entry in enumerate(self.journal.entries, start=1):
            self._log(number, entry)
        try:
            if missing := [c for c in state.strategy.downloads if c not in self.standing.ratings]:
                self._make(missing)
            with contextlib.suppress(OutOfTime):
                while self._advance():
                    pass
        except KeyboardInterrupt:
            if self.on_disk:
                terminal.say(f"The best so far is in {state.settings.out}.", stderr=True)
            self._keep_time()
            raise
        return self._publish()

    def _advance(self) -> bool:
        """Take one more step, if the time allows."""
        state = self.state
        scoring = state.estimator.seconds(scoring_of(state.methods(*self.best)))
        left = self.budget - self.spent - scoring - _CLOSING_SECONDS
        begun = self.journal.begun
        step = (
            begun if begun and state.step_seconds(begun) <= left else state.strategy.next_step(left)
        )
        rounds = 0 if step else self._search_rounds(left)
        if not (step or rounds):
            return False
        # Scoring costs time too, so a short step comes first.
        is_short = (
            step and self.on_disk and state.step_seconds(step) < 2 * scoring + _CLOSING_SECONDS
        )
        if self.best != self.on_disk and not is_short:
            self._publish()
            return True
        deadline = time.time() + left + (_GRACE - 1) * self.budget
        if step:
            self._make(step, deadline - self._scoring(step[0]))
        else:
            self._search(rounds, deadline - self._scoring(self.standing.fitted))
        return True

    def _scoring(self, candidate: Candidate) -> float:
        """Estimate the time that a candidate's probes take once it is rated."""
        builder = self.state.builder
        rated = {stage.key for stage in with_needs(builder.stages([candidate]))}
        probes = scoring_of([builder.method("", candidate, weighed=False)])
        return self.state.estimator.seconds(probes, rated)

    def _make(self, step: Step, deadline: float | None = None) -> None:
        self.journal.begun = step
        self._keep_time()
        try:
            self._run(self.state.builder.stages(step), deadline)
        except OutOfTime:
            self._keep_time()
            self.executor.note("the time is up; with more minutes, the last step would go on")
            raise
        self.journal.begun = []
        for candidate in step:
            self._enter(candidate)

    def _run(self, stages: Sequence[Stage], deadline: float | None = None) -> None:
        self.executor.pending(with_needs(stages))
        for phase in self.state.estimator.phases(stages):
            if not all(stage.on_driver or stage.done for stage in phase.stages):
                self.executor.start()  # That takes no part of the phase's time.
            if phase.name == "pass" and not self._is_warm:
                self._warm_up(phase)
            started = time.monotonic()
            self.executor.run(phase.stages, phase.lanes, deadline)
            self.state.estimator.learn(phase, time.monotonic() - started)

    def _warm_up(self, phase: Phase) -> None:
        """Start a lone worker ahead of its first pass, which tells how fast the machine is."""
        self._is_warm = True
        stage = next(one for one in phase.stages if isinstance(one, WholePass))
        if self.state.hardware.wide_lanes > 1 or not all(need.done for need in stage.needs):
            return
        lane = lane_for(stage, self.executor.plan(Demand(1)), [])
        if is_own() and not lane.gpu:  # The tuning's group makes the pass too, and saves a start.
            warm_up(Shape.of(lane), stage.store, 1)
        stage.warm_up(lane)

    def _enter(self, candidate: Candidate, trial: dict[str, float] | None = None) -> None:
        self.standing.add(candidate, self.state.rate(candidate))
        self.journal.entries.append(Entry(candidate, self.spent / 60, trial))
        self._keep_time()
        self.executor.note(f"{named(candidate)}: {report.outcome(self.standing, candidate)}")
        self._log(len(self.journal.entries), self.journal.entries[-1])

    def _log(self, number: int, entry: Entry) -> None:
        rating = self.standing.ratings[entry.candidate]
        name = f"candidate {number}"
        point = {"step": 1, "gain": rating.gain, "score": rating.score, "minutes": entry.minutes}
        values = {"candidate": named(entry.candidate), **(entry.trial or {})}
        self.tracker.log_curve(name, name, values, [point], "FINISHED")

    def _keep_time(self) -> None:
        self.journal.seconds = self.spent
        self.journal.write(self.state.file)

    @property
    def _trials(self) -> list[Trial]:
        ratings = self.standing.ratings
        return [
            Trial(e.trial, [ratings[e.candidate].gain]) for e in self.journal.entries if e.trial
        ]

    @property
    def _search_lanes(self) -> int:
        return min(self.state.hardware.units, self.state.settings.trials - len(self._trials), 8)

    def _search_rounds(self, left: float) -> int:
        """Count the rounds of trials that fit, if each trial is as long as any can be."""
        tuned = self.standing.best_tuned
        if not tuned or self._search_lanes < 1:
            return 0
        space = self.state.strategy.search_space()
        highest = {name: values.ends[-1] for name, values in space.items()}
        rates = (highest["learning_rate"] / (1.001 + lane) for lane in range(self._search_lanes))
        one_round = [drawn(tuned[0], highest | {"learning_rate": rate}) for rate in rates]
        rounds = (left - _SEARCH_START_SECONDS) // self.state.step_seconds(one_round)
        return int(max(0, min(rounds, _SEARCH_ROUNDS)))

    def _search(self, rounds: int, deadline: float) -> None:
        state = self.state
        assert self.standing.best_tuned
        (best,) = self.standing.best_tuned
        earlier = self._trials
        plan = replace(self.executor.plan(Demand(self._search_lanes)), deadline=deadline)
        count = min(state.settings.trials, len(earlier) + rounds * plan.lanes)
        space = state.strategy.search_space()
        self.executor.note(f"Ray Tune draws {count - len(earlier)} trials over {', '.join(space)}")

        def ended(trial: Trial) -> None:
            if trial.error:
                self.executor.note(f"a trial ended early: {trial.error}")
            else:
                self._run(state.builder.stages([candidate := drawn(best, trial.values)]))
                self._enter(candidate, trial.values)

        objective = partial(_gain, state.builder, best)
        seed = state.settings.every_seed[0]
        search(objective, space, 1, earlier, plan, ended, trials=count, stop_early=False, seed=seed)
        if len(self._trials) == len(earlier):
            raise OutOfTime("no trial finished")

    def _publish(self) -> Published:
        state = self.state
        methods = state.methods(*self.best)
        self._run(scoring_of(methods))
        if self.journal.published[-1:] != [len(self.journal.entries)]:
            self.journal.published.append(len(self.journal.entries))
            self._keep_time()
        published = publish("fit", report.comparison(state, methods))
        self.on_disk = self.best
        return published


def _gain(builder: Builder, best: Member, values: dict[str, Any], run: Runner) -> Iterator[float]:
    candidate = drawn(best, values)
    run(builder.stages([candidate]))
    yield rating_of(builder, candidate).gain
