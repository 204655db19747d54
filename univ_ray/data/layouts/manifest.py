"""Manifests: tables that name images, and give their labels, splits or groups."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.columns import describe_labels, label_samples
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.table import Column, Table, read_splits
from univ_ray.data.layouts.table_files import has_usual_name, read_tables
from univ_ray.data.layouts.words import COUNTER, PATH_COLUMNS
from univ_ray.data.references import path_in
from univ_ray.data.samples import UNSPLIT, Listing, Sample, split_named, split_of_file, stem
from univ_ray.errors import InputError, some

_SAMPLE = 200
_FOLDER_COLUMNS = ("folder", "dir", "directory", "subfolder")
_GLUED_SPLIT = re.compile("(train|val|test)(list|set|data|images|files)", re.IGNORECASE)


class NoImages(InputError):
    """None of a table's images exist."""


class Manifest(Table):
    """One table, or one sheet of a workbook, with its images and splits found."""

    def __init__(self, finder: Finder, path: str, sheet: str, table: Table, split: str) -> None:
        super().__init__(table.file, table.options, table.lines, table.columns)
        self.finder, self.path, self.sheet = finder, path, sheet
        self.name = f"{path}/{sheet}" if sheet else path
        self.named_split = split or split_of_file(self.name)
        self.has_plain_name = stem(path).casefold() in ("manifest", "labels", "annotations")

        image = self._find_image_column()
        for line, cell in zip(self.lines, image.cells, strict=True):
            if not isinstance(cell, str | int) or cell == "":
                raise InputError(f"{self.file}, line {line}: it has no image path. Remove it.")
        self.names = [path_in(str(cell)) for cell in image.cells]
        taken = [image, *map(self.find, self.list_wanted_labels())]
        self.spare = [column for column in self.columns if column not in taken]
        folder = next((column for column in self.spare if column.key in _FOLDER_COLUMNS), None)
        if folder and "/" not in self.names[0]:
            joined = list(map("{}/{}".format, folder.texts, self.names))
            self.names = joined if finder.is_path(joined[0]) else self.names
        self.splits = read_splits(self, self.spare, self.named_split)
        self.is_held_out = set(self.splits) <= {"val", "test"}

        here = posixpath.dirname(path)
        self._folders = [here, *(posixpath.join(here, name) for name in ("images", stem(path)))]
        self.images = finder.find(self.names, self._folders, self.splits)
        self.ids = [file.path for file in self.images]

    @cached_property
    def is_main(self) -> bool:
        """Whether it has a manifest's usual name, a plain label column, and its images' paths."""
        return (
            (self.labels_are_stated or self.has_plain_name)
            and has_usual_name(self.path)
            and is_image_name(self.names[0])
            and self.finder.tree.find_holder(self.names, self._folders) is not None
        )

    def _find_image_column(self) -> Column:
        """Return the column with image suffixes, or else the one that names the most images."""
        if wanted := self.options["image"]:
            return self.require(wanted)

        def count_images(column: Column) -> int:
            sample = set(map(str, column.cells[:: max(1, len(column.cells) // _SAMPLE)]))
            return 0 if COUNTER.fullmatch(column.key) else sum(map(self.finder.names_image, sample))

        usual = [column for key in PATH_COLUMNS for column in self.columns if column.key == key]
        ranked = [*usual, *self.columns]
        with_suffix = (column for column in ranked if is_image_name(str(column.cells[0])))
        best = next(with_suffix, None) or max(ranked, key=count_images)
        if not (usual or is_image_name(str(best.cells[0])) or count_images(best)):
            raise InputError(
                f"{self.file}: none of its columns ({some(c.name for c in self.columns)}) names "
                f"images. {self.options.choices(['image=COLUMN:root=FOLDER'])}"
            )
        return best


def open_manifests(finder: Finder, path: str, siblings: Sequence[str] = ()) -> list[Manifest]:
    """Open a table, or each sheet of a workbook whose images exist.

    A name such as `trainlist.txt` gives a split only if one of its `siblings` gives another.
    """
    glued = {p: match[1].lower() for p in siblings if (match := _GLUED_SPLIT.match(stem(p)))}
    split = glued.get(path, "") if {"train"} < set(glued.values()) else ""
    sheets = [Manifest(finder, path, *sheet, split) for sheet in read_tables(finder, path).items()]
    for sheet in sheets:
        if not any(file.stamp for file in sheet.images) and not (sheet.sheet and sheet.is_held_out):
            raise NoImages(
                f"{sheet.file}: none of its images exist, such as {sheet.names[0]!r}. "
                + sheet.options.choices(["root=FOLDER"])
            )
    return sheets


def table_choices(manifests: Sequence[Manifest]) -> list[str]:
    """Return an option for each set of tables whose names differ only in the split."""
    are_sheets = manifests[0].sheet and len({manifest.path for manifest in manifests}) == 1
    families = defaultdict(list)
    for name in dict.fromkeys(m.sheet if are_sheets else m.path for m in manifests):
        words = re.split("([A-Z]?[a-z]+)", name)
        families["".join(word for word in words if not split_named(word))].append(name)
    choices = list(families.values())
    if len(choices) == 1:
        choices = [[name] for name in choices[0]]
    return [f"{'sheet' if are_sheets else 'table'}={'+'.join(names)}" for names in choices[:6]]


def read_manifests(manifests: Sequence[Manifest]) -> Listing:
    """Join the manifests' rows. Several rows of one table give an image several labels."""
    listing = Listing(f"from {some((manifest.name for manifest in manifests), 3)}")
    if manifests[0].label_columns:
        listing.how += f", with labels from {describe_labels(manifests[0])}"
    samples: dict[str, Sample] = {}
    origins: dict[str, Manifest] = {}
    for manifest in manifests:
        part = _read_rows(manifest)
        listing.skipped += part.skipped
        listing.warnings += [text for text in part.warnings if text not in listing.warnings]
        listing.task = "multi-label" if part.task == "multi-label" else listing.task
        for row in part.samples:
            first = samples.setdefault(row.id, row)
            origin = origins.setdefault(row.id, manifest)
            if origin is not manifest and {*first.labels} != {*row.labels}:
                lines = manifest.options.choices(table_choices(manifests))
                raise InputError(f"{row.id}: two tables label it differently. {lines}")
            if manifest.label_columns and len({first.split, row.split} - {UNSPLIT}) > 1:
                raise InputError(
                    f"{manifest.file}: {row.id!r} is in both {first.split} and {row.split}. "
                    "Keep it in one split."
                )
            if first is not row:
                samples[row.id] = first._replace(labels=sorted({*first.labels, *row.labels}))
    listing.samples = list(samples.values())
    listing.skipped = [e for e in dict.fromkeys(listing.skipped) if e.path not in samples]
    repeated = [sample.id for sample in listing.samples if len(sample.labels) > 1]
    if repeated and listing.task == "single-label":
        listing.task = "multi-label"
        note = f"It is multi-label, because rows give several labels to {some(repeated, 3)}."
        listing.notes.append(note)
    return listing


def _read_rows(manifest: Manifest) -> Listing:
    rows = zip(manifest.images, manifest.splits, strict=True)
    samples = [Sample(file.path, file, [], split) for file, split in rows]
    if not manifest.label_columns:
        return Listing("", samples, task="multi-label")
    listing = label_samples(manifest, samples, "")
    unread = [column.texts for column in manifest.spare if not column.name]
    if not manifest.labels_are_stated and any("" in texts and any(texts) for texts in unread):
        listing.warnings.append(
            f"Some rows of {manifest.name!r} have further cells, which are not read. "
            "If they are labels, join each row's with semicolons."
        )
    return listing
