"""Ray Train's backend on a private Ray."""

from dataclasses import dataclass
from typing import Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import WorkerGroupCallback


class _Unconnected(Backend):
    share_cuda_visible_devices = True


@dataclass
class UnconnectedWorkers(BackendConfig):
    """A backend that leaves it to the workers to meet through a file.

    torch's own meeting place listens on every interface, even for a single worker. Without it,
    Ray's controller also has no torch to import, which saves seconds for each trainer.
    """

    backend: str | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _Unconnected


class NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[None]]:
        return {"dataset_shard_provider": [None] * len(workers)}
