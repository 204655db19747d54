"""Sole use of a folder, on a disk or in an object store."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.tracking.terminal import say

_RENEW_SECONDS, _LAPSE_SECONDS = 3.0, 30.0


@contextlib.contextmanager
def sole_use(folder: Location) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            if folder.scheme:
                stack.enter_context(_lease(folder / ".leases"))
            else:
                stack.enter_context(FileLock(Path(folder.path, ".lock"), blocking=False))
        except Timeout:
            raise InputError(
                f"{folder}: another job is writing there. Wait, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"{folder}: cannot be written ({error}). Choose another.") from None
        yield


@contextlib.contextmanager
def _lease(leases: Location) -> Iterator[None]:
    """Object stores have no locks, but they list what was written at once.

    So each job writes a file of its own and then looks for others: of two, one sees the other.
    """
    own, ended = leases / uuid.uuid4().hex, threading.Event()

    def renew() -> None:
        for count in itertools.count(1):
            if ended.wait(_RENEW_SECONDS):
                return None
            with contextlib.suppress(OSError):
                if not own.exists():
                    say(f"{leases.parent}: another job took it over during an outage.", stderr=True)
                    return _thread.interrupt_main()
                own.write_json(count)

    leases.mkdir()
    own.write_json(0)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        _outlast([leases / info.base_name for info in leases.walk() if info.path != own.path])
        yield
    finally:
        ended.set()
        renewer.join()
        with contextlib.suppress(OSError):
            own.remove()


def _outlast(others: list[Location]) -> None:
    """A lease lapses if it stays unchanged for a while, so no two clocks are compared."""
    first, deadline = {one: one.read_json() for one in others}, time.monotonic() + _LAPSE_SECONDS
    if others:
        say("An earlier job left its lease; waiting to see whether it still runs.", stderr=True)
    while any(one.exists() for one in others) and time.monotonic() < deadline:
        time.sleep(_RENEW_SECONDS / 3)
        if any(one.read_json() not in (count, None) for one, count in first.items()):
            raise Timeout(str(others[0].parent))
    for one in others:
        one.remove()
