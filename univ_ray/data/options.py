"""The options that say how a data set is read: `PATH:label=species:root=photos`."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from univ_ray.errors import InputError, suggest

OPTIONS = (
    *("table", "sheet", "root", "image", "label", "separator", "missing", "group"),
    *("split", "train", "val", "test", "levels", "pattern"),
)
NONE = "none"
_SPLITS = ("train", "val", "test")
_OPTION = re.compile(r":(?=[a-z_]+=)")


@dataclass
class Options:
    """A path's options. It records which ones were read, so that an unused one is refused."""

    given: str = ""  # the path, with its options
    values: dict[str, str] = field(default_factory=dict)
    group_column: str | None = None  # the job's, for all its data sets
    _asked: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> str | None:
        self._asked.add(name)
        return self.values.get(name)

    def is_none(self, name: str) -> bool:
        """Return whether the option is `none`, which suits every layout."""
        return self.values.get(name) == NONE and bool(self[name])

    def listed(self, name: str) -> list[str]:
        return value.split("+") if (value := self[name]) else []

    def renamed_splits(self) -> dict[str, str]:
        """Map each name in `train=`, `val=` and `test=`, in lower case, to its split."""
        return {name.casefold(): split for split in _SPLITS for name in self.listed(split)}

    def choices(self, changes: Iterable[str]) -> str:
        """Return a remedy for a refusal: one line to type for each of these added options."""
        lines = "".join(f"\n  {shlex.quote(f'{self.given}:{change}')}" for change in changes)
        return f"Say which is meant, by giving the path as:{lines}"

    def check_used(self, how: str) -> None:
        if unused := sorted(self.values.keys() - self._asked):
            raise InputError(f"{self.given}: {unused[0]}= has no use, since it is read {how}.")


def split_options(text: str) -> tuple[str, Options]:
    """Separate a path from its options. A later one replaces an earlier, or adds to its split."""
    path, *pairs = [text] if os.path.exists(text) else _OPTION.split(text)  # noqa: PTH110
    values: dict[str, str] = {}
    for name, value in (pair.split("=", 1) for pair in pairs):
        values[name] = f"{values[name]}+{value}" if name in values and name in _SPLITS else value
    for name, value in values.items():
        if name not in OPTIONS:
            raise InputError(f"{text}: there is no option {name!r}. {suggest(name, OPTIONS)}")
        if not value:
            raise InputError(f"{text}: {name}= has no value. Give one, or remove it.")
    return path, Options(text, values)
