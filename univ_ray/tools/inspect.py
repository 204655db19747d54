"""Showing what a data set holds, and what is wrong with it."""

import json
from typing import Any

from univ_ray.data.catalogue import Catalogue
from univ_ray.data.settings import DataSettings
from univ_ray.data.survey import contact_sheet, survey
from univ_ray.errors import count_of
from univ_ray.jobs.outputs import Inputs, OutputFile
from univ_ray.terminal import print_table, say

_LISTED = 40
_COPIES = {
    "copies": "more than once, as copies or near copies",
    "duplicates": "in more than one split",
    "conflicts": "under different labels",
}


def inspect(
    path: str, settings: DataSettings, as_json: bool = False, sheet: str | None = None
) -> None:
    """Print a data set's counts, unreadable files and copies. `sheet` names a contact sheet."""
    output = OutputFile(sheet, Inputs([path], settings.corrections), "--sheet") if sheet else None
    catalogue = Catalogue(settings=settings)
    samples = catalogue.listing(path)
    if output:
        with output.writing() as partial:
            contact_sheet(samples).save(partial, "PNG")
    summary = {"reading": catalogue.sentences[0], **survey(samples, catalogue)}
    if as_json:
        print(json.dumps(summary, indent=1))
        return

    say(summary["reading"])
    classes = count_of(len(summary["classes"]), "class")
    say(f"{count_of(summary['images'], 'readable image')}, {classes}, {summary['task']}")
    for note in (*summary["notes"], *summary["warnings"]):
        say(note)
    splits = summary["splits"]
    counts = [[name, *(row.get(s, 0) for s in splits)] for name, row in summary["counts"].items()]
    _print_rows(["class", *splits], [["all images", *splits.values()], *counts])
    say(f"{count_of(len(summary['skipped']), 'file')} skipped")
    _print_rows(
        ["path", "reason"], [list(row.values()) for row in summary["skipped"]], text_columns=2
    )
    for kind, where in _COPIES.items():
        count = len(summary[kind])
        say(f"{count_of(count, 'image')} {'appears' if count == 1 else 'appear'} {where}")
        sets = ([f"{copy['path']} ({copy['split']})" for copy in same] for same in summary[kind])
        _print_rows(["copies"], [[" = ".join(same)] for same in sets])
    say(f"Contact sheet: {sheet}" if sheet else "For a contact sheet, add --sheet sheet.png")


def _print_rows(header: list[str], rows: list[list[Any]], text_columns: int = 1) -> None:
    if rows:
        print_table(header, rows[:_LISTED], text_columns)
    if len(rows) > _LISTED:
        say(f"  and {len(rows) - _LISTED:,} more; --json lists them all\n")
