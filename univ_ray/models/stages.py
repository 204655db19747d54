"""Stages that give a network with no training: a named one, or one composed of others."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.errors import InputError
from univ_ray.models.names import NamedNetwork, is_saved_model
from univ_ray.models.spec import (
    ModelSpec,
    NetworkSize,
    NetworkSpec,
    raw_input_spec,
)
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.storage import Location, digest


class NetworkStage(Stage[NetworkSize]):
    """A stage whose folder is a saved model of one network."""

    view: View
    passes = 1  # of a backbone, for one image

    @property
    def parts(self) -> Sequence[int]:
        """The widths of its read-out's parts, or its whole width."""
        parts = self.result.parts
        if not parts and (spec := ModelSpec.read(self.folder).networks[0]).readout:
            from univ_ray.models.network import Network

            parts = Network(spec).part_widths()  # Its marker lacks them.
        return parts or [self.result.width]

    def forward_cost(self, images: float) -> float:
        return images * self.passes * (self.view.size / 32) ** 2


def training_tables(networks: Iterable[NetworkStage]) -> list[pa.Table]:
    """List the training rows of each data set that these networks learn from in this job."""
    sets = {
        s.samples.fingerprint: s.samples
        for s in in_dependency_order(networks)
        if isinstance(s, Ingest)
    }
    return [samples.table.filter(samples.splits() == "train") for samples in sets.values()]


class Import(NetworkStage):
    """Copies a named network into the stage store, where every worker can reach it.

    A job learns a classifier on it, so a pretrained network is shown the whole image, and not the
    central crop that its library would cut. A saved model keeps the view that it was scored with.
    """

    kind = "import"
    on_driver = True

    def __init__(self, store: Location, network: NamedNetwork) -> None:
        self.network = network
        is_saved = is_saved_model(network.name)
        inputs = network.identity()
        adopted = None if is_saved else _earlier_inputs(network, inputs)
        uncrops = not (is_saved or adopted)
        if uncrops:
            inputs |= {"uncropped": True}
        label = Location.of(network.name).name if is_saved else network.name
        super().__init__(store, label, adopted or inputs)
        self.spec = self._stored_spec() or network.spec()
        if uncrops:
            self.spec = self.spec.model_copy(update={"view": self.spec.view.uncropped()})
        self.view = self.spec.view

    @cached_property
    def size(self) -> NetworkSize:
        """Its width and its cost, counted without its weights."""
        if self.done:
            return self.result
        from univ_ray.models.network import Network

        return Network(self.spec).size()

    @property
    def width(self) -> int:
        return self.size.width

    def run(self, plan: Plan) -> NetworkSize:
        network = self.network.load()
        network.spec = network.spec.model_copy(update={"view": self.view})
        network.save(self.folder)
        return network.size()

    def _stored_spec(self) -> NetworkSpec | None:
        with contextlib.suppress(InputError):  # A damaged stage will run again.
            return ModelSpec.read(self.folder).networks[0] if self.done else None
        return None


def _earlier_inputs(network: NamedNetwork, identity: dict[str, Any]) -> dict[str, Any] | None:
    """Return its key's inputs, if an earlier release trained on it for the same images."""
    images = network.images
    if not (images and images.earlier):
        return None
    return images.earlier.import_inputs(
        network.name, identity, images.table, lambda: network.spec().model_dump(mode="json")
    )


class Composed(NetworkStage):
    """Networks under one description: fused, or one of them under a head."""

    kind = "compose"

    def __init__(
        self,
        members: Sequence[NetworkStage],
        backbone: str = "fusion",
        config: Mapping[str, Any] | None = None,
        head_from: Sequence[Stage] = (),
        passes: int = 1,
    ) -> None:
        self.view = max((member.view for member in members), key=lambda view: view.size)
        self.passes = passes * sum(member.passes for member in members)
        inputs = {"backbone": backbone, "config": digest(config)}
        label = f"{members[0].label}, {backbone}"
        super().__init__(members[0].store, label, inputs, [*members, *head_from])
        self.members = members
        self.backbone = backbone
        self.config = config

    def head(self) -> tuple[Mapping[str, Any] | None, dict[str, np.ndarray]]:
        """Give the head's config and weights."""
        return self.config, {}

    def run(self, plan: Plan) -> NetworkSize:
        folders = [member.folder for member in self.members]
        config, weights = self.head()
        specs = [ModelSpec.read(folder).networks[0] for folder in folders]
        spec = raw_input_spec(self.backbone, self.view, members=specs, config=config)
        return run_remotely(plan, _compose, spec, folders, weights, self.folder)


def _compose(
    spec: NetworkSpec, folders: list[Location], head: dict[str, np.ndarray], out: Location
) -> NetworkSize:
    from univ_ray.models.network import Network, compose_network

    network = compose_network(spec, [Network.load(folder) for folder in folders], head)
    network.save(out)
    return network.size()
