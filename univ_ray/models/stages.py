"""Stages that give a network with no training: a named one, or one composed of others."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from univ_ray.data.images import View
from univ_ray.errors import InputError
from univ_ray.models.names import NamedNetwork, is_saved_model
from univ_ray.models.spec import (
    ModelSpec,
    NetworkSize,
    NetworkSpec,
    may_be_misread,
    raw_input_spec,
    weights_file,
)
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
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

            parts = Network(spec).part_widths()  # Version 0.1.0 did not record them.
        return parts or [self.result.width]

    def forward_cost(self, images: float) -> float:
        return images * self.passes * (self.view.size / 32) ** 2


class Import(NetworkStage):
    """Copies a named network into the stage store, where every worker can reach it."""

    kind = "import"
    on_driver = True

    def __init__(self, store: Location, network: NamedNetwork) -> None:
        self.network = network
        inputs = network.identity()
        label = Location.of(network.name).name if is_saved_model(network.name) else network.name
        if released := network.released_identity():
            super().__init__(store, label, released)
            inputs = released if self.done and self._holds_it(released) else inputs
        super().__init__(store, label, inputs)
        self.spec = self._stored_spec() or network.spec()
        if may_be_misread(self.spec) and self.spec != (corrected := network.spec()):
            self.spec = corrected  # What 0.1.0 stored under this name is wrong.
            super().__init__(store, label, inputs | {"corrected": True})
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
        network.save(self.folder)
        return network.size()

    def _stored_spec(self) -> NetworkSpec | None:
        with contextlib.suppress(InputError):  # A damaged stage will run again.
            return ModelSpec.read(self.folder).networks[0] if self.done else None
        return None

    def _holds_it(self, released: Mapping[str, Any]) -> bool:
        """Whether what 0.1.0 stored is still right. It keyed `FOLDER@SIZE` by that name alone."""
        if released.get("files") != []:
            return True
        from univ_ray.models.devices import to_safetensors

        stored = weights_file(self.folder).read_bytes()
        return stored == to_safetensors(self.network.load().state_dict())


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
    import torch

    from univ_ray.models.network import Network, composed

    backbone = composed(spec, [Network.load(folder) for folder in folders])
    if head:
        weights = {name: torch.tensor(value) for name, value in head.items()}
        backbone.get_submodule("head").load_state_dict(weights)
    network = Network(spec, backbone)
    network.save(out)
    return network.size()
