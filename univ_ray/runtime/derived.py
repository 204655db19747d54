"""Networks that are made from trained ones with no further training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from univ_ray.data.images import central
from univ_ray.data.shards import Shards
from univ_ray.keys import keyed
from univ_ray.networks.spec import ModelSpec, NetworkSpec, raw_input_spec
from univ_ray.runtime.ingest import DataStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import NetworkStage, Stage
from univ_ray.settings import ReadOut
from univ_ray.storage import Location, digest

_REDUCTION_IMAGES = 8192


class Tapped(NetworkStage):
    """A network that is read out from several layers."""

    kind = "readout"

    def __init__(self, network: NetworkStage, readout: ReadOut) -> None:
        label = f"{network.label}, read out"
        super().__init__(network.store, label, keyed(readout), [network])
        self.network, self.readout = network, readout
        self.view, self.passes = network.view, network.passes * (1 + readout.flip)

    def run(self, plan: Plan) -> dict[str, Any]:
        return run_remotely(plan, _tap, self.network.folder, self.readout, self.folder)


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
        self.members, self.backbone, self.config = members, backbone, config

    def head(self) -> tuple[Mapping[str, Any] | None, dict[str, np.ndarray]]:
        """Its description and its weights."""
        return self.config, {}

    def run(self, plan: Plan) -> dict[str, Any]:
        folders, (config, weights) = [member.folder for member in self.members], self.head()
        specs = [ModelSpec.read(folder).networks[0] for folder in folders]
        spec = raw_input_spec(self.backbone, self.view, members=specs, config=config)
        return run_remotely(plan, _compose, spec, folders, weights, self.folder)


class Reduced(NetworkStage):
    """Networks fused and projected on the principal components of the source's features."""

    kind = "reduce"
    uses_gpu = True

    def __init__(self, networks: Sequence[NetworkStage], source: DataStage, width: int) -> None:
        self.view, self.passes = networks[0].view, sum(network.passes for network in networks)
        cost = self.forward_cost(min(len(source.samples), _REDUCTION_IMAGES))
        label = f"{networks[0].label}, reduced"
        super().__init__(source.store, label, {"width": width}, [source, *networks], cost)
        self.networks, self.source, self.width = networks, source, width

    def run(self, plan: Plan) -> dict[str, Any]:
        rows = max(_REDUCTION_IMAGES, 4 * self.width)
        sample = self.source.shards.of("train").share(0, rows, np.random.default_rng(0))
        folders = [network.folder for network in self.networks]
        return run_remotely(plan, _reduce, folders, sample, self.width, plan.device, self.folder)


def _tap(folder: Location, readout: ReadOut, out: Location) -> dict[str, int]:
    from univ_ray.networks.network import Network

    network = Network.load(folder)
    network.read_out(readout)
    network.save(out)
    return network.size()


def _compose(
    spec: NetworkSpec, folders: list[Location], head: dict[str, np.ndarray], out: Location
) -> dict[str, int]:
    import torch

    from univ_ray.networks.network import Network, composed

    backbone = composed(spec, [Network.load(folder) for folder in folders])
    if head:
        weights = {name: torch.tensor(value) for name, value in head.items()}
        backbone.get_submodule("head").load_state_dict(weights)
    network = Network(spec, backbone)
    network.save(out)
    return network.size()


def _reduce(
    folders: list[Location], sample: Shards, width: int, device: str, out: Location
) -> dict[str, int]:
    import torch

    from univ_ray.networks.network import Network
    from univ_ray.networks.reduction import reduced

    members = [Network.load(folder) for folder in folders]
    images = (central(sample.read(piece)[1], members[0].spec.view.size) for piece in sample.pieces)
    network = reduced(members, images, width, torch.device(device))
    network.save(out)
    return network.size()
