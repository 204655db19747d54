"""The report's pictures: plots as SVG, and mosaics of images as PNG."""

import io
import textwrap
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
NARROW = 4.2  # inches: the width of a plot that can be read on a phone
_PANEL_INCHES, _LINE_INCHES = 2.9, 0.22
_MOST_BARS, _LEGEND_ROWS = 8, 14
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
        content, is_wide = _render(figure), width > NARROW
        narrow = _render(figure) if is_wide and _stack_for_phone(figure) else b""
    return Picture(caption, content, is_wide=is_wide, narrow=narrow)


def _render(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _stack_for_phone(figure: Figure) -> bool:
    """Put the panels and the legend below one another. Return False if the plot is not suited."""
    names = [text.get_text() for legend in figure.legends for text in legend.get_texts()]
    if len(names) > _LEGEND_ROWS or any(axes.images for axes in figure.axes):
        return False
    grid = figure.add_gridspec(len(figure.axes), 1)
    for row, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[row])
        axes.tick_params(labelleft=True)
    for legend in figure.legends:
        legend.set_loc("outside lower left")
    lines = sum(1 + name.count("\n") for name in names)
    figure.set_size_inches(NARROW, _PANEL_INCHES * len(figure.axes) + _LINE_INCHES * lines)
    return True


def _wrap(name: str, width: int = 36) -> str:
    return textwrap.fill(name, width)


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
    columns = -(-len(lines) // _LEGEND_ROWS)
    figure.legend(axes.lines, list(map(_wrap, lines)), loc="outside right upper", ncols=columns)


def plots(findings: Results) -> dict[str, Picture]:
    """Draw the plots that every job has, where it has something to show in them."""
    drawn = {}
    methods = findings.distinct
    if 1 < len(methods) <= _MOST_BARS + 1 and len(findings.table.targets) > 1:
        caption = "The share of the reference's error that is removed, with its 95% interval"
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
    same = [table.reference, *findings.aliases(table.reference)]
    names = [method.name for method in findings.distinct if method.name not in same]
    places = np.arange(len(table.targets))
    width = min(0.3, 0.8 / len(names))
    errors = np.where(table.base < 100, 100 - table.base, np.nan)
    bars = []
    for index, name in enumerate(names):
        leads = np.transpose(findings.evidence.points_over(name, table.reference)[:-1])
        gains, margins = 100 * leads / errors
        centres = places + (index - (len(names) - 1) / 2) * width
        bars.append(axes.bar(centres, gains, width * 0.92, yerr=margins, ecolor="#8b93a1"))
    axes.axhline(0, color="#39414f", linewidth=1)
    crowded = sum(map(len, table.targets)) > 36
    slant = {"rotation": 30, "ha": "right"} if crowded else {}
    axes.set_xticks(places, [_wrap(name, 24) for name in table.targets], **slant)  # type: ignore[arg-type]
    axes.set_ylabel("error removed (%)")
    axes.grid(axis="y")
    figure.legend([bar[0] for bar in bars], list(map(_wrap, names)), loc="outside right upper")


def _costs(figure: Figure, findings: Results, costs: dict[str, list[float]]) -> None:
    """Plot mNRG against cost. Points show their rank in the table: names would overlap."""
    aggregates = findings.table.universality()
    ranks = {method.name: rank for rank, method in enumerate(findings.ranked, start=1)}
    panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for axes, (title, values) in zip(panels, costs.items(), strict=True):
        for name, cost in zip((method.name for method in findings.distinct), values, strict=True):
            gain = aggregates[name]["mnrg"]
            margin = findings.evidence.aggregate_margins[name]["mnrg"]
            axes.errorbar(cost, gain, margin, fmt="o", color="#24508f", ecolor="#c3cee0")
            axes.annotate(str(ranks[name]), (cost, gain), (5, -3), textcoords="offset points")
        axes.axhline(0, color="#39414f", linewidth=1)
        axes.set(xlabel=title, xlim=(0, 1.1 * max(values)))
        axes.grid()
    panels[0].set_ylabel("mNRG")
    names = [_wrap(f"{rank}  {name}") for name, rank in ranks.items()]
    handles = panels[0].lines[:1] * len(names)
    figure.legend(handles, names, loc="outside right upper", handlelength=0, markerscale=0)
