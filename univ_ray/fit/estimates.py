"""The phases in which `fit` runs stages, and how long each will take."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from univ_ray.data.ingest import Ingest
from univ_ray.evaluation.choice import MOST_ROWS, PartChoice
from univ_ray.evaluation.examination import Examination
from univ_ray.evaluation.stage import Probe
from univ_ray.fit.hardware import Hardware
from univ_ray.models.features import Features
from univ_ray.models.passes import WholePass
from univ_ray.models.stages import Import
from univ_ray.runtime import idle
from univ_ray.runtime.groups import is_group
from univ_ray.runtime.stages import Stage, with_needs
from univ_ray.training.top import TuneTop

# Each phase runs these stages, after all that they need.
_PHASES = {"read": Ingest, "pass": WholePass, "tune": TuneTop, "top": Features, "rate": Stage}
# First guesses, in seconds, from two cores. `Estimator.learn` corrects them.
_START = {"read": 3.0, "tune": 14.0}
_IMAGE, _TRAINING_STEP, _SMALL_STAGE = 0.001, 0.01, 0.5
_CHOICE, _PROBE = 0.5, 0.7  # for `MOST_ROWS` rows of one part
_OF_PASS = {"tune": 1.25, "top": 1.0}  # the time of a multiply-add, against that in a pass
_OF_LAYERS = 5  # times as long
_DOUBT = 10  # seconds of evidence that weigh as much as the first guess


class Phase(NamedTuple):
    name: str
    stages: list[Stage]
    lanes: int | None
    guess: float  # seconds
    start: float


@dataclass
class Estimator:
    hardware: Hardware
    timings: dict[str, tuple[float, float]]  # by phase: the seconds guessed, and those taken
    _densities: dict[str, float] = field(default_factory=dict)

    def phases(self, stages: Sequence[Stage], finished: Collection[str] = ()) -> Iterator[Phase]:
        """Put the pending stages in phases. Those with a key in `finished` count as done."""
        waiting = [s for s in with_needs(stages) if not (s.done or s.key in finished)]
        for name, kind in _PHASES.items():
            if leading := [stage for stage in waiting if isinstance(stage, kind)]:
                every = with_needs(leading)
                keys = {stage.key for stage in every}
                own = [stage for stage in waiting if stage.key in keys]
                waiting = [stage for stage in waiting if stage.key not in keys]
                lanes = min(len(leading), self.hardware.wide_lanes)
                usable = sum(stage.max_workers for stage in leading)
                is_wide = issubclass(kind, Ingest | Features)
                shared = not self.hardware.gpu or kind is Ingest
                units = self.hardware.units if shared else min(self.hardware.units, usable)
                guess = sum(self._seconds(stage, units) for stage in own)
                name = "probe" if any(isinstance(stage, Probe) for stage in own) else name
                start = 0 if name == "tune" and idle.has(is_group) else _START.get(name, 0)
                yield Phase(name, every, lanes if is_wide else None, guess, start)

    def seconds(self, stages: Sequence[Stage], finished: Collection[str] = ()) -> float:
        phases = self.phases(stages, finished)
        return sum(p.start + p.guess * self._factor(p.name) for p in phases)

    def learn(self, phase: Phase, seconds: float) -> None:
        guessed, taken = self.timings.get(phase.name, (0, 0))
        seconds = max(0, seconds - phase.start)
        self.timings[phase.name] = guessed + phase.guess, taken + seconds

    def _factor(self, name: str) -> float:
        """Say how far off the guesses were. Until a network's phase has run, the pass tells."""
        first = self._factor("pass") * _OF_PASS[name] if name in _OF_PASS else 1
        guessed, taken = self.timings.get(name, (0, 0))
        return (taken + first * _DOUBT) / (guessed + _DOUBT)

    def _seconds(self, stage: Stage, units: int) -> float:
        if isinstance(stage, Ingest):
            return _IMAGE * len(stage.samples) / min(units, 8)
        if isinstance(stage, Features | TuneTop):
            steps = stage.steps if isinstance(stage, TuneTop) else 0
            work = stage.cost * self._density(stage) / (self.hardware.rate * units)
            return max(work, steps * _TRAINING_STEP) + _SMALL_STAGE / units
        if isinstance(stage, PartChoice | Probe | Examination):
            size = len(stage.vectors.data.samples) / MOST_ROWS
            each = _CHOICE * min(1, size) if isinstance(stage, PartChoice) else _PROBE * size
            layered = sum(one.is_view for one in stage.vectors.features)
            return each * (1 + layered * (_OF_LAYERS - 1)) / min(units, 4)
        return 0 if stage.is_view else _SMALL_STAGE * (1 + 3 * stage.on_driver)

    def _density(self, stage: Stage) -> float:
        """Give the multiply-adds for each unit of a stage's cost, by the model it rests on."""
        download = next(one for one in with_needs([stage]) if isinstance(one, Import))
        if (backbone := download.spec.backbone) not in self._densities:
            self._densities[backbone] = download.size.multiply_adds / download.forward_cost(1)
        return self._densities[backbone]
