"""What the user sees while a job runs, and at its end."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_PLAIN_LINE_SECONDS = 30


def console(stderr: bool = False) -> Console:
    # No markup: names are the user's text. A pipe has no width to fold tables to.
    width = None if Console(stderr=stderr).is_terminal else 400
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def say(text: str, style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(text, style=style, soft_wrap=True)


class Progress:
    """A progress display: bars on a terminal, and elsewhere a plain line now and then."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._started = self._last_line = time.monotonic()
        self._first_seen: dict[str, tuple[float, float]] = {}

    def __enter__(self) -> Progress:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def note(self, text: str) -> None:
        elapsed = duration(time.monotonic() - self._started)
        self._console.print(Text.assemble((f"{elapsed:>6}  ", "dim"), text), soft_wrap=True)

    def show(self, overall: float, running: Sequence[tuple[str, float]]) -> None:
        rows = [(name, part, self._left(name, part)) for name, part in [("all", overall), *running]]
        if self._console.is_terminal:
            grid = Table.grid(padding=(0, 2))
            for name, part, left in rows:
                bar = ProgressBar(1, part, width=24, pulse=not part)
                grid.add_row(bar, f"{part:4.0%}", Text(name, no_wrap=True), Text(left, "dim"))
            self._live.update(grid, refresh=True)
        elif time.monotonic() - self._last_line > _PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            self.note("; ".join(f"{name} {part:.0%} {left}".strip() for name, part, left in rows))

    def _left(self, name: str, part: float) -> str:
        if not part:
            self._first_seen.pop(name, None)  # Each seed's stage has the same name.
            return ""
        since, then = self._first_seen.setdefault(name, (time.monotonic(), part))
        if part - then < 0.05:
            return ""
        return f"about {duration((time.monotonic() - since) * (1 - part) / (part - then))} left"


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        justify: JustifyMethod = "left" if index < text_columns else "right"
        table.add_column(Text(title), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console().print(table)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
