"""The `fit` job: it tries one candidate after another, with the best so far always on disk."""

import contextlib
from collections.abc import Callable
from statistics import fmean

from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError, OutOfTime, some
from univ_ray.jobs.comparison import Comparison
from univ_ray.jobs.execution import Executor
from univ_ray.portfolio import report
from univ_ray.portfolio.candidates import Candidate, Member, Step, describe
from univ_ray.portfolio.hardware import Hardware
from univ_ray.portfolio.journal import UNFINISHED, Entry, Save
from univ_ray.portfolio.leaderboard import mean_score
from univ_ray.portfolio.opening import Opener
from univ_ray.portfolio.preview import preview
from univ_ray.portfolio.search import Search
from univ_ray.portfolio.settings import FitSettings
from univ_ray.portfolio.state import WINNERS, FitState, stages_of
from univ_ray.portfolio.strategy import Strategy
from univ_ray.portfolio.students import StudentChooser
from univ_ray.runtime.session import on_a_cluster
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.terminal import say
from univ_ray.tracking.datasets import DataSet
from univ_ray.tracking.runs import Tracker

_CLOSING_SECONDS = 10  # for the report, MLflow and Ray's shutdown


class Portfolio:
    """The plan of a fit. It chooses each step by the results and the time of the earlier ones."""

    def __init__(self, state: FitState) -> None:
        settings, outline = state.settings, state.builder.outline
        self.state = state
        self.identity = [state.key, *state.allowance, settings.probe.in_effect()]
        first = next(iter(settings.models), None)
        self.methods = [outline(name, model) for model, name in state.names.items()]
        self.methods += [outline(name, first) for name in state.result_names]
        self.data_sets = [DataSet(n, "target", s) for n, s in state.data.targets.items()]
        if state.data.has_sources:
            self.data_sets += [DataSet(n, "source", s) for n, s in state.data.sources.items()]

    def run(self, tracker: Tracker, publish: Callable[[Comparison], object]) -> Comparison:
        with Executor(self.state.settings, tracker) as executor:
            return _Run(self.state, executor, tracker, publish).finish()

    def preview(self) -> None:
        preview(self.state)


def plan(settings: FitSettings, catalogue: Catalogue) -> Portfolio:
    return Portfolio(FitState(settings, catalogue))


