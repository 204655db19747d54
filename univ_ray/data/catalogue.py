"""A job's data sets, each listed, scanned and split once however many trials ask for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from univ_ray.data import leaks
from univ_ray.data.audit import audit
from univ_ray.data.contents import choose_pixel_scale, scan_files
from univ_ray.data.corrections import Corrections
from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.groups import add_groups
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import check_paths, short_names
from univ_ray.data.options import NONE
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.reading import MANY_IMAGES
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.scanner import Scanner, say_if_slow
from univ_ray.data.settings import DataSettings
from univ_ray.data.split_records import SplitRecords
from univ_ray.data.splits import (
    as_cross_validated,
    as_examples,
    as_source,
    as_target,
    mask_held_out,
    no_source_left,
)
from univ_ray.errors import InputError
from univ_ray.migrate import EarlierStore
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.storage import Location
from univ_ray.terminal import say

T = TypeVar("T")
# It gives a data set its splits, and may leave out what the targets hold out.
Splitter = Callable[[Samples, Sequence[Samples]], Samples]
_TARGET_ROLES = ("target", "cross-validated target")
_KEPT = (
    "It keeps the splits and the pixels on which an earlier release trained networks in this "
    "folder. A new --out reads it afresh."
)


class Catalogue:
    """Reads and splits a job's data sets. Images keep the splits that its `store` has recorded.

    If the job's settings have a true `cross_validates`, no test split is drawn for a target.
    """

    def __init__(self, store: Location | None = None, settings: DataSettings | None = None) -> None:
        self.records = SplitRecords(store)
        self.settings = settings or DataSettings()
        self.scanner = Scanner(store, getattr(settings, "resources", ResourceSettings()))
        self._known: dict[tuple[Any, ...], Any] = {}
        self._earlier = EarlierStore.open(store) if store else None
        self._has_groups = False
        self.sentences: list[str] = []  # on how each data set was read
        self._corrections = Corrections(self.settings.corrections)

    def once(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call a function, or return what it gave earlier for the same arguments."""
        key = (read.__qualname__, *arguments)
        if key not in self._known:
            self._known[key] = read(*arguments)
        return self._known[key]

    def listing(self, path: str, images: bool = True, labelled: bool = True) -> Samples:
        """List a data set without reading it. If it is not `images`, it is files of features."""
        return self.once(self._listing, path, images, labelled)

    def _listing(self, path: str, images: bool, labelled: bool) -> Samples:
        no_groups = NONE if self.settings.group_pattern == NONE else None
        given = path, labelled, self.settings.group_column or no_groups
        (name,) = short_names([path])
        with say_if_slow(f"Listing the files of {name}."):
            samples = read_samples(*given, self.scanner) if images else read_feature_files(*given)
        samples = self._corrections.applied(samples, name)
        samples = replace(samples, pixel_scale=self.settings.pixel_scale)
        self.sentences.append(samples.sentence(name))
        return samples

    def targets(self, paths: Sequence[str], seed: int, images: bool = True) -> dict[str, Samples]:
        """Split the targets, and give them by name."""
        check_paths(paths)
        pairs = zip(short_names(paths), paths, strict=True)
        targets = {name: self.once(self._target, path, seed, images) for name, path in pairs}
        for samples in targets.values():
            leaks.check_scorable(samples, getattr(self.settings, "score_on", "test"))
        return targets

    def source(self, path: str, seed: int, targets: Sequence[str]) -> Samples:
        """Split a source, without the images on which the `targets` are scored."""
        return self.once(self._source, path, seed, tuple(targets), False)

    def examples(self, path: str, seed: int, targets: Sequence[str]) -> Samples:
        """Return a source's training images, without those on which the `targets` are scored."""
        return self.once(self._source, path, seed, tuple(targets), True)

    def split(
        self,
        listing: Samples,
        images: bool,
        role: object,
        splitter: Splitter,
        seed: int,
        targets: Sequence[str] = (),
    ) -> Samples:
        """Scan, split and audit a data set. `role` names the splitter in the record of splits."""
        samples = self.read(listing, images)
        scored = list(self.targets(targets, seed).values()) if targets else []
        is_source = isinstance(role, list)
        given = sorted(pc.unique(listing.table["split"]).to_pylist())
        key = [role, seed, given]
        remembered = self.records.remembered(key, samples.table["content"])
        if self._earlier and remembered.null_count == len(samples):
            remembered = self._earlier.splits_of(samples.table, seed, is_source)
        table = with_column(samples.table, "remembered", remembered)
        split = splitter(replace(samples, table=table), scored)
        split = replace(split, table=split.table.drop_columns("remembered"))
        if self._earlier:
            split = self._as_trained_on(self._earlier, samples, split, seed, targets)
        # Only drawn splits are recorded. A copy of a given test image would inherit its split.
        drawn = split.table.select(["id", "content", "split"])
        if len(given) > 1:
            fixed = listing.table["id"].filter(pc.not_equal(listing.table["split"], "train"))
            drawn = drawn.filter(~pc.field("id").isin(fixed))
        self.records.remember(key, drawn)
        if is_source:
            return audit(leaks.with_hashes_for_sketches(split), is_target=False)
        if role in _TARGET_ROLES and self._cross_validates(listing):
            marks = pa.repeat(True, len(split))
            split = replace(split, table=with_column(split.table, leaks.CROSS_VALIDATED, marks))
        split = leaks.exclude_training_images(split, self.settings.model_names)
        if images and len(split) > MANY_IMAGES:  # A million sketches take 400 MB.
            split = leaks.with_hashes_for_sketches(split)
        return audit(split, is_target=role in _TARGET_ROLES and not self._cross_validates(listing))

    def read(self, listing: Samples, images: bool = True) -> Samples:
        """Scan a data set, and find its scale of pixel values, its copies and its groups."""
        given = self.settings.pixel_scale
        counted = f"the {len(listing):,} images of {listing.root.name}"
        with say_if_slow(f"Scanning {counted}. Later runs scan only those that have changed."):
            samples = scan_files(replace(listing, pixel_scale=given), images, self.scanner)
        scale = choose_pixel_scale(samples, given)
        note = scale.describe() if scale else ""
        notes = (*samples.notes, note) if note else samples.notes
        samples = replace(samples, pixel_scale=scale, notes=notes, earlier=self._earlier)
        with say_if_slow(f"Looking for copies and groups among {counted}."):
            samples = add_groups(samples, self.settings, self.scanner)
        self._has_groups |= pc.any(pc.not_equal(samples.table["group_name"], "")).as_py()
        return samples

    def announce(self) -> None:
        for sentence in dict.fromkeys(self.sentences):
            say(sentence, stderr=True)

    def check(self) -> None:
        """Refuse a correction, or a setting for groups, that applies to none of the data sets."""
        self._corrections.check()
        for name in ("group_column", "group_pattern"):
            value = getattr(self.settings, name)
            if value not in (None, NONE) and not self._has_groups:
                raise InputError(
                    f"{name}={value}: it puts no image in a group. It must name a table's column, "
                    "or match a path within the data set."
                )

    def _target(self, path: str, seed: int, images: bool) -> Samples:
        listing = self.listing(path, images)
        # An earlier release's networks go by the three splits that it drew, so those stay.
        for_tuning = getattr(self.settings, "cross_validates", False) and not self._earlier
        is_cross_validated = for_tuning and self._cross_validates(listing)

        def splitter(samples: Samples, _: Sequence[Samples]) -> Samples:
            if is_cross_validated:
                return as_cross_validated(samples, seed)
            return as_target(samples, seed, for_tuning)

        role = "cross-validated target" if is_cross_validated else "target"
        return self.split(listing, images, role, splitter, seed)

    def _cross_validates(self, listing: Samples) -> bool:
        is_unsplit = len(pc.unique(listing.table["split"])) == 1
        return is_unsplit and getattr(self.settings, "cross_validates", False)

    def _source(self, path: str, seed: int, targets: Sequence[str], examples: bool) -> Samples:
        def splitter(samples: Samples, scored: Sequence[Samples]) -> Samples:
            samples = self._without_near_copies(samples, scored)
            if examples:
                return as_examples(samples, scored, self.scanner)
            return as_source(samples, seed, scored, self.scanner)

        return self.split(self.listing(path), True, ["source", examples], splitter, seed, targets)

    def _without_near_copies(self, source: Samples, targets: Sequence[Samples]) -> Samples:
        """Leave out the altered copies, and the groups, of images that cross-validation scores.

        Identical files may stay: the evaluation knows them by their hash, and does not score them.
        """
        for target in targets:
            if leaks.is_cross_validated(target.table):
                table = with_column(target.table, "split", pa.repeat("val", len(target)))
                is_copy = mask_held_out(source, [replace(target, table=table)], self.scanner)
                is_same = np.isin(source.table["content"], table["content"])
                if not (is_kept := is_same | ~is_copy).any():
                    raise no_source_left(source)
                source = replace(source, table=source.table.filter(is_kept))
        return source

    def _as_trained_on(
        self,
        earlier: EarlierStore,
        samples: Samples,
        split: Samples,
        seed: int,
        targets: Sequence[str],
    ) -> Samples:
        """Return the rows and splits that an earlier release trained on, or else `split`."""
        version = earlier.trained_version(samples.table, split.table, seed)
        for key, hashes in earlier.confirmed.items():
            self.records.keep(["hashes", key], hashes)
        if not version:
            return split
        ingest, table = version
        kept = replace(split, table=table, notes=(*split.notes, _KEPT))
        scale, given = (
            TypeAdapter(PixelScale).validate_python(ingest.pixel_scale),
            self.settings.pixel_scale,
        )
        if split.pixel_scale and given in (None, replace(scale, pages=None)):
            kept = replace(kept, pixel_scale=scale)
        # Today's rules may find that its networks have seen images which a target is scored on.
        trained = table.filter(kept.splits() == "train")
        as_held_out = with_column(trained, "split", pa.repeat("test", len(trained)))
        for path in targets:
            target = self.once(self._target, path, seed, True)
            seen = mask_held_out(target, [replace(kept, table=as_held_out)], self.scanner)
            marked = leaks.mark_trained_on(target, seen, "An earlier release's network")
            self._known[self._target.__qualname__, path, seed, True] = marked
        return kept
