"""Reading a whole data set in parallel while a job plans, and where the results are cached."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from univ_ray.data.named import is_named
from univ_ray.errors import InputError
from univ_ray.runtime.datasets import map_items
from univ_ray.runtime.plan import Demand, ResourceSettings
from univ_ray.runtime.preflight import check_cluster
from univ_ray.runtime.session import on_a_cluster, session
from univ_ray.storage import Location, digest, user_cache
from univ_ray.terminal import Progress, say
from univ_ray.threads import ahead

T = TypeVar("T")
_PER_CORE = 16  # items in one execution
_QUIET_SECONDS = 5


@contextlib.contextmanager
def say_if_slow(text: str) -> Iterator[None]:
    """Tell the user what is going on, if the block takes more than a few seconds."""
    timer = threading.Timer(_QUIET_SECONDS, say, [text], {"stderr": True})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@dataclass(frozen=True)
class Scanner:
    """The driver's threads read a small set. Ray's workers read a large one."""

    store: Location | None = None
    resources: ResourceSettings = ResourceSettings()  # noqa: RUF009  It is frozen.

    def memory(self, key: object, suffix: str, is_large: bool) -> Location:
        """Return the cache file for a key. A cluster's is in the store, for the next driver."""
        in_store = self.store and is_large and (self.store.scheme or on_a_cluster())
        home = self.store if self.store and in_store else Location.of(user_cache())
        return home / f"contents/{digest(key)}.{suffix}"

    def map(
        self,
        function: Callable[[Any], T],
        items: Sequence[Any],
        root: Location,
        is_large: bool,
        load: Callable[[Any], Any] = lambda item: item,
        title: str = "scan",
    ) -> Iterator[T]:
        """Call the function on parts of the set at `root`, in order, and show the progress.

        `load` turns an item into the function's argument, on the driver, shortly before its turn.
        `title` names the work, before the set's name.
        """
        with Progress() as progress:
            if is_large and len(items) > 1 and not (is_named(root) and on_a_cluster()):
                results = self._on_workers(function, items, load, root, progress)
            else:
                threads = self.resources.cpus or os.cpu_count() or 1
                results = ahead(function, map(load, items), threads)
            progress.show(0, [(label := f"{title} {root.name}", 0)])
            for done, result in enumerate(results, start=1):
                progress.show(done / len(items), [(label, done / len(items))])
                yield result

    def _on_workers(
        self,
        function: Callable[[Any], T],
        items: Sequence[Any],
        load: Callable[[Any], Any],
        root: Location,
        progress: Progress,
    ) -> Iterator[T]:
        with session(self.resources, Demand(len(items), gpu=False)) as plan:
            check_cluster(None, [root], plan, progress.note)
            step = _PER_CORE * plan.capacity  # Ray Data holds several copies of what it is given.
            for start in range(0, len(items), step):
                batch = [load(item) for item in items[start : start + step]]
                for result in map_items(batch, partial(_return_refusal, function), cpus=1):
                    if isinstance(result, InputError):
                        raise result
                    yield result


def _return_refusal(function: Callable[[Any], T], item: Any) -> T | InputError:
    """Call the function, and return an InputError that Ray Data would bury in its own error."""
    try:
        return function(item)
    except InputError as error:
        return error
