"""Workers that are kept between two stages, so that the next one need not import torch anew."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

SECONDS = 10  # An idle worker holds its GPU, and keeps the autoscaler from ending its node.


class _Kept(NamedTuple):
    worker: Any
    end: Callable[[], None] | None


_kept: dict[object, _Kept] = {}


def keep(worker: Any, end: Callable[[], None] | None = None, at_least: float = 0) -> None:
    """Keep an actor or a worker group until it is taken, or has been idle for too long.

    Ray ends an actor with its last handle, so that needs no `end`.
    """
    _kept[ticket := object()] = _Kept(worker, end)
    timer = threading.Timer(max(SECONDS, at_least), _release, [ticket])
    timer.daemon = True
    timer.start()


def take(suits: Callable[[Any], bool]) -> Any:
    """Take the worker that suits and was used last, if there is one."""
    for ticket, kept in reversed(_kept.copy().items()):
        if suits(kept.worker) and _kept.pop(ticket, None) is not None:
            return kept.worker
    return None


def has(suits: Callable[[Any], bool]) -> bool:
    return any(suits(kept.worker) for kept in _kept.copy().values())


def release() -> None:
    """End the idle workers, whose GPUs or CPUs other work is about to ask for."""
    for ticket in _kept.copy():
        _release(ticket)


def _release(ticket: object) -> None:
    if (kept := _kept.pop(ticket, None)) and kept.end:
        kept.end()
