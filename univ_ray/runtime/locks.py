"""The lock that keeps two jobs from writing one stage, or one output folder, at the same time.

On a disk it is the system's file lock, which ends with its process. A bucket has no locks, so
there it is a file that its holder keeps rewriting, and that lapses if it stays unchanged.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from filelock import FileLock, Timeout

from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.terminal import say

_LOCKS = ".locks"
_OUTPUT_LOCK_FILE = ".lock"
_OUTPUT_CLAIMS = ".leases"
_RENEW_SECONDS = 3.0
_LAPSE_SECONDS = 30.0


class Busy(Exception):
    """Another job holds the lock."""


@contextlib.contextmanager
def lock_output(folder: Location) -> Iterator[None]:
    """Lock an output folder, or raise `InputError` if another job has locked it."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            name = _OUTPUT_CLAIMS if folder.scheme else _OUTPUT_LOCK_FILE
            stack.enter_context(_hold(folder / name))
        except Busy:
            message = f"{folder}: another job is writing there. Wait, or choose another folder."
            raise InputError(message) from None
        except OSError as error:
            raise InputError(f"{folder}: cannot be written ({error}). Choose another.") from None
        yield


def make_writable(store: Location) -> None:
    """Create the store, or refuse it."""
    try:
        (store / _LOCKS).mkdir()
    except OSError as error:
        raise InputError(f"{store}: cannot be written ({error}). Choose another.") from None


def try_lock(store: Location, name: str) -> contextlib.AbstractContextManager[None]:
    """Lock a name in a store. Entering raises `Busy` if another job has locked it."""
    return _hold(store / _LOCKS / name)


@contextlib.contextmanager
def wait_for_lock(store: Location, name: str, waiting: Callable[[], None]) -> Iterator[None]:
    """Lock a name in a store, and wait for it if need be. `waiting` is called once before that."""
    with contextlib.ExitStack() as stack:
        for attempt in itertools.count():
            try:
                stack.enter_context(try_lock(store, name))
                break
            except Busy:
                if attempt == 0:
                    waiting()
                time.sleep(retry_seconds(store))
        yield


def retry_seconds(store: Location) -> float:
    """Draw a pause before the next try. In a bucket, two jobs that try at once both give way."""
    return random.SystemRandom().uniform(0, _RENEW_SECONDS if store.scheme else 0.5)


def _hold(lock: Location) -> contextlib.AbstractContextManager[None]:
    return _hold_in_bucket(lock) if lock.scheme else _hold_on_disk(lock)


@contextlib.contextmanager
def _hold_on_disk(lock: Location) -> Iterator[None]:
    file_lock = FileLock(lock.path)
    try:
        file_lock.acquire(blocking=False)
    except Timeout:
        raise Busy from None
    try:
        yield
    finally:
        file_lock.release()


@contextlib.contextmanager
def _hold_in_bucket(lock: Location) -> Iterator[None]:
    """Write a claim into the folder `lock`, and then look for other claims.

    A bucket lists a file as soon as it is written, so of two jobs at least one sees the other.
    """
    claim = lock / uuid.uuid4().hex
    released = threading.Event()

    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                if not claim.exists():
                    say(f"{lock.parent}: another job took it over during an outage.", stderr=True)
                    os.kill(os.getpid(), signal.SIGTERM)
                    break
                claim.write_bytes(b"")

    lock.mkdir()
    claim.write_bytes(b"")
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        _outlast_other_claims(claim)
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):
            claim.remove()


def _outlast_other_claims(claim: Location) -> None:
    """Wait for the other claims to lapse, and raise `Busy` if one is renewed.

    A claim counts as renewed if its modification time changes, so no two machines' clocks are
    compared. Claims are listed and never read, since one may vanish at any moment.
    """
    lock = claim.parent

    def renewals() -> dict[str, int]:
        return {info.base_name: info.mtime_ns for info in lock.entries() if info.path != claim.path}

    others = renewals()
    deadline = time.monotonic() + _LAPSE_SECONDS
    if others and lock.name == _OUTPUT_CLAIMS:
        say("An earlier job left its lock; waiting to see whether it still runs.", stderr=True)
    while others and time.monotonic() < deadline:
        time.sleep(_RENEW_SECONDS / 3)
        latest = {name: renewed for name, renewed in renewals().items() if name in others}
        if not latest.items() <= others.items():
            raise Busy
        others = latest
    for name in others:
        (lock / name).remove()
