"""GPU actors that are kept between two stages, so that the next need not import torch anew."""

import contextlib
import threading
from typing import Any

SECONDS = 10  # Not longer: an idle actor holds its GPU, and keeps its node from scaling down.

_actors: dict[object, Any] = {}  # Ray ends an actor when its last handle is dropped.


def keep(actor: Any) -> None:
    """Keep an actor until it is taken, or has been idle for too long."""
    ticket = object()
    _actors[ticket] = actor
    timer = threading.Timer(SECONDS, _actors.pop, [ticket, None])
    timer.daemon = True
    timer.start()


def take() -> Any:
    """Take the actor that was used last, or return None."""
    with contextlib.suppress(KeyError):
        return _actors.popitem()[1]
    return None


def release() -> None:
    """End the idle actors, whose GPUs other work is about to ask for."""
    _actors.clear()
