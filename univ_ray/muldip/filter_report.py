"""The report's section on how networks' filters differ from the reference's."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from univ_ray.muldip.filter_stage import Compared
from univ_ray.report.findings import Picture, Section, Table
from univ_ray.report.plots import line_panels, mosaic, plot

_LAYERS_SHOWN = 5


class Analysed(NamedTuple):
    name: str
    result: Compared
    arrays: dict[str, np.ndarray]


def filter_section(networks: Sequence[Analysed]) -> Section:
    first = networks[0].result
    layers = [*(f"layer {n}" for n in range(1, len(first.layers))), "output"]
    spread = np.unique(np.linspace(0, len(layers) - 1, _LAYERS_SHOWN).astype(int)).tolist()
    shown = {layers[i]: i for i in spread}
    text = (
        f"Each network against the reference, on {first.images:,} source images. "
        "A filter is unique if it correlates below 0.5 with all the other's in its layer. "
        "Other labels have taught other filters only as far as a network exceeds the control. "
        "That is one network with no second phase, so a small excess may be noise or FSFT's."
    )
    rows = [
        (network.name, name, layer.best_match, layer.unique)
        for network in networks
        for name, layer in zip(layers, network.result.layers, strict=True)
    ]
    panels = {
        title: {
            network.name: (layers, [getattr(layer, key) for layer in network.result.layers])
            for network in networks
        }
        for key, title in (("best_match", "mean best match"), ("unique", "unique filters (%)"))
    }
    bits_of = {
        "reference": first.reference,
        **{network.name: network.result.own for network in networks},
        "scrambled labels": first.chance,
    }
    ordered = {name: (range(1, len(b) + 1), sorted(b)[::-1]) for name, b in bits_of.items()}
    header = ["network", "layer", "best_match", "unique_percent"]
    means = [(name, 1000 * fmean(bits)) for name, bits in bits_of.items()]
    tables = [
        Table(header, rows, "Every layer", "filters.csv"),
        Table(["network", "millibits"], means, "Mean discriminability", "discriminability.csv"),
    ]
    pictures = [
        plot("Similarity to the reference's filters", line_panels, "", panels),
        plot(
            "Discriminability: what an output feature tells about a class, on average",
            line_panels,
            "classes, the best first",
            {"mutual information (bits)": ordered},
        ),
    ]
    for network in networks:
        caption = f"{network.name}: its filters (rows) against their best matches in the reference"
        pictures += [plot(caption, _matrices, network, shown, height=2.2), _patches(network, shown)]
    return Section("Filters", text, tables, pictures)


def _matrices(figure: Figure, network: Analysed, layers: dict[str, int]) -> None:
    panels = figure.subplots(1, len(layers), squeeze=False)[0]
    for axes, (name, index) in zip(panels, layers.items(), strict=True):
        image = axes.imshow(network.arrays[f"correlation {index}"], "RdBu_r", vmin=-1, vmax=1)
        axes.set(title=name, xticks=[], yticks=[])
    figure.colorbar(image, label="correlation")


def _patches(network: Analysed, layers: dict[str, int]) -> Picture:
    """For each layer a row: its most shared filter and its most unique, each beside its match."""
    rows = []
    blank = np.full((1, 1, 3), 255, np.uint8)
    for index in layers.values():
        groups = [half for pair in network.arrays[f"patches {index}"] for half in np.split(pair, 2)]
        rows.append([patch for group in groups for patch in (*group, blank)][:-1])
    return mosaic(
        f"{network.name}: top patches, with a row for each of {', '.join(layers)}. From the left: "
        "its most shared filter and the reference's match, then its most unique one and the match.",
        rows,
    )