class _Run:
    """One run of a fit, which goes on from where its journal ends."""

    def __init__(
        self,
        state: FitState,
        executor: Executor,
        tracker: Tracker,
        publish: Callable[[Comparison], object],
    ) -> None:
        self.state = state
        self.budget = state.budget
        self.builder = state.builder
        self.journal = state.journal
        self.leaderboard = state.leaderboard
        self.strategy = Strategy(state, lambda stage: executor.run(in_dependency_order([stage])))
        self.opener = Opener(state, executor)
        self.search = Search(state)
        self.executor = executor
        self.tracker = tracker
        self.publish = publish
        self.published: dict[str, Candidate] | None = None  # the winners that are on disk

    def finish(self) -> Comparison:
        """Take steps until none fits the time left or is worth it, and return the winners."""
        state = self.state
        self._resume()
        if state.is_finished:
            return self._score_winners()
        self.journal.finished_with = UNFINISHED
        try:
            if step := self.strategy.first_step():
                self._take_step(step)
            with contextlib.suppress(OutOfTime):
                while self._advance():
                    pass
        except KeyboardInterrupt:
            if self.published:
                say(f"The best so far is in {state.settings.out}.", stderr=True)
            state.save_journal()
            raise
        self.journal.wants_more_time = self.strategy.has_more_to_try
        if not state.unavailable:  # Else the next run tries to download them again.
            self.journal.finished_with = state.allowance
        return self._score_winners()

    def _resume(self) -> None:
        """Choose the first models, or rebuild the leaderboard from the journal."""
        state, journal = self.state, self.journal
        candidates = [entry.candidate for entry in journal.entries]
        first = [(Member(model),) for model in journal.models[:1]]
        if not self.opener.obtain([*first, *candidates]):
            raise InputError(
                f"{state.settings.out}: its fit rests on {some(state.unavailable)}, which cannot "
                "be downloaded. Check the network, or choose another --out."
            )
        self.executor.pending(
            in_dependency_order(self.builder.stages(candidates))
        )  # It finds damage.
        state.forget_lost_work()
        if state.is_finished and journal.hardware:  # No node need start.
            state.use_hardware(journal.hardware)
        else:
            with self.budget.pause() if on_a_cluster() else contextlib.nullcontext():
                state.use_hardware(
                    Hardware.measure(state.settings, self.executor, state.data.is_large)
                )
        timed = [self.builder.timing(member).done for member in journal.students]
        if state.settings.limit and not (timed and all(timed)):  # Another CPU times them anew.
            journal.students = StudentChooser(state, self.executor, self.opener).choose()
            journal.finished_with = UNFINISHED
        if not journal.models:
            self.opener.choose_models()
        self.executor.note(report.opening(state))
        for number, entry in enumerate(journal.entries, start=1):
            self.budget.run(self.executor, self.builder.stages([entry.candidate]))
            self._time_models([entry.candidate])
            self.leaderboard.results[entry.candidate] = self.builder.results(entry.candidate)
            self._log_entry(number, entry)

    def _advance(self) -> bool:
        """Do the next thing: save the winners, race, search or take a step. Say if any was left."""
        state = self.state
        reserve = state.estimate_scoring() + _CLOSING_SECONDS
        available = self.budget.left - reserve
        races = bool(self.journal.contenders) and available > 0
        step = self.journal.begun
        if not races and not state.can_resume(step, available):
            step = self.strategy.next_step(available)
        if not (step or races):
            return False
        # Saving takes time too, so a short step comes before it.
        is_short = step and state.estimate_step(step) < reserve
        if self.leaderboard.winners != self.published and not is_short:
            self.publish(self._score_winners())
            self.published = self.leaderboard.winners
            self.executor.note(f"saved the best so far in {state.settings.out}")
        elif races:
            self.opener.race(self.budget.deadline(reserve))
        elif self.search.should_precede(step, available):
            self.search.run(step, available, self.executor, self.tracker)
        else:
            self._take_step(step, reserve)
        return True

    def _take_step(self, step: Step, reserve: float | None = None) -> None:
        """Make and cross-validate its candidates, but give up with `reserve` seconds left."""
        self.journal.begun = []
        if not self.opener.obtain(step):
            return
        self.journal.begun = step
        self.state.save_journal()
        deadline = None if reserve is None else self.budget.deadline(reserve)
        try:
            self.budget.run(self.executor, self.builder.stages(step), deadline)
        except OutOfTime:
            self.state.save_journal()
            self.executor.note("the time is up; with more minutes, the last step would go on")
            raise
        self.journal.begun = []
        self._time_models(step)
        self.leaderboard.results |= {c: self.builder.results(c) for c in step}
        for candidate in step:
            self._record(candidate)

    def _time_models(self, candidates: Step) -> None:
        """Time each network while nothing else runs."""
        for member in (member for candidate in candidates for member in candidate):
            self.budget.run(self.executor, [self.builder.timing(member)])

    def _record(self, candidate: Candidate) -> None:
        """Enter a cross-validated candidate in the journal and the logs."""
        self.journal.entries.append(Entry(candidate, self.budget.spent / 60))
        self.state.save_journal()
        self.executor.note(f"{describe(candidate)}: {report.outcome(self.leaderboard, candidate)}")
        self._log_entry(len(self.journal.entries), self.journal.entries[-1])

    def _log_entry(self, number: int, entry: Entry) -> None:
        results, name = self.leaderboard.results, f"candidate {number}"
        gain = self.leaderboard.lead(entry.candidate, next(iter(results))).gain
        score = mean_score(results[entry.candidate])
        point = {"step": 1, "gain": gain, "score": score, "minutes": entry.minutes}
        parameters = {"candidate": describe(entry.candidate)}
        self.tracker.log_curve(name, name, parameters, [point], "FINISHED")

    def _score_winners(self) -> Comparison:
        journal, methods = self.journal, self.state.methods()
        self.budget.run(self.executor, stages_of(methods))
        minutes = journal.entries[-1].minutes
        journal.saves = [save for save in journal.saves if save.minutes < minutes]
        for method in methods[-len(WINNERS) :]:
            compared_at = mean_score(self.leaderboard.results[self.state.reported[method.name]])
            score = fmean(stage.result.score for row in method.scorers for stage in row.values())
            journal.saves.append(Save(minutes, method.name, compared_at, score))
        self.state.save_journal()
        return report.comparison(self.state, methods)
