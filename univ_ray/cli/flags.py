"""Command-line flags, declared as data for the table of commands, and KEY=VALUE settings."""

import os
import re
from argparse import Action, ArgumentError, ArgumentParser, _ActionsContainer
from collections.abc import Callable, Sequence
from typing import Any

_SETTING = re.compile(r"[A-Za-z_][\w.-]*=")


class CommandParser(ArgumentParser):
    """A command's parser. It calls `list_settings`, which is slow, only for `COMMAND --help`."""

    def __init__(self, list_settings: Callable[[], str], **options: Any) -> None:
        super().__init__(**options)
        self.list_settings = list_settings

    def format_help(self) -> str:
        return super().format_help() + self.list_settings()


class _Once(Action):
    """Stores a flag's value, and refuses a second one, which argparse would silently keep."""

    given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if self.given and values != getattr(namespace, self.dest):
            raise ArgumentError(self, "it takes one value, and was given two. Keep one.")
        self.given = True
        setattr(namespace, self.dest, values)


class Flag:
    """The arguments of `add_argument`. With no `value`, it is a switch."""

    def __init__(self, name: str, value: str | tuple[str, ...], about: str, **options: Any) -> None:
        self.names = [name]
        self.options = {"help": about, **options}
        self.options |= {"metavar": value} if value else {"action": "store_true"}
        if name.startswith("--"):
            self.options.setdefault("action", _Once)

    def add_to(self, parser: _ActionsContainer) -> None:
        parser.add_argument(*self.names, **self.options)


class OneOf:
    """Flags that exclude each other."""

    def __init__(self, *flags: Flag, required: bool = False) -> None:
        self.flags = flags
        self.names = [name for flag in flags for name in flag.names]
        self.required = required

    def add_to(self, parser: _ActionsContainer) -> None:
        group = parser.add_mutually_exclusive_group(required=self.required)
        for flag in self.flags:
            flag.add_to(group)


def settings(about: str = "any of the settings below") -> Flag:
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
    """Separate the KEY=VALUE words from the rest. argparse would take them for more targets."""
    words: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        takes_one = previous.startswith("--") and "=" not in previous and previous != "--dry-run"
        is_value = takes_one or os.path.exists(word)  # noqa: PTH110
        (overrides if _SETTING.match(word) and not is_value else words).append(word)
    return words, overrides
