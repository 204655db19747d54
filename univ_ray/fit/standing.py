"""Which candidates lead, by cross-validation on the targets' training data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from univ_ray.evaluation.target import Choice
from univ_ray.fit.candidates import Candidate, is_tuned

Choices = Mapping[str, Sequence[Choice]]  # by target, one for each seed

_EASY_LOSS = 0.05  # is added to the reference's, so that a solved target does not decide
_LEAST_GAIN = 1.0  # over the reference, in percent
_LEAST_LEAD = 0.25  # over an earlier candidate
_FORGETTING = 10  # more for each unit of mixing weight, for the targets that were not given
_SURENESS = 1.5  # standard errors
_MOST_POINTS_LOST = 1.0


@dataclass(frozen=True)
class Rating:
    score: float  # the mean over the targets, in percent
    gain: float  # the share of the reference's loss that is removed on the mean target, in percent
    error: float  # the gain's standard error
    harmed: tuple[str, ...]  # the targets that clearly lose

    @classmethod
    def of(cls, own: Choices, reference: Choices) -> "Rating":
        scores, gains, errors, harmed = [], [], [], []
        for target in own:
            (losses, score), (base, base_score) = _mean(own[target]), _mean(reference[target])
            removed = 100 * (base - losses) / (base.mean() + _EASY_LOSS)
            scores.append(score)
            gains.append(removed.mean())
            errors.append(removed.std() / np.sqrt(len(removed)))
            if score < base_score - _MOST_POINTS_LOST and gains[-1] < -errors[-1]:
                harmed.append(target)
        error = float(np.linalg.norm(errors)) / len(errors)
        return cls(float(np.mean(scores)), float(np.mean(gains)), error, tuple(harmed))

    @property
    def beats_reference(self) -> bool:
        return self.gain > max(_LEAST_GAIN, _SURENESS * self.error) and not self.harmed


@dataclass
class Standing:
    """The candidates so far, in order, and the best of them. The first is the reference."""

    single: Candidate
    fitted: Candidate
    ratings: dict[Candidate, Rating] = field(default_factory=dict)

    def add(self, candidate: Candidate, rating: Rating) -> None:
        self.ratings[candidate] = rating
        if rating.beats_reference:
            if is_tuned(candidate) and self._leads(candidate, self.single):
                self.single = candidate
            is_eligible = candidate == self.single or not is_tuned(candidate)
            if is_eligible and self._leads(candidate, self.fitted):
                self.fitted = candidate

    def _leads(self, candidate: Candidate, holder: Candidate) -> bool:
        further = (
            candidate[0].mix - holder[0].mix if is_tuned(candidate) and is_tuned(holder) else 0
        )
        lead = self.ratings[candidate].gain - self.ratings[holder].gain
        return lead > _LEAST_LEAD + _FORGETTING * max(0, further)

    @property
    def best_tuned(self) -> Candidate | None:
        """The tuned candidate to go on from, whether or not it beats the reference."""
        if is_tuned(self.single):
            return self.single
        return max(filter(is_tuned, self.ratings), key=lambda c: self.ratings[c].gain, default=None)


def _mean(seeds: Sequence[Choice]) -> tuple[np.ndarray, float]:
    return np.mean([c.losses for c in seeds], axis=0), float(np.mean([c.score for c in seeds]))
