"""Fusing trained networks and reducing their width by PCA, with no labels or training."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.data.ingest import DataStage
from univ_ray.data.shards import Shards
from univ_ray.models.spec import NetworkSize, raw_input_spec
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.models.network import Network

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
        return run_remotely(
            plan, _save_reduced, folders, sample, self.width, plan.device, self.folder
        )


def reduce_networks(
    members: Sequence[Network], images: Iterable[np.ndarray], width: int, device: str
) -> Network:
    """Fuse the networks, and project on the principal components of these batches' features.

    A fusion that is no wider than `width` is returned as it is.
    """
    import torch

    from univ_ray.linear.solver import spectrum
    from univ_ray.models.extractor import Extractor
    from univ_ray.models.network import Fusion, Network
    from univ_ray.models.representation import Representation

    spec = raw_input_spec("fusion", members[0].spec.view, members=[m.spec for m in members])
    fusion = Network(spec, Fusion(members)).eval()
    if fusion.width <= width:
        return fusion
    extractor = Extractor(Representation([fusion], normalize=False), device, "fp32")
    features = torch.cat([torch.from_numpy(extractor.of_pixels(batch)) for batch in images])
    mean = features.mean(0)
    axes = spectrum(features.sub_(mean).T @ features)[1].flip(1)[:, :width]
    layer = fusion.cpu().project(width)
    layer.load_state_dict({"weight": axes.T, "bias": -mean @ axes})
    return fusion


def _save_reduced(
    folders: list[Location], sample: Shards, width: int, device: str, out: Location
) -> NetworkSize:
    from univ_ray.models.network import Network

    members = [Network.load(folder) for folder in folders]
    images = (sample.read(piece)[1] for piece in sample.pieces)
    network = reduce_networks(members, images, width, device)
    network.save(out)
    return network.size()
