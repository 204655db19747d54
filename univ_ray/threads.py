"""Working ahead of a consumer, in threads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

IN_FLIGHT = 32  # requests to a bucket, each of which mostly waits


def ahead(
    function: Callable[[T], R], items: Iterable[T], threads: int, depth: int | None = None
) -> Iterator[R]:
    """Map in order. Unlike an executor's `map`, it takes only `depth` items ahead of its consumer.

    With one thread and no `depth`, it is a plain `map`.
    """
    if threads == 1 and not depth:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    futures = (pool.submit(function, item) for item in items)
    try:
        coming = deque(itertools.islice(futures, depth or 2 * threads))
        while coming:
            result = coming.popleft().result()
            coming.extend(itertools.islice(futures, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
