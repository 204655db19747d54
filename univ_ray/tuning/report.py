"""The report's section on a search."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from univ_ray.errors import count_of
from univ_ray.report.findings import Section, Table
from univ_ray.report.plots import plot
from univ_ray.runtime.search import Range, Trial

_ACROSS = 4  # panels in a row


def values_text(values: Mapping[str, Any]) -> str:
    pairs = (f"{name}={_short(value)}" for name, value in values.items())
    return " ".join(pairs) or "the given settings"


def search_section(
    space: Mapping[str, Range],
    trials: Sequence[Trial],
    rounds: int,
    start: float,
    best: Mapping[str, Any],
) -> Section:
    rows: list[list[Any]] = []
    for number, trial in enumerate(trials, start=1):
        score = start + trial.gains[-1] if trial.gains else ""
        values = (_short(trial.values[name]) for name in space)
        rows.append([number, *values, len(trial.gains), score, trial.error])
    header = ["trial", *space, "targets", "validation", "error"]
    text = (
        f"The given settings score {start:.2f}% on validation data. The best of them and "
        f"{count_of(len(trials), 'trial')}: {values_text(best)}. Only then was test data read."
    )
    caption = "Validation score against each setting. Hollow trials were stopped early."
    height = 3 * -(-len(space) // _ACROSS)
    picture = plot(caption, _scatter, space, trials, rounds, start, height=height)
    return Section("Search", text, [Table(header, rows, "Every trial", "trials.csv")], [picture])


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _scatter(
    figure: Figure, space: Mapping[str, Range], trials: Sequence[Trial], rounds: int, start: float
) -> None:
    shape = -(-len(space) // _ACROSS), min(len(space), _ACROSS)
    panels = figure.subplots(*shape, sharey=True, squeeze=False)
    for axes, (name, values) in zip(panels.flat, space.items(), strict=False):
        for trial in trials:
            if gains := trial.gains:
                value = trial.values[name]
                place = _short(value) if values.scale == "choice" else value
                fill = None if len(gains) == rounds else "white"
                axes.plot(place, start + gains[-1], "o", color="#24508f", markerfacecolor=fill)
        axes.axhline(start, color="#39414f", linewidth=1, linestyle="--")
        if values.scale == "log":
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.set_xlabel(name)
        axes.grid()
    for axes in panels.flat[len(space) :]:
        axes.remove()
    panels[0, 0].set_ylabel("validation score (%)")
