"""Completing the splits of a scanned and grouped data set, for its role as a source or a target."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.copies import copies_of
from univ_ray.data.draws import stable_choice, strata_of
from univ_ray.data.samples import UNSPLIT, Samples, single_labels, with_column
from univ_ray.data.scanner import Scanner
from univ_ray.errors import InputError, some

TEST_SHARE = 0.3
VALIDATION_SHARE = 0.2
SOURCE_VALIDATION_SHARE = 0.1
# A network is not tuned on val, so for `fit` that is a tenth of the images within these limits.
LEAST_HELD_OUT, MOST_HELD_OUT = 2000, 20_000
_HELD_OUT_A_CLASS = 10  # if that is more; twice as many where val also gives the score
_DRAWN_BY = {"group", "content", "remembered"}  # the columns that `stable_choice` reads


def as_target(samples: Samples, seed: int, for_tuning: bool = False) -> Samples:
    """Split into train, val and test. Where only train and val were given, val becomes test.

    With `for_tuning`, a drawn val split is no larger than choosing among networks needs.
    """
    splits = _given_splits(samples)
    notes = []
    if "test" not in splits and "val" in splits:
        splits[splits == "val"] = "test"
        notes.append("It has no test split, so its validation split is the test split.")
    draws_test = "test" not in splits
    notes += hold_out(samples, splits, {"test": TEST_SHARE}, seed)
    notes += hold_out(samples, splits, {"val": VALIDATION_SHARE}, seed, for_tuning)
    if draws_test and "test" in splits and "val" not in splits:
        # By chance the test split took all but one image of each tiny class, so it gives some back.
        test = np.flatnonzero(splits == "test")
        table, strata = samples.table.take(test), strata_of(samples)[test]
        splits[test[stable_choice(table, strata, "val", VALIDATION_SHARE, seed)]] = "val"
    return _with_splits(samples, splits, notes)


def as_cross_validated(samples: Samples, seed: int) -> Samples:
    """Split a target that was given no splits into train and val. Its classifier learns from both.

    No network is tuned on val, so a tuned one can be scored there. Val is drawn as `as_target`
    draws its test split, so that another job can score that network too. Val may be empty.
    """
    table = samples.table
    if "remembered" in table.column_names:
        as_drawn = pc.replace_substring(table["remembered"], "val", "test")
        table = with_column(table, "remembered", as_drawn)
    strata = strata_of(samples)
    shares = _limit_share(strata, TEST_SHARE, 2 * _HELD_OUT_A_CLASS)
    is_held_out = stable_choice(table, strata, "test", shares, seed)
    note = "It has no test split, so it is cross-validated, and every label is learnt from."
    return _with_splits(samples, np.where(is_held_out, "val", "train"), [note], needs_val=False)


def as_source(
    samples: Samples, seed: int, targets: Iterable[Samples] = (), scanner: Scanner | None = None
) -> Samples:
    """Split into train and val. The source's val split is reported, and guides no choice."""
    if samples.task != "single-label":
        raise InputError(
            f"{samples.root}: it is multi-label, and a source needs one class per image. "
            "Use it as a target."
        )
    splits = _given_splits(samples)
    notes = []
    if (leaked := (splits == "train") & mask_held_out(samples, targets, scanner)).any():
        samples = replace(samples, table=samples.table.filter(~leaked))
        splits = splits[~leaked]
        notes.append(f"As the source, it leaves out {leaked.sum():,} that a target holds out.")
        if "train" not in splits:
            raise no_source_left(samples)
    if "val" not in splits and "test" in splits:
        splits[splits == "test"] = "val"
        notes.append("It has no validation split, so its test split is the validation split.")
    notes += hold_out(samples, splits, {"val": SOURCE_VALIDATION_SHARE}, seed)
    samples = _with_splits(samples, splits, notes)
    if "test" in splits:
        samples = replace(samples, table=samples.table.filter(splits != "test"))
    return samples


def as_examples(
    samples: Samples, targets: Iterable[Samples] = (), scanner: Scanner | None = None
) -> Samples:
    """Keep the training images that no target holds out, all as one split."""
    is_free = ~mask_held_out(samples, targets, scanner)
    table = samples.table.filter(is_free & (_given_splits(samples) == "train"))
    return replace(samples, table=with_column(table, "split", pa.repeat("train", len(table))))


