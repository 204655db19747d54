"""The report's pictures: plots as SVG, and mosaics of images as PNG."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from univ_ray.report.findings import Picture, Results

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
_MOST_BARS = 8
_TILE, _GAP = 40, 2

Lines = Mapping[str, tuple[Sequence[Any], Sequence[float]]]  # by name, x and y


def plot(
    caption: str,
    draw: Callable[..., None],
    *arguments: Any,
    height: float = 3.4,
    width: float = 9.5,
) -> Picture:
    """Render `draw(figure, *arguments)` as SVG, in the report's style."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(figure, *arguments)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return Picture(caption, buffer.getvalue())


def mosaic(caption: str, rows: Sequence[Sequence[np.ndarray]]) -> Picture:
    """Tile rows of uint8 images into a PNG, each enlarged or shrunk to one tile."""
    step = _TILE + _GAP
    sheet = Image.new("RGB", (step * max(map(len, rows)) - _GAP, step * len(rows) - _GAP), "white")
    for down, row in enumerate(rows):
        for across, image in enumerate(row):
            sheet.paste(Image.fromarray(image).resize((_TILE, _TILE)), (across * step, down * step))
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return Picture(caption, buffer.getvalue(), "png")


def line_panels(figure: Figure, x_label: str, panels: Mapping[str, Lines]) -> None:
    """Draw a panel for each y label. All have the same lines."""
    every = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (y_label, lines) in zip(every, panels.items(), strict=True):
        colours = matplotlib.colormaps["tab20" if len(lines) > 10 else "tab10"]
        for index, (x, y) in enumerate(lines.values()):
            marker = "." if len(x) <= 30 else ""
            axes.plot(x, y, color=colours(index % colours.N), marker=marker, linewidth=1.2)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid()
    names = [name[-40:] for name in lines]
    figure.legend(axes.lines, names, loc="outside right upper", ncols=-(-len(names) // 14))


def plots(findings: Results) -> dict[str, Picture]:
    """Draw the plots that every job has, where it has something to show in them."""
    drawn = {}
    methods = findings.methods
    if 1 < len(methods) <= _MOST_BARS + 1 and len(findings.table.targets) > 1:
        caption = "The share of the reference's error that is removed"
        drawn["gains"] = plot(caption, _gains, findings)
    costs = {
        "training time (s)": [method.training_seconds for method in methods],
        "million multiply-adds for an image": [method.multiply_adds / 1e6 for method in methods],
    }
    if varied := {name: values for name, values in costs.items() if len(set(values)) > 1}:
        height = 3.4 if len(methods) <= _MOST_BARS else 6
        drawn["costs"] = plot("mNRG against cost", _costs, findings, varied, height=height)
    if findings.networks:
        panels = {
            title: {
                network.name: (
                    [point["epoch"] for point in network.curve if key in point],
                    [point[key] for point in network.curve if key in point],
                )
                for network in findings.networks
            }
            for key, title in (("loss", "training loss"), ("val_top1", "validation top-1 (%)"))
        }
        drawn["curves"] = plot("Training curves", line_panels, "epoch", panels)
    return drawn


def _gains(figure: Figure, findings: Results) -> None:
    table = findings.table
    axes = figure.subplots()
    every = zip(table.methods, table.gains(), strict=True)
    rows = [(method, gains) for method, gains in every if method != table.reference]
    places = np.arange(len(table.targets))
    width = min(0.3, 0.8 / len(rows))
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
    names = [method[-40:] for method, _ in rows]
    figure.legend([bar[0] for bar in bars], names, loc="outside right upper")


def _costs(figure: Figure, findings: Results, costs: dict[str, list[float]]) -> None:
    """Plot mNRG against cost. Points show their rank in the table: names would overlap."""
    aggregates = findings.table.universality()
    ranks = [findings.ranked.index(method) + 1 for method in findings.methods]
    panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for axes, (title, values) in zip(panels, costs.items(), strict=True):
        for rank, name, cost in zip(ranks, findings.table.methods, values, strict=True):
            gain = aggregates[name]["mnrg"]
            margin = findings.evidence.aggregate_margins[name]["mnrg"]
            axes.errorbar(cost, gain, margin, fmt="o", color="#24508f", ecolor="#c3cee0")
            axes.annotate(str(rank), (cost, gain), (5, -3), textcoords="offset points")
        axes.axhline(0, color="#39414f", linewidth=1)
        axes.set(xlabel=title, xlim=(0, 1.1 * max(values)))
        axes.grid()
    panels[0].set_ylabel("mNRG")
    names = [f"{rank}  {method.name[-40:]}" for rank, method in enumerate(findings.ranked, start=1)]
    handles = panels[0].lines[:1] * len(names)
    figure.legend(handles, names, loc="outside right upper", handlelength=0, markerscale=0)
