"""Sole use of a folder or of a stage, on a disk or in an object store."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.terminal import say

_LOCKS = ".locks"
_LEASES = ".leases"
_RENEW_SECONDS = 3.0
_LAPSE_SECONDS = 30.0


@contextlib.contextmanager
def sole_use(folder: Location) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            if folder.scheme:
                stack.enter_context(_lease(folder / _LEASES))
            else:
                stack.enter_context(FileLock(Path(folder.path, ".lock"), blocking=False))
        except Timeout:
            message = f"{folder}: another job is writing there. Wait, or choose another folder."
            raise InputError(message) from None
        except OSError as error:
            raise InputError(f"{folder}: cannot be written ({error}). Choose another.") from None
        yield


def make_writable(store: Location) -> None:
    try:
        (store / _LOCKS).mkdir()
    except OSError as error:
        raise InputError(f"{store}: cannot be written ({error}). Choose another.") from None


@contextlib.contextmanager
def in_turn(store: Location, name: str, waiting: Callable[[], None]) -> Iterator[None]:
    """Wait until no other job that shares the store holds this name, and hold it."""
    lock = store / _LOCKS / name
    with contextlib.ExitStack() as stack:
        for attempt in itertools.count():
            try:
                stack.enter_context(
                    _lease(lock) if lock.scheme else FileLock(lock.path, blocking=False)
                )
                break
            except Timeout:
                if not attempt:
                    waiting()
                # At random: two jobs that ask for a lease at once both give way.
                time.sleep(random.SystemRandom().uniform(0, _RENEW_SECONDS if lock.scheme else 0.5))
        yield


@contextlib.contextmanager
def _lease(leases: Location) -> Iterator[None]:
    """Hold a lease in an object store, which has no locks but lists what was written at once.

    So each job writes a file of its own and then looks for others: of two, one sees the other.
    """
    own = leases / uuid.uuid4().hex
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                if not own.exists():
                    say(f"{leases.parent}: another job took it over during an outage.", stderr=True)
                    os.kill(os.getpid(), signal.SIGTERM)
                    break
                own.write_json(uuid.uuid4().hex)  # Version 0.1.0 compares the content.

    leases.mkdir()
    own.write_json(own.name)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        _outlast(own)
        yield
    finally:
        ended.set()
        renewer.join()
        with contextlib.suppress(OSError):
            own.remove()


def _outlast(own: Location) -> None:
    """Wait for the other leases to lapse by staying unchanged, so that no two clocks are compared.

    They are only listed: reading one would fail if its job ended at that moment.
    """
    leases = own.parent

    def renewals() -> dict[str, int]:
        return {one.base_name: one.mtime_ns for one in leases.entries() if one.path != own.path}

    others = renewals()
    deadline = time.monotonic() + _LAPSE_SECONDS
    if others and leases.name == _LEASES:
        say("An earlier job left its lease; waiting to see whether it still runs.", stderr=True)
    while others and time.monotonic() < deadline:
        time.sleep(_RENEW_SECONDS / 3)
        now = {name: renewed for name, renewed in renewals().items() if name in others}
        if not now.items() <= others.items():
            raise Timeout(str(leases))
        others = now
    for name in others:
        (leases / name).remove()
