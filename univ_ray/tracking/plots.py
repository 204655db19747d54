"""The report's plots, as SVG."""

from __future__ import annotations

import io
from collections.abc import Callable

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from univ_ray.tracking.findings import Findings

_STYLE = {
    "text.parse_math": False,  # Names are the user's text, dollar signs included.
    "svg.fonttype": "none",
    "svg.hashsalt": "univ-ray",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b93a1",
    "axes.axisbelow": True,
    "grid.color": "#e5e8ee",
    "legend.frameon": False,
}


def plots(findings: Findings) -> dict[str, bytes]:
    drawn = {}
    if len(findings.methods) > 1:
        drawn["gains"] = _svg(_gains, findings)
    if findings.networks:
        drawn["curves"] = _svg(_curves, findings)
    return drawn


def _svg(draw: Callable[[Figure, Findings], None], findings: Findings) -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure, buffer = Figure(figsize=(9.5, 3.4), layout="constrained"), io.BytesIO()
        draw(figure, findings)
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _gains(figure: Figure, findings: Findings) -> None:
    table, axes = findings.table, figure.subplots()
    rows = [
        (m, g) for m, g in zip(table.methods, table.gains(), strict=True) if m != table.reference
    ]
    places, width = np.arange(len(table.targets)), min(0.3, 0.8 / len(rows))
    bars = [
        axes.bar(places + (index - (len(rows) - 1) / 2) * width, gains, width * 0.92)
        for index, (_, gains) in enumerate(rows)
    ]
    axes.axhline(0, color="#39414f", linewidth=1)
    crowded = sum(map(len, table.targets)) > 80
    slant = {"rotation": 30, "ha": "right"} if crowded else {}
    axes.set_xticks(places, [name[:30] for name in table.targets], **slant)  # type: ignore[arg-type]
    axes.set_ylabel("error removed (%)")
    axes.grid(axis="y")
    figure.legend(
        [bar[0] for bar in bars], [method[-40:] for method, _ in rows], loc="outside right upper"
    )


def _curves(figure: Figure, findings: Findings) -> None:
    panels = zip(figure.subplots(1, 2), ("loss", "val_top1"), strict=True)
    colours = matplotlib.colormaps["tab20" if len(findings.networks) > 10 else "tab10"]
    for axes, key in panels:
        for index, network in enumerate(findings.networks):
            points = [(point["epoch"], point[key]) for point in network.curve if key in point]
            axes.plot(
                *zip(*points, strict=True),
                color=colours(index % colours.N),
                linestyle="--" if "FSFT" in network.name else "-",
                marker="" if key == "loss" else ".",
                linewidth=1.2,
            )
        axes.set(
            xlabel="epoch", ylabel="training loss" if key == "loss" else "validation top-1 (%)"
        )
        axes.grid()
    figure.legend(axes.lines, [n.name for n in findings.networks], loc="outside right upper")
