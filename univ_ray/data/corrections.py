"""A user's table of corrected labels and excluded images, applied as data sets are listed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import INDICES, Samples, Skipped, with_column
from univ_ray.data.tables import named_columns, plain_name, read_rows
from univ_ray.errors import InputError, suggest
from univ_ray.storage import Location

_COLUMNS = {
    "id": {"id", "path", "file", "filename", "filepath", "image"},
    "label": {"label", "labels", "class", "suggested", "correction"},
    "action": {"action", "kind"},
    "exclude": {"exclude", "excluded", "remove", "drop"},
    "data": {"data", "dataset", "target"},
}
_EXCLUDING = {
    "exclude",
    "remove",
    "drop",
    "delete",
    "duplicate",
    "outlier",
    "yes",
    "true",
    "1",
    "x",
}
_KEEPING = {"", "label", "relabel", "correct", "no", "false", "0"}


@dataclass
class _Correction:
    where: str  # its file and line
    id: str
    label: str | None  # None excludes the image
    data: str  # the name of its data set, if the table gives one
    applied_to: str | None = None


class Corrections:
    def __init__(self, files: Sequence[str]) -> None:
        self._rows = [row for file in files for row in _read(Location.of(file))]

    def applied(self, samples: Samples, name: str) -> Samples:
        """Correct the data set of this name, in its listing alone."""
        if not self._rows:
            return samples
        ids = samples.table["id"].to_pylist()
        place = {id_: row for row, id_ in enumerate(ids)}
        changes: dict[int, list[int]] = {}
        excluded: set[int] = set()
        for one in self._rows:
            if one.id not in place or one.data not in ("", name):
                continue
            if one.applied_to not in (None, name):
                raise InputError(
                    f"{one.where}: {one.id!r} is in both {one.applied_to} and {name}. "
                    "Add a column `data` that names one."
                )
            one.applied_to = name
            if one.label is None:
                excluded.add(place[one.id])
            elif changes.setdefault(place[one.id], new := _classes(one, samples)) != new:
                raise InputError(f"{one.where}: {one.id!r} has two corrections. Keep one.")
        if not (changes or excluded):
            return samples
        relabelled = len(changes.keys() - excluded)
        note = f"Corrections relabel {relabelled:,} of its images, and exclude {len(excluded):,}."
        skipped = (Skipped(ids[row], "the corrections exclude it") for row in sorted(excluded))
        corrected = _changed(samples, changes, excluded)
        return replace(
            corrected, notes=(*samples.notes, note), skipped=(*samples.skipped, *skipped)
        )

    def check(self) -> None:
        """Refuse a row that no data set has."""
        for one in self._rows:
            if one.applied_to is None:
                holder = f"no data set named {one.data!r}" if one.data else "no data set"
                raise InputError(
                    f"{one.where}: {holder} has the image {one.id!r}. Write its id as "
                    "findings.csv and predictions.parquet do, or remove the row."
                )


def _read(file: Location) -> list[_Correction]:
    rows = read_rows(file)
    for second in ("label", "action", "exclude"):
        titles = {name: _COLUMNS[name] for name in ("id", second, *_COLUMNS)}
        if found := named_columns(rows, titles, file):
            return [_parsed(f"{file}, line {line}", cells) for line, cells in found]
    if len(rows) == 1 and len(rows[0].cells) > 1 and plain_name(rows[0].cells[0]) == "id":
        return []  # Every finding was rejected.
    raise InputError(f"{file}: it needs a header with `id`, and with `label` or `exclude`.")


def _parsed(where: str, cells: dict[str, str]) -> _Correction:
    words = {cells.get(column, "").casefold() for column in ("action", "exclude")}
    if unknown := words - _EXCLUDING - _KEEPING:
        raise InputError(
            f"{where}: {unknown.pop()!r} is no action. Write exclude, or leave it empty."
        )
    label = None if words & _EXCLUDING else cells.get("label", "")
    if label == "" and "label" not in words:
        raise InputError(
            f"{where}: it has no label, and excludes nothing. Fill it in or remove it."
        )
    return _Correction(where, cells["id"].replace("\\", "/"), label, cells.get("data", ""))


def _classes(correction: _Correction, samples: Samples) -> list[int]:
    text = correction.label or ""
    is_one = samples.task == "single-label" or text in samples.classes
    found = set()
    for name in [text] if is_one else filter(None, map(str.strip, text.split(";"))):
        alike = [own for own in samples.classes if own == name] or [
            own for own in samples.classes if plain_name(own) == plain_name(name)
        ]
        if len(alike) != 1:
            remedy = suggest(name, samples.classes)
            raise InputError(f"{correction.where}: there is no class {name!r}. {remedy}")
        found.add(samples.classes.index(alike[0]))
    return sorted(found)


def _changed(samples: Samples, changes: dict[int, list[int]], excluded: set[int]) -> Samples:
    """Apply the changes, and drop the classes that lose all their images."""
    kept = np.setdiff1d(np.arange(len(samples)), list(excluded))
    if not len(kept):
        raise InputError(f"{samples.root}: the corrections exclude all of its images.")
    table = samples.table.take(kept)
    labels, ignored = (table[name].to_pylist() for name in ("labels", "ignored"))
    for index, row in enumerate(kept.tolist()):
        labels[index] = changes.get(row, labels[index])
        ignored[index] = [one for one in ignored[index] if one not in labels[index]]
    used = sorted({one for own in (*labels, *ignored) for one in own})
    number = {old: new for new, old in enumerate(used)}
    for name, lists in (("labels", labels), ("ignored", ignored)):
        renumbered = [[number[one] for one in own] for own in lists]
        table = with_column(table, name, pa.array(renumbered, INDICES))
    return replace(samples, table=table, classes=tuple(samples.classes[old] for old in used))
