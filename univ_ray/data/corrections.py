"""A user's table of corrected labels and excluded images, applied as data sets are listed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import INDICES, Samples, Skipped, with_column
from univ_ray.data.tables import column_name, named_columns, plain_name, read_rows
from univ_ray.errors import InputError, suggest
from univ_ray.storage import Location

_COLUMNS = {
    "id": {"id", "path", "file", "filename", "filepath", "image"},
    "label": {"label", "labels", "class", "suggested", "correction"},
    "action": {"action", "kind"},
    "exclude": {"exclude", "excluded", "remove", "drop"},
    "data": {"data", "dataset", "target"},
    "accept": {"accept", "accepted"},
}
_YES = {"yes", "y", "true", "1", "x"}
_NO = {"", "no", "n", "false", "0"}
_EXCLUDING = _YES | {"exclude", "remove", "drop", "delete", "duplicate", "outlier"}
_KEEPING = _NO | {"label", "relabel", "correct"}
_ACCEPTING = _YES | {"accept", "accepted", "ok"}
_REJECTING = _NO | {"reject", "rejected"}
LOST_CLASS = -1  # in `given_labels`: a class that the corrections left with no image


@dataclass
class _Correction:
    where: str  # its file and line
    id: str
    label: str | None  # None excludes the image
    data: str  # the name of its data set, if the table gives one
    applied_to: str | None = None


class Corrections:
    """The rows of the tables given as `corrections=`."""

    def __init__(self, files: Sequence[str]) -> None:
        self._rows = [row for file in files for row in _read(Location.of(file))]

    def applied(self, samples: Samples, name: str) -> Samples:
        """Return the data set of this name with its corrections. No file is changed.

        If a label changes, the table gains `given_labels`: the labels as they were before.
        """
        if not self._rows:
            return samples
        ids = samples.table["id"].to_pylist()
        rows_of = _index_ids(ids)
        new_labels: dict[int, list[int]] = {}
        excluded: set[int] = set()
        for correction in self._rows:
            where, id_ = correction.where, correction.id
            if id_ not in rows_of:
                id_ = id_.replace("\\", "/")  # as Windows writes a path
            if id_ not in rows_of or correction.data not in ("", name):
                continue
            if correction.applied_to not in (None, name):
                raise InputError(
                    f"{where}: {id_!r} is in both {correction.applied_to} and {name}. "
                    "Add a column `data` that names one."
                )
            correction.applied_to = name
            row, *others = rows_of[id_]
            if others:
                raise InputError(
                    f"{where}: {id_!r} may be {ids[row]!r} or {ids[others[0]]!r}, which differ "
                    "only in spaces. Rename one of the files."
                )
            if correction.label is None:
                excluded.add(row)
                continue
            labels = _class_indices(correction, samples)
            if new_labels.setdefault(row, labels) != labels:
                raise InputError(f"{where}: {id_!r} has two corrections. Keep one.")
        if not (new_labels or excluded):
            return samples
        given = samples.table["labels"]
        relabelled = [
            row
            for row, labels in new_labels.items()
            if row not in excluded and labels != sorted(given[row].as_py())
        ]
        skipped = (Skipped(ids[row], "the corrections exclude it") for row in sorted(excluded))
        return replace(
            _apply(samples, new_labels, excluded, keep_given=bool(relabelled)),
            notes=(*samples.notes, _note(samples, relabelled, sorted(excluded))),
            skipped=(*samples.skipped, *skipped),
        )

    def check(self) -> None:
        """Refuse a row whose image is in no data set."""
        if unused := next((row for row in self._rows if row.applied_to is None), None):
            holder = f"no data set named {unused.data!r}" if unused.data else "no data set"
            raise InputError(
                f"{unused.where}: {holder} has the image {unused.id!r}. Write its id as "
                "findings.csv and predictions.parquet do, or remove the row."
            )


def _index_ids(ids: Sequence[str]) -> dict[str, list[int]]:
    """List the rows of each id, trimmed as a table's cells are."""
    rows: dict[str, list[int]] = {}
    for row, id_ in enumerate(ids):
        rows.setdefault(id_.strip(), []).append(row)
    return rows


