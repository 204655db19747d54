"""Bringing a pretrained or saved network into the stage store, where every worker can reach it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from univ_ray.networks.names import NamedNetwork, is_saved_model
from univ_ray.networks.spec import ModelSpec, NetworkSpec, may_be_misread
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import NetworkStage
from univ_ray.storage import Location


class Import(NetworkStage):
    """Copies a named network into the stage store, where every worker can reach it."""

    kind = "import"
    on_driver = True

    def __init__(self, store: Location, network: NamedNetwork) -> None:
        self.network, inputs = network, network.identity()
        label = Location.of(network.name).name if is_saved_model(network.name) else network.name
        super().__init__(store, label, inputs)
        self.spec: NetworkSpec = (
            ModelSpec.read(self.folder).networks[0] if self.done else network.spec()
        )
        if may_be_misread(self.spec) and self.spec != (corrected := network.spec()):
            self.spec = corrected  # What 0.1.0 stored under this name is wrong.
            super().__init__(store, label, inputs | {"corrected": True})
        self.view = self.spec.view

    @cached_property
    def width(self) -> int:
        """Count its features, which needs no weights."""
        if self.done:
            return self.result["width"]
        from univ_ray.networks.network import Network

        return Network(self.spec).width

    def run(self, plan: Plan) -> dict[str, Any]:
        network = self.network.load()
        network.save(self.folder)
        return network.size()
