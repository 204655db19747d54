"""Ranking the candidates by cross-validation, and choosing the one to recommend."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from univ_ray.evaluation.head_stages import compare
from univ_ray.evaluation.vectors import CVResult
from univ_ray.portfolio.candidates import (
    Candidate,
    Member,
    find_teacher,
    is_fine_tuned,
    is_frozen,
    is_plain,
    is_student,
)

Results = Mapping[str, Sequence[CVResult]]  # by target, one for each seed

_MIN_GAIN = 1.0  # in percent of the loss
_MIN_LEAD = 0.25  # over an earlier fine-tuning
# A further lead for each unit of interpolation weight: fine-tuning forgets what no target shows.
_FORGETTING_PENALTY = 10
_MIN_STANDARD_ERRORS = 1.5
_MAX_POINTS_LOST = 1.0
_HIGH_SCORE = 95
_SOLVED_LOSS = 0.03


@dataclass(frozen=True)
class Lead:
    """How one candidate did against another, on the rows on which both were scored."""

    gain: float  # the share of the other's log loss that it removes on the mean target, in percent
    error: float  # the gain's standard error
    points: float | None  # of the mean score; None unless both scores are of the same rows
    regressions: tuple[str, ...]  # the targets on which it is clearly worse

    @classmethod
    def measure(cls, candidate: Results, other: Results) -> "Lead":
        gains, errors, regressions = [], [], []
        same_rows = True
        for target, seeds in candidate.items():
            gain, error = np.mean(list(map(compare, seeds, other[target])), axis=0)
            gains.append(gain)
            errors.append(error)
            is_paired = seeds[0].ids == other[target][0].ids
            same_rows &= is_paired
            lost = mean_score({target: other[target]}) - mean_score({target: seeds})
            if gain < -error and (lost > _MAX_POINTS_LOST or not is_paired):
                regressions.append(target)
        points = mean_score(candidate) - mean_score(other) if same_rows else None
        error = np.linalg.norm(errors) / len(errors)
        return cls(fmean(gains), float(error), points, tuple(regressions))

    @property
    def is_clear(self) -> bool:
        return self.gain > max(_MIN_GAIN, _MIN_STANDARD_ERRORS * self.error)

    @property
    def may_gain(self) -> bool:
        """Whether the rows are too few to rule out a gain that matters."""
        return self.gain + 2 * self.error > 2 * _MIN_GAIN

    def is_worth(self, costs_more: bool) -> bool:
        """Say whether it is more than a tie. A lower loss must be clear, or show in the score."""
        if self.is_clear or self.points is None:
            return self.is_clear
        if costs_more:
            return self.gain > _MIN_GAIN and self.points > 0
        return self.gain > 0 and self.points >= 0


@dataclass
class Leaderboard:
    """The candidates' results in the order in which they came, and the winners so far."""

    cost: Callable[[Candidate], float]  # of inference
    meets_limit: Callable[[Candidate], bool] = lambda candidate: True
    fixed_baseline: str | None = None
    results: dict[Candidate, Results] = field(default_factory=dict)
    _leads: dict[tuple[Candidate, Candidate], Lead] = field(default_factory=dict)

    def lead(self, candidate: Candidate, other: Candidate | None = None) -> Lead:
        """Compare a candidate with another, by default the baseline."""
        pair = candidate, other or self.baseline
        if pair not in self._leads:
            self._leads[pair] = Lead.measure(*(self.results[c] for c in pair))
        return self._leads[pair]

    @property
    def plain(self) -> list[Candidate]:
        """The pretrained models as they are."""
        return list(filter(is_plain, self.results))

    @property
    def baseline(self) -> Candidate:
        """The model that is fine-tuned and compared with. Unless it is fixed, the best one."""
        return (Member(self.fixed_baseline),) if self.fixed_baseline else self._choose(self.plain)

    @property
    def single(self) -> Candidate:
        """The best at the baseline's inference cost."""
        holder = baseline = self.baseline
        for candidate in self.fine_tuned:
            lead, needed = self.lead(candidate, baseline), 0.0
            if holder != baseline:
                needed = self.lead(holder, baseline).gain + _MIN_LEAD
                needed += _FORGETTING_PENALTY * max(0, candidate[0].mix - holder[0].mix)
            if lead.is_clear and not lead.regressions and lead.gain > needed:
                holder = candidate
        return holder

    @property
    def best(self) -> Candidate:
        """The best at any cost, and the cheaper where they tie."""
        tuned = self.fine_tuned
        others = (c for c in self.results if c not in tuned and not is_student(c))
        return self._improve_on(self.single, others)

    @property
    def fitted(self) -> Candidate:
        """The one to recommend: the best that meets the limit."""
        if self.meets_limit(best := self.best):
            return best
        return self.choose_within_limit(filter(self.meets_limit, self.results))

    def choose_within_limit(self, candidates: Iterable[Candidate]) -> Candidate:
        """Choose the one with the lowest loss, whatever it costs."""
        holder, *others = candidates
        for challenger in others:
            lead = self.lead(challenger, holder)
            # Few labels may not show what a teacher adds to the same network, so it wins a tie.
            is_taught = challenger[0].model == holder[0].model and find_teacher(challenger)
            if lead.gain > (-lead.error if is_taught and lead.points is not None else 0):
                holder = challenger
        return holder

    @property
    def best_frozen(self) -> Candidate:
        return self._improve_on(self.baseline, filter(is_frozen, self.results))

    @property
    def winners(self) -> dict[str, Candidate]:
        """The two winners, by the names of their methods."""
        return {"single": self.single, "fitted": self.fitted}

    @property
    def fine_tuned(self) -> list[Candidate]:
        """The fine-tunings of the baseline."""
        (baseline,) = self.baseline
        return [c for c in self.results if is_fine_tuned(c) and c[0].model == baseline.model]

    @property
    def best_fine_tuned(self) -> Candidate | None:
        """The fine-tuned candidate to go on from, whether or not it beats the baseline."""
        if is_fine_tuned(single := self.single):
            return single
        return max(self.fine_tuned, key=lambda c: self.lead(c, single).gain, default=None)

    @property
    def is_solved(self) -> bool:
        """Whether the best leaves next to nothing to gain, on every target."""
        by_target = self.results[self.best].values()
        return all(fmean(result.losses) < _SOLVED_LOSS for seeds in by_target for result in seeds)

    def _improve_on(self, holder: Candidate, challengers: Iterable[Candidate]) -> Candidate:
        """Choose among the holder and those that trail it neither overall nor on any target."""
        leads = {candidate: self.lead(candidate, holder) for candidate in challengers}
        better = (c for c, lead in leads.items() if lead.is_worth(False) and not lead.regressions)
        return self._choose([holder, *better])

    def _choose(self, candidates: Iterable[Candidate]) -> Candidate:
        """Go from the cheapest up, and take each that is worth its cost."""
        holder, *others = sorted(candidates, key=self.cost)
        for challenger in others:
            lead = self.lead(challenger, holder)
            has_room = mean_score(self.results[holder]) < _HIGH_SCORE
            # With few labels, more features won on fresh images even where they seemed to tie.
            is_favoured = has_room and _extends(challenger, holder) and lead.may_gain
            if is_favoured or lead.is_worth(self.cost(challenger) > self.cost(holder)):
                holder = challenger
        return holder


def _extends(candidate: Candidate, other: Candidate) -> bool:
    """Say whether it is the other with more frozen layers or models."""
    return is_frozen(candidate) and all(replace(m, layers=True) in candidate for m in other)


def mean_score(results: Results) -> float:
    return fmean(result.score for seeds in results.values() for result in seeds)