def mask_held_out(
    samples: Samples, targets: Iterable[Samples], scanner: Scanner | None = None
) -> np.ndarray:
    """Mask the images that a target's val or test split holds, with their copies and groups.

    A group of the same name in two data sets is taken for the same patient.
    """
    held_out = []
    whole: set[str] = set()
    divided: set[str] = set()
    for target in targets:
        is_train, names = target.splits() == "train", target.table["group_name"].to_numpy()
        held_out.append(replace(target, table=target.table.filter(~is_train)))
        whole |= set(names[~is_train]) - set(names[is_train]) - {""}
        divided |= set(names[~is_train]) & set(names[is_train]) - {""}
    if not held_out:
        return np.zeros(len(samples), bool)
    pictures, groups = (samples.table[name].to_numpy() for name in ("picture", "group"))
    in_whole, in_divided = (
        pc.is_in(samples.table["group_name"], pa.array(chosen, pa.string())).to_numpy()
        for chosen in (whole, divided)
    )
    is_copy = np.isin(pictures, pictures[copies_of(samples, held_out, scanner)])
    # A group that the target's own splits divide is never scored, so the rest of it may stay.
    return is_copy | np.isin(groups, groups[in_whole | (is_copy & ~in_divided)])


def for_joint_tuning(
    targets: Mapping[str, Samples], scanner: Scanner | None = None
) -> dict[str, Samples]:
    """Move to val each target's training images that another target holds out.

    One network is tuned on all the targets' train splits. Classifiers learn from val too, so no
    label is lost.
    """
    result = dict(targets)
    for name, target in targets.items():
        others = [other for other in targets.values() if other is not target]
        splits = target.splits()
        is_moved = (splits == "train") & mask_held_out(target, others, scanner)
        splits[is_moved] = "val"
        if is_moved.any() and np.sum(splits == "train") > 1:
            note = f"No network is tuned on {is_moved.sum():,} that another target holds out."
            table = with_column(target.table, "split", pa.array(splits.tolist()))
            result[name] = replace(target, table=table, notes=(*target.notes, note))
    return result


def no_source_left(source: Samples) -> InputError:
    return InputError(
        f"{source.root}: a target is scored on all of its images or their groups, so none is left "
        "to train on. Give another source or, if the groups are wrong, add :group=none to its path."
    )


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
    samples: Samples,
    splits: np.ndarray,
    shares: Mapping[str, float],
    seed: int,
    for_tuning: bool = False,
) -> list[str]:
    """Draw each missing split out of the training rows of `splits`, in place. Return notes."""
    notes = []
    for name, share in shares.items():
        if name in splits:
            continue
        train = np.flatnonzero(splits == "train")
        strata = strata_of(samples)[train]
        by_row = _limit_share(strata, share, _HELD_OUT_A_CLASS) if for_tuning else share
        table = samples.table.select(set(samples.table.column_names) & _DRAWN_BY)
        chosen = stable_choice(table.take(train), strata, name, by_row, seed)
        splits[train[chosen]] = name
        percent = 100 * np.mean(by_row)
        notes.append(f"Its {name} split is drawn: about {percent:.2g}% of the training images.")
    return notes


def _limit_share(strata: np.ndarray, share: float, per_class: int) -> np.ndarray:
    """Return each row's chance to be held out: less than `share` in a large set's large classes."""
    _, classes, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    count = np.clip(len(strata) / 10, LEAST_HELD_OUT, MOST_HELD_OUT)
    return np.maximum(count / len(strata), per_class / sizes[classes]).clip(max=share)


def _with_splits(
    samples: Samples, splits: np.ndarray, notes: list[str], needs_val: bool = True
) -> Samples:
    root = samples.root
    table, labels = samples.table, samples.table.select(["labels"])
    if len(samples.classes) < 2:
        raise InputError(
            f"{root}: two classes are needed, and it has {some(samples.classes) or 'none'}. "
            "Point at the folder that holds the class folders."
        )
    trained = set(single_labels(labels.filter(splits == "train")).tolist())
    untrained = [name for index, name in enumerate(samples.classes) if index not in trained]
    if untrained and samples.task == "single-label":
        raise InputError(
            f"{root}: no training images for {some(untrained)}. Classes are matched by name: "
            "spell each the same in every split, or remove it."
        )
    if needs_val and "val" not in splits:
        raise InputError(
            f"{root}: too few images to hold some out. Give each class at least 3 that are "
            "neither copies of each other nor in one group."
        )
    for split in sorted(set(splits.tolist())):
        if not len(single_labels(labels.filter(splits == split))):
            raise InputError(f"{root}: no {split} image has a label. Label or remove that split.")
    table = with_column(table, "split", pa.array(splits.tolist()))
    return replace(samples, table=table, notes=(*samples.notes, *notes))
