"""Analysis of filters: correlations between networks, top patches, and mutual information."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import xlogy

from univ_ray.models.devices import as_input, upload
from univ_ray.models.layers import as_map, inner_layers, record_layers
from univ_ray.models.network import Network

UNIQUE_BELOW = 0.5
_BINS = 4
_PIXELS_AT_ONCE = 2**18

Maps = list[torch.Tensor]  # for each layer, n x filters x side x side


@dataclass(frozen=True)
class Match:
    """The correlations between two networks' filters in one layer."""

    correlation: np.ndarray  # this network's filters x the other's; NaN for a constant filter

    @property
    def best(self) -> np.ndarray:
        """Each live filter's best match in the other network, for both networks."""
        live = [~np.isnan(self.correlation).all(axis) for axis in (1, 0)]
        among = self.correlation[np.ix_(*live)]
        return np.concatenate([among.max(1), among.max(0)]) if among.size else np.zeros(1)

    @property
    def unique_share(self) -> float:
        return float(np.mean(self.best < UNIQUE_BELOW))


@torch.inference_mode()
def activations(network: Network, images: np.ndarray) -> Iterator[Maps]:
    """Yield the inner layers' maps and, last, the output, a batch of uint8 images at a time."""
    size = network.spec.view.size
    layers = inner_layers(network.backbone, size)
    step = max(1, _PIXELS_AT_ONCE // size**2)
    for start in range(0, len(images), step):
        with record_layers(network.backbone, layers) as seen:
            output = network(as_input(upload(images[start : start + step], network.mean.device)))
        yield [as_map(maps) for maps in (*(seen[name] for name in layers), output)]


def matches(first: Iterable[Maps], second: Iterable[Maps]) -> list[Match]:
    """Correlate filters over all images and positions (Li et al., 2016), from running sums."""
    sums: list[list[torch.Tensor]] = []
    for ours, theirs in zip(first, second, strict=True):
        added = [_moments(*pair) for pair in zip(ours, theirs, strict=True)]
        if sums:
            added = [list(map(torch.add, a, b)) for a, b in zip(sums, added, strict=True)]
        sums = added
    layers = []
    for count, *totals in sums:
        x, y, xx, yy, xy = ((total / count).cpu().numpy() for total in totals)
        spreads = [
            np.sqrt(np.where(s - m**2 > 1e-9 * s, s - m**2, np.nan)) for m, s in ((x, xx), (y, yy))
        ]
        layers.append(Match((xy - np.outer(x, y)) / np.outer(*spreads)))
    return layers


def _moments(ours: torch.Tensor, theirs: torch.Tensor) -> list[torch.Tensor]:
    x, y = (maps.transpose(0, 1).flatten(1).double() for maps in (ours, theirs))
    count = x.new_tensor(x.shape[1])
    return [count, x.sum(1), y.sum(1), x.square().sum(1), y.square().sum(1), x @ y.T]


@dataclass(frozen=True)
class Peaks:
    """Each filter's highest response in each image, and its place. Both are images x filters."""

    values: np.ndarray
    places: np.ndarray
    side: int

    def patches(self, images: np.ndarray, which: int, count: int) -> list[np.ndarray]:
        """Cut three cells of the layer's grid around the peak, from a filter's top images."""
        size = images.shape[1]
        patches = []
        extent = min(size, max(6, round(3 * size / self.side)))
        for index in np.argsort(-self.values[:, which], kind="stable")[:count]:
            cell = np.array(divmod(self.places[index, which], self.side))
            centre = (cell + 0.5) * size / self.side
            top, left = (centre - extent / 2).round().astype(int).clip(0, size - extent)
            patches.append(images[index, top : top + extent, left : left + extent])
        return patches


def peaks(batches: Iterable[Maps]) -> list[Peaks]:
    """Find each layer's peak responses, over all the batches."""
    maxima = [[(*maps.flatten(2).max(2), maps.shape[2]) for maps in layers] for layers in batches]
    by_layer = (zip(*layer, strict=True) for layer in zip(*maxima, strict=True))
    return [
        Peaks(torch.cat(values).cpu().numpy(), torch.cat(places).cpu().numpy(), sides[0])
        for values, places, sides in by_layer
    ]


def discriminability(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Measure the mean information in bits between a feature and each class that occurs.

    A feature is cut at its quartiles.
    """
    edges = np.quantile(features, np.arange(1, _BINS) / _BINS, axis=0)
    bins = (features > edges[:, None]).sum(0)
    members = (labels == np.unique(labels)[:, None]) / len(labels)
    share = members.sum(1, keepdims=True)
    information = np.zeros(1)
    for inside in (bins == value for value in range(_BINS)):
        chance, both = inside.mean(0), members @ inside
        for joint, prior in ((both, share), ((chance - both).clip(min=0), 1 - share)):
            information = information + xlogy(joint, joint / (chance * prior).clip(min=1e-300))
    return information.mean(1) / np.log(2)
