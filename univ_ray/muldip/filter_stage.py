"""Comparing one network's filters with the reference's, on the source's validation images."""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from univ_ray.data.images import central
from univ_ray.data.ingest import DataStage
from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Shards
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

_ARRAYS = "arrays.safetensors"
_PATCHES = 4
_MATRIX_SIDE = 64


@dataclass(frozen=True)
class LayerSimilarity:
    """How similar one layer's filters are to the reference's."""

    best_match: float
    unique: float  # percent


@dataclass(frozen=True)
class Compared:
    """The result of comparing a network's filters with the reference's."""

    images: int
    layers: list[LayerSimilarity]
    # For each class, its mean mutual information with an output feature, in bits: for this
    # network, for the reference, and for the reference with scrambled labels.
    own: list[float]
    reference: list[float]
    chance: list[float]


class Analysis(Stage[Compared]):
    """Correlates a network's filters with the reference's, layer by layer."""

    kind = "analysis"
    uses_gpu = True

    def __init__(
        self, network: NetworkStage, reference: NetworkStage, source: DataStage, images: int
    ) -> None:
        needs = [network, reference, source]
        cost = 4 * network.forward_cost(images)
        super().__init__(source.store, network.label, {"images": images}, needs, cost)
        self.folders = (network.folder, reference.folder)
        self.source = source
        self.images = images

    def run(self, plan: Plan) -> Compared:
        sample = self.source.shards.of("val").share(0, self.images, np.random.default_rng(0))
        return run_remotely(plan, _analyse, *self.folders, sample, plan.device, self.folder)

    def arrays(self) -> dict[str, np.ndarray]:
        """Load `correlation N` and `patches N`, for each layer N from 0."""
        return safetensors.numpy.load((self.folder / _ARRAYS).read_bytes())


def _analyse(
    folder: Location, reference: Location, sample: Shards, device: str, out: Location
) -> Compared:
    import torch

    from univ_ray.models.devices import on_device
    from univ_ray.models.network import Network
    from univ_ray.muldip import filters

    networks = [Network.load(path) for path in (folder, reference)]
    rows, images = sample.read_all()
    images, labels = central(images, networks[0].spec.view.size), single_labels(rows)
    for network in networks:
        on_device(network, torch.device(device))
    matches = filters.matches(*(filters.activations(network, images) for network in networks))
    ours, theirs = (filters.peaks(filters.activations(network, images)) for network in networks)

    arrays, layers = {}, []
    for index, match in enumerate(matches):
        correlation = np.nan_to_num(match.correlation, nan=-1)
        best, partner = correlation.max(1), correlation.argmax(1)
        order = np.argsort(-best)[: max(1, int((best > -1).sum()))]
        spread = order[np.linspace(0, len(order) - 1, min(len(order), _MATRIX_SIDE)).astype(int)]
        arrays[f"correlation {index}"] = correlation[np.ix_(spread, partner[spread])]
        patches = [
            ours[index].patches(images, which, _PATCHES)
            + theirs[index].patches(images, partner[which], _PATCHES)
            for which in (order[0], order[-1])  # the most shared, and the most unique
        ]
        arrays[f"patches {index}"] = np.array(patches)
        layers.append(LayerSimilarity(float(match.best.mean()), 100 * match.unique_share))
    (out / _ARRAYS).write_bytes(safetensors.numpy.save(arrays))

    scrambled = np.random.default_rng(0).permutation(labels)
    return Compared(
        len(images),
        layers,
        own=filters.discriminability(ours[-1].values, labels).tolist(),
        reference=filters.discriminability(theirs[-1].values, labels).tolist(),
        chance=filters.discriminability(theirs[-1].values, scrambled).tolist(),
    )
