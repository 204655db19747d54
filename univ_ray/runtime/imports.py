"""Bringing a pretrained or saved network into the stage store, where every worker can reach it."""

from __future__ import annotations

import hashlib
from typing import Any, cast

from univ_ray.data.samples import Samples
from univ_ray.descriptors.options import descriptor_named, vocabulary_images
from univ_ray.networks.names import is_saved_model
from univ_ray.networks.spec import ModelSpec, weights_file
from univ_ray.runtime.plan import ON_THE_DRIVER, Plan
from univ_ray.runtime.stages import NetworkStage
from univ_ray.storage import Location, digest, stamps


class Import(NetworkStage):
    """It runs at once, without Ray: the network's view decides how the targets are ingested."""

    kind = "import"
    resumes = True  # It runs before the store is locked, so it must delete nothing.

    def __init__(
        self,
        store: Location,
        name: str,
        index: int = 0,
        images: Samples | None = None,
        headless: bool = False,
    ) -> None:
        """A descriptor that names no data set of its own learns its vocabulary from `images`."""
        self.name, self.index, self.images, self.headless = name, index, images, headless
        label = name
        inputs: dict[str, Any] = {"name": name}
        if options := descriptor_named(name):
            images = vocabulary_images(name, options, images)
            seen = images.table.select(["file", "stamp", "part"]).to_pydict()
            inputs = {**options.model_dump(exclude={"on"}), "images": digest(seen)}
        elif is_saved_model(name):
            where = Location.of(name)
            label = where.name
            with weights_file(where, index).required().open() as file:
                weights = hashlib.file_digest(file, "sha256").hexdigest()
            inputs = {"weights": weights, **ModelSpec.read(where).networks[index].model_dump()}
        else:
            inputs["files"] = stamps(name)
        super().__init__(store, label, inputs | ({"headless": True} if headless else {}))
        if not self.done:
            self.execute(ON_THE_DRIVER)
        self.spec = ModelSpec.read(self.folder).networks[0]
        self.view = self.spec.view

    def run(self, plan: Plan) -> dict[str, Any]:
        from univ_ray.networks.network import Network
        from univ_ray.networks.pretrained import fetch

        saved = is_saved_model(self.name)
        network = (
            Network.load(Location.of(self.name), self.index)
            if saved
            else fetch(self.name, self.images)
        )
        if self.headless:
            network = cast(Network, network.backbone.base)
        network.save(self.folder)
        return network.size()
