"""Mapping a function over items or tables with Ray Data. Results come back in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from univ_ray.runtime import idle
from univ_ray.runtime.cancellation import check_cancelled
from univ_ray.runtime.plan import TASK_CPUS, Plan
from univ_ray.runtime.remote import WORKER_ENVIRONMENT, with_threads

T = TypeVar("T")
Dataset = Any  # Ray Data's


@dataclass(frozen=True)
class Shared:
    """A large value in the object store, which tasks fetch instead of each being sent a copy."""

    reference: Any
    in_process: bool = False  # Without Ray, `reference` is the value itself.

    @classmethod
    def of(cls, value: Any, plan: Plan) -> Shared:
        if plan.in_process:
            return cls(value, in_process=True)
        import ray

        return cls(ray.put(value))

    def get(self) -> Any:
        if self.in_process:
            return self.reference
        import ray

        return ray.get(self.reference)


def from_tables(tables: Sequence[pa.Table]) -> Dataset:
    import ray

    idle.release()  # Its tasks need whole CPUs.
    return ray.data.from_arrow(list(tables))


def map_tables(dataset: Dataset, function: Callable[..., Any], *arguments: Any) -> Dataset:
    return dataset.map_batches(function, batch_size=None, batch_format="pyarrow", fn_args=arguments)


def results_of(dataset: Dataset, function: Callable[[pa.Table], T]) -> Iterator[T]:
    """Call the function on each block, and yield what it returns."""
    return _results(map_tables(dataset, lambda block: _pack(function(block))))


def map_items(
    items: Sequence[Any], function: Callable[[Any], T], cpus: float = TASK_CPUS
) -> Iterator[T]:
    """Call the function on each item, in a task of its own."""
    if cpus > TASK_CPUS:
        idle.release()
    return _map(items, fn=_OnItem.call, fn_args=[function], num_cpus=cpus)


def map_in_actors(items: Sequence[Any], function: Callable[[Any], T], plan: Plan) -> Iterator[T]:
    """Call the function on each item, in a pool with an actor for each of the plan's workers.

    An actor keeps its GPU and its model between items, and takes seconds to start.
    """
    work = partial(with_threads, plan.threads, function)
    if plan.in_process:
        return map(work, items)
    from ray.data import ActorPoolStrategy

    idle.release()
    return _map(
        items,
        fn=_OnItem,
        fn_constructor_args=[work],
        compute=ActorPoolStrategy(size=min(len(items), plan.slots * plan.workers)),
        runtime_env=WORKER_ENVIRONMENT,
        **plan.worker_resources,
    )


class _OnItem:
    """Calls a function on the one pickled item of a block, in a task or as an actor."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, block: pa.Table) -> pa.Table:
        return self.call(block, self.function)

    @staticmethod
    def call(block: pa.Table, function: Callable[[Any], Any]) -> pa.Table:
        return _pack(function(_unpack(block)))


def _map(items: Sequence[Any], **options: Any) -> Iterator[Any]:
    import ray

    # Not `from_arrow`, whose own tasks need a whole CPU, which trainers may not leave.
    rows = [row for item in items for row in _pack(item).to_pylist()]
    blocks = ray.data.from_items(rows, override_num_blocks=len(rows))
    return _results(blocks.map_batches(**options, batch_size=1, batch_format="pyarrow"))


def _results(dataset: Dataset) -> Iterator[Any]:
    for block in dataset.iter_batches(batch_size=1, batch_format="pyarrow"):
        check_cancelled()  # Ray Data ends an execution that nobody reads any more.
        yield _unpack(block)


def _pack(value: Any) -> pa.Table:
    from ray import cloudpickle  # Python's own would copy all of the table that a slice is from.

    return pa.table({"value": pa.array([cloudpickle.dumps(value)], pa.large_binary())})


def _unpack(block: pa.Table) -> Any:
    from ray import cloudpickle

    return cloudpickle.loads(block["value"][0].as_buffer())
