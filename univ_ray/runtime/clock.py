"""The clock that deadlines are read from. Call it as `clock.now()`, so that a test can fake it."""

import time


def now() -> float:
    return time.time()
