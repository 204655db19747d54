"""A job's data sets, each listed, scanned and split once however many trials ask for it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow.compute as pc

from univ_ray.data.audit import audited
from univ_ray.data.contents import pixel_max_of, scanned
from univ_ray.data.corrections import Corrections
from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.groups import grouped
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import check_paths, short_names
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.scanner import Scanner
from univ_ray.data.settings import DataSettings
from univ_ray.data.split_records import SplitRecords
from univ_ray.data.splits import as_examples, as_source, as_target, held_out_by
from univ_ray.errors import InputError
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.storage import Location
from univ_ray.terminal import say

T = TypeVar("T")
# It gives a data set its splits, and may leave out what the targets hold out.
Splitter = Callable[[Samples, Sequence[Samples]], Samples]
_KEPT = "It keeps the splits that version 0.1.0 gave it in this folder."
_ANEW = "To mend that, choose a new --out."


class Catalogue:
    """Hands out a job's data sets. With the job's `store`, their splits stay as they were there."""

    def __init__(self, store: Location | None = None, settings: DataSettings | None = None) -> None:
        self.records = SplitRecords(store)
        self.settings = settings or DataSettings()
        self.scanner = Scanner(store, getattr(settings, "resources", ResourceSettings()))
        self._known: dict[tuple[Any, ...], Any] = {}
        self._has_groups = False
        self.sentences: list[str] = []  # on how each data set was read
        self._corrections = Corrections(self.settings.corrections)

    def once(self, read: Callable[..., T], *arguments: Any) -> T:
        key = (read.__qualname__, *arguments)
        if key not in self._known:
            self._known[key] = read(*arguments)
        return self._known[key]

    def listing(self, path: str, images: bool = True, labelled: bool = True) -> Samples:
        """List a data set without reading it. If it is not `images`, it is files of features."""
        return self.once(self._listing, path, images, labelled)

    def _listing(self, path: str, images: bool, labelled: bool) -> Samples:
        given = path, labelled, self.settings.group_column
        samples = read_samples(*given, self.scanner) if images else read_feature_files(*given)
        (name,) = short_names([path])
        samples = self._corrections.applied(samples, name)
        self.sentences.append(samples.sentence(name))
        return samples

    def targets(self, paths: Sequence[str], seed: int, images: bool = True) -> dict[str, Samples]:
        """Split the targets, and give them by name."""
        check_paths(paths)
        pairs = zip(short_names(paths), paths, strict=True)
        return {name: self.once(self._target, path, seed, images) for name, path in pairs}

    def source(self, path: str, seed: int, targets: Sequence[str]) -> Samples:
        """Split a source, without the images on which the `targets` are scored."""
        return self.once(self._source, path, seed, tuple(targets), False)

    def examples(self, path: str, seed: int, targets: Sequence[str]) -> Samples:
        """Give a source's training images, without those on which the `targets` are scored."""
        return self.once(self._source, path, seed, tuple(targets), True)

    def split(
        self,
        listing: Samples,
        images: bool,
        role: object,
        splitter: Splitter,
        seed: int,
        targets: Sequence[str] = (),
        reads: str = "",
    ) -> Samples:
        """Scan, split and audit a data set. `role` names the splitter; `reads` its other input."""
        samples = self.read(listing, images)
        scored = list(self.targets(targets, seed).values()) if targets else []
        given = sorted(pc.unique(listing.table["split"]).to_pylist())
        key = [role, seed, given]
        found = self._as_released(listing, samples, images, [*key, reads], splitter, seed, targets)
        if found is None:
            earlier = self.records.remembered(key, samples.table["content"])
            table = with_column(samples.table, "remembered", earlier)
            found = splitter(replace(samples, table=table), scored)
            found = replace(found, table=found.table.drop_columns("remembered"))
        elif seen := (held_out_by(found, scored) & (found.splits() == "train")).sum():
            warning = f"Its networks trained on {seen:,} copies of images that a target holds out."
            found = replace(found, warnings=(*found.warnings, f"{warning} {_ANEW}"))
        # Not the rows whose split was given: a copy among the drawn ones would follow them.
        drawn = found.table.select(["id", "content", "split"])
        if len(given) > 1:
            fixed = listing.table["id"].filter(pc.not_equal(listing.table["split"], "train"))
            drawn = drawn.filter(~pc.field("id").isin(fixed))
        self.records.remember(key, drawn)
        if role != "target" and "sketch" in found.table.column_names:  # two thirds of its memory
            found = replace(found, table=found.table.drop_columns("sketch"))
        return audited(found, is_target=role == "target")

    def read(self, listing: Samples, images: bool = True) -> Samples:
        """Scan a data set, and find its copies, its groups and its range of pixel values."""
        samples = grouped(scanned(listing, images, self.scanner), self.settings)
        self._has_groups |= pc.any(pc.not_equal(samples.table["group_name"], "")).as_py()
        if pixel_max := pixel_max_of(samples):
            pixel_max = self.settings.pixel_max or pixel_max
            samples = replace(samples, notes=(*samples.notes, range_note(pixel_max)))
        return replace(samples, pixel_max=pixel_max, by_content=True)

    def announce(self) -> None:
        for sentence in dict.fromkeys(self.sentences):
            say(sentence, stderr=True)

    def check(self) -> None:
        """Refuse a correction, or a setting for groups, that applies to none of the data sets."""
        self._corrections.check()
        for name in ("group_column", "group_pattern"):
            value = getattr(self.settings, name)
            if value not in (None, "none") and not self._has_groups:
                raise InputError(
                    f"{name}={value}: it puts no image in a group. It must name a table's column, "
                    "or match a path within the data set."
                )

    def _target(self, path: str, seed: int, images: bool) -> Samples:
        listing = self.listing(path, images)
        return self.split(listing, images, "target", lambda own, _: as_target(own, seed), seed)

    def _source(self, path: str, seed: int, targets: Sequence[str], examples: bool) -> Samples:
        def splitter(samples: Samples, scored: Sequence[Samples]) -> Samples:
            return as_examples(samples, scored) if examples else as_source(samples, seed, scored)

        return self.split(self.listing(path), True, ["source", examples], splitter, seed, targets)

    def _as_released(
        self,
        listing: Samples,
        samples: Samples,
        images: bool,
        key: list[Any],
        splitter: Splitter,
        seed: int,
        targets: Sequence[str],
    ) -> Samples | None:
        """Give the set as 0.1.0 split and keyed it, if it did so in this store.

        Its keys hold the files' dates, so that listing is kept, by the set's content.
        """
        if any(getattr(self.settings, name) for name in DataSettings.model_fields):
            return None
        scored = self.targets(targets, seed).values() if targets else ()
        key = ["0.1.0", *key, samples.fingerprint, [target.fingerprint for target in scored]]
        table = self.records.read(key)
        if table is None and self.records.released:
            with contextlib.suppress(InputError):
                old = splitter(listing, [as_target(self.listing(path), seed) for path in targets])
                if old.fingerprint in self.records.released:
                    self.records.keep(key, table := scanned(old, images, self.scanner).table)
        if table is None:
            return None
        kept = replace(listing, table=table, notes=(*listing.notes, _KEPT))
        if samples.pixel_max not in (None, 1, 65535):
            warning = f"Its pixels are not scaled to their range, {samples.pixel_max:g}. {_ANEW}"
            kept = replace(kept, warnings=(warning,))
        return grouped(kept, self.settings)


def range_note(pixel_max: float) -> str:
    return f"In its 16-bit and floating-point files, {pixel_max:g} is white; pixel_max sets that."
