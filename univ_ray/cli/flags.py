"""Flags as values that a table can hold, and KEY=VALUE settings among them."""

import os
import re
from argparse import Action, ArgumentError, _ActionsContainer
from collections.abc import Callable, Sequence
from typing import Any

_SETTING = re.compile(r"[A-Za-z_][\w.-]*=")


class _Once(Action):
    """Stores a flag's one value, and refuses another, which would replace it unseen."""

    given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if self.given and values != getattr(namespace, self.dest):
            raise ArgumentError(self, "it takes one value, and was given two. Keep one.")
        self.given = True
        setattr(namespace, self.dest, values)


class Flag:
    """The arguments of `add_argument`. With no `value`, it is a switch."""

    def __init__(self, name: str, value: str | tuple[str, ...], about: str, **options: Any) -> None:
        self.name = name
        self.options = {"help": about, **options}
        self.options |= {"metavar": value} if value else {"action": "store_true"}
        if name.startswith("--"):
            self.options.setdefault("action", _Once)

    def add_to(self, parser: _ActionsContainer) -> None:
        parser.add_argument(self.name, **self.options)


class OneOf:
    """Flags that exclude each other."""

    def __init__(self, *flags: Flag, required: bool = False) -> None:
        self.flags = flags
        self.required = required

    def add_to(self, parser: _ActionsContainer) -> None:
        group = parser.add_mutually_exclusive_group(required=self.required)
        for flag in self.flags:
            flag.add_to(group)


def settings(about: str) -> Flag:
    return Flag("settings", "KEY=VALUE", about, nargs="*", default=[])


def top_k(what: str, default: int) -> Flag:
    return Flag("--top-k", "K", f"{what} (default: {default})", type=positive(int), default=default)


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive_number


def split_settings(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Set KEY=VALUE apart, wherever it stands; argparse would take it for one more --target."""
    words: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        takes_one = previous.startswith("--") and "=" not in previous and previous != "--dry-run"
        is_value = takes_one or os.path.exists(word)  # noqa: PTH110
        (overrides if _SETTING.match(word) and not is_value else words).append(word)
    return words, overrides
