"""Completing the splits that a data set came with, for its role as a source or a target."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.data.samples import UNSPLIT, Samples, single_labels, with_column
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

TEST_SHARE = 0.3
VALIDATION_SHARE = 0.2
SOURCE_VALIDATION_SHARE = 0.1


def as_target(samples: Samples, seed: int) -> Samples:
    """Split into train, val and test. Where only train and val were given, val becomes test."""
    splits = _given_splits(samples)
    rng = np.random.default_rng(seed)
    notes = []
    if "test" not in splits and "val" in splits:
        splits[splits == "val"] = "test"
        notes.append("It has no test split, so its validation split is the test split.")
    for name, share in (("test", TEST_SHARE), ("val", VALIDATION_SHARE)):
        if name not in splits:
            _hold_out(samples, splits, name, share, rng)
            notes.append(f"Its {name} split is a seeded {share:.0%} of the training images.")
    return _with_splits(samples, splits, notes)


def as_source(samples: Samples, seed: int, targets: Iterable[Samples] = ()) -> Samples:
    """Split into train and val. The source's val split is reported, and guides no choice."""
    if samples.task != "single-label":
        raise InputError(
            f"{samples.root}: it is multi-label, and a source needs one class per image. "
            "Use it as a target."
        )
    splits = _given_splits(samples)
    notes = []
    if (leaked := (splits == "train") & _held_out(samples, targets)).any():
        samples = replace(samples, table=samples.table.filter(~leaked))
        splits = splits[~leaked]
        notes.append(f"As the source, it leaves out {leaked.sum():,} that a target holds out.")
        if "train" not in splits:
            raise InputError(
                f"{samples.root}: a target is scored on all of its images, so none is left to "
                "train on. Give another source."
            )
    if "val" not in splits and "test" in splits:
        splits[splits == "test"] = "val"
        notes.append("It has no validation split, so its test split is the validation split.")
    if "val" not in splits:
        _hold_out(samples, splits, "val", SOURCE_VALIDATION_SHARE, np.random.default_rng(seed))
        notes.append(f"Its val split is a seeded {SOURCE_VALIDATION_SHARE:.0%} of the images.")
    samples = _with_splits(samples, splits, notes)
    return replace(samples, table=samples.table.filter(splits != "test"))


def as_examples(samples: Samples, targets: Iterable[Samples] = ()) -> Samples:
    """Keep what concept detectors learn from: the training images that no target holds out."""
    free = ~_held_out(samples, targets)
    table = samples.table.filter(free & (_given_splits(samples) == "train"))
    return replace(samples, table=with_column(table, "split", pa.repeat("train", len(table))))


def stratified_choice(strata: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Draw a mask over `share` of each stratum: at least one row, and never its last."""
    chosen = np.zeros(len(strata), dtype=bool)
    order = np.lexsort((rng.random(len(strata)), strata))
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        chosen[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return chosen


def _held_out(samples: Samples, targets: Iterable[Samples]) -> np.ndarray:
    """A mask over the images that are, by their paths, in a target's val or test split."""

    def places(root: Location, table: pa.Table) -> Iterator[tuple[str, int | None]]:
        folder = root.path if root.scheme else os.path.realpath(root.path)
        for file, part in zip(table["file"].to_pylist(), table["part"].to_pylist(), strict=True):
            yield posixpath.normpath(posixpath.join(folder, file)), part

    held = {p for t in targets for p in places(t.root, t.table.filter(t.splits() != "train"))}
    return np.array([place in held for place in places(samples.root, samples.table)])


def _given_splits(samples: Samples) -> np.ndarray:
    splits = samples.splits()
    if len(set(splits)) == 1:
        splits[:] = "train"
    if UNSPLIT in splits:
        loose = samples.table["id"].filter(splits == UNSPLIT).to_pylist()
        raise InputError(
            f"{samples.root}: some images have a split and others have none ({some(loose, 3)}). "
            "Give every image a split, or none."
        )
    if "train" not in splits:
        raise InputError(f"{samples.root}: it has val and test splits but no train split. Add one.")
    return splits


def _hold_out(
    samples: Samples, splits: np.ndarray, name: str, share: float, rng: np.random.Generator
) -> None:
    train = np.flatnonzero(splits == "train")
    splits[train[stratified_choice(_strata(samples)[train], share, rng)]] = name


def _strata(samples: Samples) -> np.ndarray:
    """Each image's class or, where it has several, the rarest."""
    labels = single_labels(samples.table)
    if samples.task == "single-label":
        return labels
    counts = np.bincount(labels)
    rows = samples.table["labels"].to_pylist()
    return np.array([min(row, key=counts.__getitem__, default=-1) for row in rows])


def _with_splits(samples: Samples, splits: np.ndarray, notes: list[str]) -> Samples:
    root = samples.root
    table = samples.table
    if len(samples.classes) < 2:
        raise InputError(
            f"{root}: two classes are needed, and it has {some(samples.classes) or 'none'}. "
            "Point at the folder that holds the class folders."
        )
    trained = set(single_labels(table.filter(splits == "train")).tolist())
    untrained = [name for index, name in enumerate(samples.classes) if index not in trained]
    if untrained and samples.task == "single-label":
        raise InputError(
            f"{root}: no training images for {some(untrained)}. Classes are matched by name: "
            "spell each the same in every split, or remove it."
        )
    if "val" not in splits:
        raise InputError(f"{root}: too few images to hold some out. Give each class at least 3.")
    for split in sorted(set(splits.tolist())):
        if not len(single_labels(table.filter(splits == split))):
            raise InputError(f"{root}: no {split} image has a label. Label or remove that split.")
    table = with_column(table, "split", pa.array(splits.tolist()))
    return replace(samples, table=table, notes=(*samples.notes, *notes))