def _read(file: Location) -> list[_Correction]:
    rows = read_rows(file)
    headers = [set(map(column_name, row.cells)) for row in rows[:10]]
    is_findings = any("suggested" in names and names & {"score", "given"} for names in headers)
    body: list[tuple[int, dict[str, str]]] = []
    for second in ("label", "action", "exclude"):
        titles = {name: _COLUMNS[name] for name in ("id", second, *_COLUMNS)}
        body = body or named_columns(rows, titles, file)
    lines = [(f"{file}, line {line}", cells) for line, cells in body]
    if is_findings or any("accept" in cells for _, cells in lines):
        lines = [(where, cells) for where, cells in lines if _is_accepted(where, cells)]
        if not lines:
            raise InputError(
                f"{file}: none of its suggestions is accepted. Look at each one in the review's "
                "report.html and download your corrections there, or write yes in the column "
                "`accept` where you agree (add that column if it is missing). To apply none, "
                "leave out corrections=."
            )
    is_header_alone = len(rows) == 1 and len(rows[0].cells) > 1 and "id" in headers[0]
    if not (lines or is_header_alone):
        raise InputError(f"{file}: it needs a header with `id`, and with `label` or `exclude`.")
    return [_parse(where, cells) for where, cells in lines]


def _is_accepted(where: str, cells: dict[str, str]) -> bool:
    word = cells.get("accept", "").casefold()
    if word not in _ACCEPTING | _REJECTING:
        raise InputError(f"{where}: `accept` holds {word!r}. Write yes or no, or leave it empty.")
    return word in _ACCEPTING


def _parse(where: str, cells: dict[str, str]) -> _Correction:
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
    return _Correction(where, cells["id"], label, cells.get("data", ""))


def _class_indices(correction: _Correction, samples: Samples) -> list[int]:
    text = correction.label or ""
    is_one_name = samples.task == "single-label" or text in samples.classes
    indices = set()
    for name in [text] if is_one_name else filter(None, map(str.strip, text.split(";"))):
        matches = [known for known in samples.classes if known == name] or [
            known for known in samples.classes if plain_name(known) == plain_name(name)
        ]
        if len(matches) != 1:
            remedy = suggest(name, samples.classes)
            raise InputError(f"{correction.where}: there is no class {name!r}. {remedy}")
        indices.add(samples.classes.index(matches[0]))
    return sorted(indices)


def _note(samples: Samples, relabelled: list[int], excluded: list[int]) -> str:
    """Count the corrections, and those to given test images, which can flatter a score."""
    note = f"Corrections relabel {len(relabelled):,} of its images, and exclude {len(excluded):,}."
    is_test = samples.splits() == "test"
    if is_test[relabelled].any() or is_test[excluded].any():
        counts = f"relabel {is_test[relabelled].sum():,} and exclude {is_test[excluded].sum():,}"
        note += f" Of its test images, they {counts}."
    return note


def _apply(
    samples: Samples, new_labels: dict[int, list[int]], excluded: set[int], keep_given: bool
) -> Samples:
    """Relabel and exclude rows, and drop the classes that lose all their images."""
    kept = np.setdiff1d(np.arange(len(samples)), list(excluded))
    if not len(kept):
        raise InputError(f"{samples.root}: the corrections exclude all of its images.")
    table = samples.table.take(kept)
    given, ignored = (table[name].to_pylist() for name in ("labels", "ignored"))
    labels = [new_labels.get(row, old) for row, old in zip(kept.tolist(), given, strict=True)]
    ignored = [[c for c in old if c not in new] for old, new in zip(ignored, labels, strict=True)]
    used = sorted({index for indices in (*labels, *ignored) for index in indices})
    new_index = {old: new for new, old in enumerate(used)}
    columns = {"labels": labels, "ignored": ignored}
    if keep_given:
        columns["given_labels"] = given
    for name, lists in columns.items():
        renumbered = [[new_index[old] for old in row if old in new_index] for row in lists]
        if name == "given_labels" and samples.task == "single-label":
            renumbered = [row or [LOST_CLASS] for row in renumbered]  # Each row keeps one label.
        table = with_column(table, name, pa.array(renumbered, INDICES))
    return replace(samples, table=table, classes=tuple(samples.classes[old] for old in used))
