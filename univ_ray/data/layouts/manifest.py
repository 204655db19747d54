"""Manifests: tables that name images, and give their labels, splits or groups."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts import columns
from univ_ray.data.layouts.columns import LabelColumns
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.labels import Labels, cell_text
from univ_ray.data.layouts.table_files import Column, read_table
from univ_ray.data.layouts.words import COUNTER, PATH_COLUMNS
from univ_ray.data.samples import (
    UNSPLIT,
    File,
    Listing,
    Sample,
    Skipped,
    split_named,
    split_of_file,
    stem,
)
from univ_ray.data.tables import column_name
from univ_ray.errors import InputError, some

_SAMPLE = 200
_FOLDER_COLUMNS = ("folder", "dir", "directory", "subfolder")


class Manifest:
    def __init__(self, finder: Finder, path: str, named_for: str | None = None) -> None:
        self.finder = finder
        self.path = path
        self.options = options = finder.tree.options
        self.table = table = read_table(finder.tree.root / path, finder)
        image = self._image_column()
        for line, cell in zip(table.lines, image.cells, strict=True):
            if not isinstance(cell, str | int) or cell == "":
                raise InputError(
                    f"{table.file}, line {line}: it has no image path. Remove the line."
                )
        self.names = [str(cell).replace("\\", "/") for cell in image.cells]
        stated = columns.stated_labels(table, options) if self.has_stated_labels else []
        rest = [c for i, c in enumerate(table.columns) if c is not image and i not in stated]
        for column in [c for c in rest if column_name(c.name) in _FOLDER_COLUMNS][:1]:
            joined = [
                f"{cell_text(cell)}/{name}"
                for cell, name in zip(column.cells, self.names, strict=True)
            ]
            self.names = (
                joined if "/" not in self.names[0] and finder.is_path(joined[0]) else self.names
            )
        split = columns.split_column(table, rest, options)
        rest = [column for column in rest if column is not split]
        group = columns.groups_column(table, rest, options)
        self.rest = [column for column in rest if column is not group]
        own = columns.read_splits(split, table, options) if split else None
        self.splits = own or [named_for or split_of_file(path)] * len(self.names)
        self.groups = list(map(cell_text, group.cells)) if group else [""] * len(self.names)

    @property
    def has_stated_labels(self) -> bool:
        """Whether it has the columns that `label=` names. A folder's other tables may not."""
        try:
            return bool(columns.stated_labels(self.table, self.options))
        except InputError:
            return False

    @property
    def usual_folders(self) -> list[str]:
        here = posixpath.dirname(self.path)
        return [here, *(posixpath.join(here, name) for name in ("images", stem(self.path)))]

    @cached_property
    def files(self) -> list[File]:
        files = self.finder.find(self.names, self.usual_folders, self.splits)
        if not any(file.stamp for file in files):
            raise InputError(
                f"{self.table.file}: none of its images exist, such as {self.names[0]!r}. "
                + self.options.choices(["root=FOLDER"])
            )
        return files

    def label_columns(self, classes: Collection[str] = ()) -> LabelColumns:
        return columns.label_columns(self.table, self.rest, self.options, classes)

    def labels(self, classes: Collection[str] = ()) -> Labels:
        return self.label_columns(classes).read(self.table, self.splits, self.options)

    def warnings(self, chosen: LabelColumns) -> list[str]:
        """Say what the labels in these of its columns may lack."""
        found = chosen.warnings(self.options)
        unread = [c for c in self.rest if not (c.name or chosen.is_stated or c in chosen.columns)]
        if any("" in column.cells and any(column.cells) for column in unread):
            found.append(
                f"Some rows of {self.path!r} have further cells, which are not read. "
                "If they are labels, join each row's with semicolons."
            )
        return found

    def _image_column(self) -> Column:
        """Choose by content: the column with suffixes or else that names the most images."""
        every = self.table.columns
        if wanted := self.options["image"]:
            return every[columns.column_named([c.name for c in every], wanted, self.table.file)]

        def usual(column: Column) -> int:
            name = column_name(column.name)
            return PATH_COLUMNS.index(name) if name in PATH_COLUMNS else len(PATH_COLUMNS)

        def found(column: Column) -> int:
            if COUNTER.fullmatch(column_name(column.name)):
                return 0
            sample = set(map(str, column.cells[:: max(1, len(column.cells) // _SAMPLE)]))
            return sum(map(self.finder.names_image, sample))

        if with_suffix := [column for column in every if is_image_name(str(column.cells[0]))]:
            return min(with_suffix, key=usual)
        best = max(sorted(every, key=usual), key=found)
        if not found(best) and usual(best) == len(PATH_COLUMNS):
            raise columns.unknown_image_column(self.table, self.options)
        return best


def table_choices(manifests: Sequence[Manifest]) -> list[str]:
    """Word an option for each set of tables whose names differ only in the split."""
    families = defaultdict(list)
    for one in manifests:
        words = re.split("([A-Z]?[a-z]+)", one.path)
        families["".join(word for word in words if not split_named(word))].append(one.path)
    every = [[one.path] for one in manifests] if len(families) == 1 else families.values()
    return [f"table={'+'.join(paths)}" for paths in every][:6]


def read_manifests(manifests: Sequence[Manifest], labelled: bool = True) -> Listing:
    samples: dict[str, Sample] = {}
    origins: dict[str, Manifest] = {}
    skipped = {}
    multi_label = False
    for manifest in manifests:
        unlabelled = Labels([[] for _ in manifest.names], True)
        labels = manifest.labels() if labelled else unlabelled
        multi_label |= labels.several
        given = manifest.files, labels.rows, manifest.splits, manifest.groups
        rows = zip(manifest.table.lines, *given, labels.each_ignored, strict=True)
        for line, image, names, split, group, ignored in rows:
            earlier = samples.get(image.path)
            origin = origins.setdefault(image.path, manifest)
            if names is None or not (names or labels.several):
                skipped[image.path] = Skipped(image.path, "it has no class")
            elif earlier is None:
                samples[image.path] = Sample(image.path, image, names, split, ignored, group=group)
            elif origin is not manifest and {*earlier.labels} != {*names}:
                lines = manifest.options.choices(table_choices(manifests))
                raise InputError(f"{image.path}: two tables label it differently. {lines}")
            elif earlier.split != split and labelled and UNSPLIT not in (earlier.split, split):
                raise InputError(
                    f"{manifest.table.file}, line {line}: {image.path!r} is in both "
                    f"{earlier.split} and {split}. Keep it in one split."
                )
            else:
                samples[image.path] = earlier._replace(labels=sorted({*earlier.labels, *names}))
    how = f"from {some((one.path for one in manifests), 3)}"
    listing = Listing(
        how, list(samples.values()), [skipped[p] for p in skipped if p not in samples]
    )
    if labelled:
        chosen = manifests[0].label_columns()
        listing.how += f", with labels from {chosen}"
        listing.warnings += manifests[0].warnings(chosen)
    repeated = [sample.id for sample in samples.values() if len(sample.labels) > 1]
    if repeated and not multi_label:
        note = f"It is multi-label, because rows give several labels to {some(repeated, 3)}."
        listing.notes.append(note)
    listing.task = "multi-label" if multi_label or repeated else "single-label"
    return listing
