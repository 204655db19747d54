"""Stopping the stages that run beside one that has failed, or when the user interrupts the job."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NoReturn

from univ_ray.errors import StageError

PATIENCE_SECONDS = 30  # for a stage to stop; a trainer that is starting needs about 12
_terminating = threading.Event()
_signal: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


class Cancelled(StageError):
    """The stage was told to stop."""


@contextlib.contextmanager
def cancelled_by(signal: threading.Event) -> Iterator[None]:
    """Make `check_cancelled` raise in this thread, once the signal is set."""
    token = _signal.set(signal)
    try:
        yield
    finally:
        _signal.reset(token)


def interrupt_on_sigterm(*_: object) -> NoReturn:
    """Handle SIGTERM as Ctrl-C, except that the job hardly waits for its stages to stop.

    `ray job stop` kills it three seconds later, and it has yet to close its MLflow runs.
    """
    _terminating.set()
    raise KeyboardInterrupt


def seconds_to_stop() -> float:
    """Return how long a job waits for its cancelled stages."""
    return 0.5 if _terminating.is_set() else PATIENCE_SECONDS + 1


def check_cancelled() -> None:
    """Raise `Cancelled` if this thread's stage has to stop. Call it wherever a stage waits."""
    if (signal := _signal.get()) and signal.is_set():
        raise Cancelled("it was cancelled")
