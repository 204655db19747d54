"""Completing the splits that a data set came with, for its role as a source or a target."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.data.copies import copy_sets
from univ_ray.data.draws import stable_choice, stratified_choice
from univ_ray.data.samples import UNSPLIT, Samples, single_labels, with_column
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

TEST_SHARE = 0.3
VALIDATION_SHARE = 0.2
SOURCE_VALIDATION_SHARE = 0.1


def as_target(samples: Samples, seed: int) -> Samples:
    """Split into train, val and test. Where only train and val were given, val becomes test."""
    splits = _given_splits(samples)
    notes = []
    if "test" not in splits and "val" in splits:
        splits[splits == "val"] = "test"
        notes.append("It has no test split, so its validation split is the test split.")
    notes += hold_out(samples, splits, {"test": TEST_SHARE, "val": VALIDATION_SHARE}, seed)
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
    if (leaked := (splits == "train") & held_out_by(samples, targets)).any():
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
    notes += hold_out(samples, splits, {"val": SOURCE_VALIDATION_SHARE}, seed)
    samples = _with_splits(samples, splits, notes)
    if "test" in splits:
        samples = replace(samples, table=samples.table.filter(splits != "test"))
    return samples


def as_examples(samples: Samples, targets: Iterable[Samples] = ()) -> Samples:
    """Keep what concept detectors learn from: the training images that no target holds out."""
    free = ~held_out_by(samples, targets)
    table = samples.table.filter(free & (_given_splits(samples) == "train"))
    return replace(samples, table=with_column(table, "split", pa.repeat("train", len(table))))


def held_out_by(samples: Samples, targets: Iterable[Samples]) -> np.ndarray:
    """Mark the images that are in a target's val or test split, or are copies of such."""

    def places(root: Location, table: pa.Table) -> Iterator[tuple[str, int | None]]:
        folder = root.path if root.scheme else os.path.realpath(root.path)
        for file, part in zip(table["file"].to_pylist(), table["part"].to_pylist(), strict=True):
            yield posixpath.normpath(posixpath.join(folder, file)), part

    held = [(target.root, target.table.filter(target.splits() != "train")) for target in targets]
    if "content" in samples.table.column_names:
        tables = [samples.table, *(table for _, table in held)]
        sets = copy_sets(pa.concat_tables(t.select(["content", "sketch"]) for t in tables))
        return np.isin(sets[: len(samples)], sets[len(samples) :])
    known = {place for root, table in held for place in places(root, table)}
    return np.array([place in known for place in places(samples.root, samples.table)])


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


def hold_out(
    samples: Samples, splits: np.ndarray, shares: Mapping[str, float], seed: int
) -> list[str]:
    """Draw each missing split out of the training rows, in place, and describe it."""
    rng = np.random.default_rng(seed)
    notes = []
    for name, share in shares.items():
        if name in splits:
            continue
        train = np.flatnonzero(splits == "train")
        strata = strata_of(samples)[train]
        if samples.by_content:
            chosen = stable_choice(samples.table.take(train), strata, name, share, seed)
        else:
            chosen = stratified_choice(strata, share, rng)
        splits[train[chosen]] = name
        notes.append(f"Its {name} split is drawn: about {share:.0%} of the training images.")
    return notes


def strata_of(samples: Samples) -> np.ndarray:
    """Give each image's class or, where it has several, the rarest."""
    labels = single_labels(samples.table)
    if samples.task == "single-label":
        return labels if samples.classes else np.zeros(len(samples), int)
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
        raise InputError(
            f"{root}: too few images to hold some out. Give each class at least 3 that are "
            "neither copies of each other nor in one group."
        )
    for split in sorted(set(splits.tolist())):
        if not len(single_labels(table.filter(splits == split))):
            raise InputError(f"{root}: no {split} image has a label. Label or remove that split.")
    table = with_column(table, "split", pa.array(splits.tolist()))
    return replace(samples, table=table, notes=(*samples.notes, *notes))
