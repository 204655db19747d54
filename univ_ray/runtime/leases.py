"""Who computes which stage, where several schedulers share a store, as a search's trials do."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from typing import Any

from univ_ray.runtime.cluster import on_the_driver

_LEASE_SECONDS = 60


class LeaseTable:
    """Leases on stages. One lapses unless renewed, so a dead scheduler blocks nobody for long."""

    def __init__(self) -> None:
        self.leases: dict[str, tuple[str, float]] = {}

    def hold(
        self, owner: str, wanted: Sequence[str], most: int, now: float | None = None
    ) -> list[str]:
        """Lease the first `most` of `wanted` that are free. The owner's other leases end."""
        now = time.monotonic() if now is None else now
        self.leases = {
            key: (who, since)
            for key, (who, since) in self.leases.items()
            if who != owner and now - since < _LEASE_SECONDS
        }
        granted = [key for key in wanted if key not in self.leases][:most]
        self.leases |= dict.fromkeys(granted, (owner, now))
        return granted


class Leases:
    """One scheduler's client of the lease table. It can be handed to other processes."""

    def __init__(self, actor: Any = None) -> None:
        import ray

        here = on_the_driver()
        self.actor = actor or ray.remote(num_cpus=0, label_selector=here)(LeaseTable).remote()
        self.owner = uuid.uuid4().hex

    def for_another(self) -> Leases:
        return Leases(self.actor)

    def hold(self, wanted: Sequence[str], most: int) -> list[str]:
        import ray

        return ray.get(self.actor.hold.remote(self.owner, wanted, most))
