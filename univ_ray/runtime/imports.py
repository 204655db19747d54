"""Bringing a pretrained or saved network into the stage store, where every worker can reach it."""

from __future__ import annotations

import hashlib
from typing import Any

from univ_ray.networks.names import is_saved_model
from univ_ray.networks.spec import ModelSpec, weights_file
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import NetworkStage
from univ_ray.storage import Location

_ON_THE_DRIVER = Plan(lanes=1, workers=1, threads=1, gpu=False)


class Import(NetworkStage):
    """It runs at once, without Ray: the network's view decides how the targets are ingested."""

    kind = "import"

    def __init__(self, store: Location, name: str, index: int = 0) -> None:
        self.name, self.index, where = name, index, Location.of(name)
        inputs: dict[str, Any] = {"name": name}
        if is_saved_model(name):
            with weights_file(where, index).required().open() as file:
                weights = hashlib.file_digest(file, "sha256").hexdigest()
            inputs = {"weights": weights, **ModelSpec.read(where).networks[index].model_dump()}
        elif where.is_dir():
            inputs["files"] = sorted((info.path, info.size, info.mtime_ns) for info in where.walk())
        super().__init__(store, where.name if where.exists() else name, inputs)
        if not self.done:
            self.execute(_ON_THE_DRIVER)
        self.spec = ModelSpec.read(self.folder).networks[0]
        self.view = self.spec.view

    def run(self, plan: Plan) -> dict[str, Any]:
        from univ_ray.networks.network import Network
        from univ_ray.networks.pretrained import fetch

        saved = is_saved_model(self.name)
        network = Network.load(Location.of(self.name), self.index) if saved else fetch(self.name)
        network.save(self.folder)
        return network.size()
