"""Fitting a training's number of steps to the time that it has."""

import math
from typing import NamedTuple

from univ_ray.runtime import clock

_COOL_DOWN_SHARE = 0.05  # of the steps taken
_MIN_COOL_DOWN = 4


class TimeLimit(NamedTuple):
    seconds: float  # of training, over all of its restarts
    finish_by: float = math.inf  # by `clock.now()`, however long it has waited for nodes

    def end(self, seconds_trained: float) -> float:
        """Return the time at which a training that starts or resumes now must end."""
        return min(clock.now() + self.seconds - seconds_trained, self.finish_by)


class Pace:
    """Times a training's steps, and says how many there is time for.

    The learning rate reaches zero at the last step. So a training that is slower than planned, or
    that loses workers, follows a shorter schedule, and is not cut off at a high rate.
    """

    def __init__(self, planned_steps: int, finish_by: float) -> None:
        """`finish_by` is a time by `clock.now()`."""
        self.planned_steps = planned_steps
        self.finish_by = finish_by
        self._marks: list[tuple[int, float]] = []

    @property
    def timed_steps(self) -> int:
        return self._marks[-1][0] - self._marks[0][0] if self._marks else 0

    def refit(self, step: int, steps: int) -> int:
        """Return the new total of steps, now that `step` of the expected `steps` are done."""
        now = clock.now()
        self._marks.append((step, now))
        # By the later half, as the first steps include reading the data and choosing kernels.
        first_step, started = self._marks[(len(self._marks) - 1) // 2]
        if step >= steps or now <= started:
            return steps
        affordable = int((self.finish_by - now) * (step - first_step) / (now - started))
        # After a long stall no time may be left. A few steps at a low rate are still worth it.
        cool_down = min(steps - step, max(_MIN_COOL_DOWN, int(_COOL_DOWN_SHARE * step)))
        return min(self.planned_steps, step + max(affordable, cool_down))
