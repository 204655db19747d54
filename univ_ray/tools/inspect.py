"""Showing what a data set holds, and what is wrong with it."""

import json
from pathlib import Path
from typing import Any

from univ_ray.data.catalogue import Catalogue
from univ_ray.data.settings import DataSettings
from univ_ray.data.survey import contact_sheet, survey
from univ_ray.storage import replacing
from univ_ray.terminal import print_table, say

_LISTED = 40
_COPIES = {
    "copies": "more than once, as copies or near copies",
    "duplicates": "in more than one split",
    "conflicts": "under different labels",
}


def inspect(
    path: str, settings: DataSettings, as_json: bool = False, sheet: Path | None = None
) -> None:
    catalogue = Catalogue(settings=settings)
    samples = catalogue.listing(path)
    if sheet:
        with replacing(sheet) as partial:
            contact_sheet(samples).save(partial, "PNG")
    found = {"reading": catalogue.sentences[0], **survey(samples, catalogue)}
    if as_json:
        print(json.dumps(found, indent=1))
        return

    say(found["reading"])
    say(f"{found['images']:,} readable images, {len(found['classes']):,} classes, {found['task']}")
    for note in (*found["notes"], *found["warnings"]):
        say(note)
    splits = found["splits"]
    counts = [[name, *(row.get(s, 0) for s in splits)] for name, row in found["counts"].items()]
    _list(["class", *splits], [["all images", *splits.values()], *counts])
    say(f"{len(found['skipped']):,} files skipped")
    _list(["path", "reason"], [list(one.values()) for one in found["skipped"]], text_columns=2)
    for kind, where in _COPIES.items():
        say(f"{len(found[kind]):,} images appear {where}")
        sets = ([f"{one['path']} ({one['split']})" for one in same] for same in found[kind])
        _list(["copies"], [[" = ".join(same)] for same in sets])
    say(f"Contact sheet: {sheet}" if sheet else "For a contact sheet, add --sheet sheet.png")


def _list(header: list[str], rows: list[list[Any]], text_columns: int = 1) -> None:
    if rows:
        print_table(header, rows[:_LISTED], text_columns)
    if len(rows) > _LISTED:
        say(f"  and {len(rows) - _LISTED:,} more; --json lists them all\n")
