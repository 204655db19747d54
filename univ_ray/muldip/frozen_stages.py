"""Reducing trained networks to a narrower one, with no further training."""

from collections.abc import Sequence

import numpy as np

from univ_ray.data.ingest import DataStage
from univ_ray.data.shards import Shards
from univ_ray.models.spec import NetworkSize
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.storage import Location

_REDUCTION_IMAGES = 8192


class Reduced(NetworkStage):
    """Networks fused and projected on the principal components of the source's features."""

    kind = "reduce"
    uses_gpu = True

    def __init__(self, networks: Sequence[NetworkStage], source: DataStage, width: int) -> None:
        self.view = networks[0].view
        self.passes = sum(network.passes for network in networks)
        cost = self.forward_cost(min(len(source.samples), _REDUCTION_IMAGES))
        label = f"{networks[0].label}, reduced"
        super().__init__(source.store, label, {"width": width}, [source, *networks], cost)
        self.networks = networks
        self.source = source
        self.width = width

    def run(self, plan: Plan) -> NetworkSize:
        rows = max(_REDUCTION_IMAGES, 4 * self.width)
        sample = self.source.shards.of("train").share(0, rows, np.random.default_rng(0))
        folders = [network.folder for network in self.networks]
        return run_remotely(plan, _reduce, folders, sample, self.width, plan.device, self.folder)


def _reduce(
    folders: list[Location], sample: Shards, width: int, device: str, out: Location
) -> NetworkSize:
    from univ_ray.models.network import Network
    from univ_ray.muldip.reduction import reduced

    members = [Network.load(folder) for folder in folders]
    images = (sample.read(piece)[1] for piece in sample.pieces)
    network = reduced(members, images, width, device)
    network.save(out)
    return network.size()
