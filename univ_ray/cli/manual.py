"""The lists of settings in `--help` and in docs/configuration.md, from the fields' docstrings.

After changing a setting, run `python -m univ_ray.cli.manual docs/configuration.md`.
"""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, get_type_hints

from univ_ray.cli.commands import COMMANDS

if TYPE_CHECKING:
    from univ_ray.config import Setting
    from univ_ray.settings import Section

_TABLE = re.compile(r"(<!-- settings of (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_LINK = re.compile(r"\[([^\]]+)\]\([^)]+\)")


def settings_of(name: str) -> type[Section] | None:
    """Return a command's settings class, if it has one, or the class that `module:Class` names."""
    if name == "tune":  # It takes the searched job's settings too, so its function takes a mapping.
        name = "tuning.spaces:TuneSettings"
    if name not in COMMANDS:
        return resolve_name(f"univ_ray.{name}")
    function = resolve_name(f"univ_ray.{COMMANDS[name].function}")
    return get_type_hints(function)["settings"] if "settings" in function.__annotations__ else None


def format_help(command: str) -> str:
    """List a command's settings for the terminal, with their defaults."""
    from univ_ray.config import list_settings

    if not (kind := settings_of(command)):
        return ""
    width = min(100, shutil.get_terminal_size().columns - 2)
    lines = ["", "settings, with their defaults:"]
    for setting in list_settings(kind):
        value = " (required)" if setting.is_required else f"={_format_value(setting.default)}"
        text = _LINK.sub(r"\1", setting.description).replace("`", "")
        lines.append(f"  {setting.name}{value.removesuffix('=')}")
        lines += textwrap.wrap(text, width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, ""])


def update_page(page: str) -> str:
    """Fill in each `<!-- settings of NAME -->` ... `<!-- end -->` of a Markdown page.

    A setting that an earlier table has described in the same way is only named.
    """
    from univ_ray.config import list_settings, setting_names
    from univ_ray.jobs.settings import JobSettings

    described: set[str] = set()

    def fill(match: re.Match[str]) -> str:
        kind = settings_of(match[2])
        assert kind, f"{match[2]} has no settings"
        rows = {setting.name: _format_row(setting) for setting in list_settings(kind)}
        new = [row for row in rows.values() if row not in described]
        implied = setting_names(JobSettings) if issubclass(kind, JobSettings) else []
        repeated = [name for name, row in rows.items() if row in described and name not in implied]
        described.update(new)
        blocks = []
        if new:
            blocks.append("\n".join(["| key | default | meaning |", "|---|---|---|", *new]))
        if repeated:
            keys = dict.fromkeys(re.sub(r"\..*", ".*", name) for name in repeated)
            blocks.append(f"As above, it takes {', '.join(f'`{key}`' for key in keys)}.")
        return match[1] + "".join(f"\n{block}\n" for block in blocks) + f"\n{match[3]}"

    return _TABLE.sub(fill, page)


def _format_row(setting: Setting) -> str:
    default = "required" if setting.is_required else _format_value(setting.default)
    description = setting.description.replace("|", r"\|")
    return f"| `{setting.name}` | {default} | {description} |"


def _format_value(value: Any) -> str:
    """Write a value as it is typed after `KEY=`. An unset or empty one is blank."""
    if value in (None, [], {}):
        return ""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(update_page(file.read_text("utf-8")), "utf-8")
