"""A folder of image files: settling what its folders and its tables say, into one reading."""

import re
from collections.abc import Sequence

from univ_ray.data.layouts.columns import recurs
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.folders import Placement, placed
from univ_ray.data.layouts.imagenet import labels_by_position
from univ_ray.data.layouts.manifest import Manifest, read_manifests, table_choices
from univ_ray.data.layouts.tables_within import HELD_OUT, Judged, judged_tables
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.layouts.words import STORAGE
from univ_ray.data.options import NONE
from univ_ray.data.samples import (
    UNSPLIT,
    Listing,
    Sample,
    Skipped,
    split_of_file,
    split_within,
    stem,
)
from univ_ray.errors import InputError, some

_NAMED = r"^(.*?[^-_. \d])[-_. ]*\d+$"  # as in cat.12.jpg


def read_loose(tree: Tree) -> Listing:
    folders = placed(tree)
    warnings: list[str] = []
    tables = judged_tables(Finder(tree), folders, warnings)
    if ruling := _ruling(tables, folders):
        listing = read_manifests(ruling)
        _split_by_paths(listing, folders)
        passed = [t.manifest.path for t in tables if t.columns and t.manifest not in ruling]
        warnings += [
            f"Its table {path!r} is passed over; table= would choose it." for path in passed[:3]
        ]
    else:
        listing = _from_folders(tree, folders, tables)
    listing.warnings += warnings
    lists = [one.manifest for one in tables if one.role in ("lists", "agrees")]
    _complete(listing, lists, is_chosen=bool(tree.options["table"]))
    listed = {sample.id for sample in listing.samples} | {one.path for one in listing.skipped}
    unlisted = ((path, why) for path, why in folders.reasons.items() if path not in listed)
    listing.skipped += [Skipped(*pair) for pair in unlisted]
    return listing


def read_alone(tree: Tree, table: str, labelled: bool) -> Listing:
    """Read the one table that was named, without a look at the other files."""
    listing = read_manifests([Manifest(Finder(tree), table)], labelled)
    _split_by_paths(listing, Placement())
    return listing


def _ruling(tables: Sequence[Judged], folders: Placement) -> list[Manifest]:
    """Choose the tables that give the training images their classes, if the folders do not."""
    leading = [
        one
        for one in tables
        if one.role == "rules" or (one.role == "completes" and not folders.labels)
    ]
    if not any(set(one.manifest.splits) - HELD_OUT for one in leading) and folders.labels:
        return []
    every = [one.manifest for one in tables if one.role in ("rules", "completes")]
    if any(one.role == "rules" for one in tables):  # Their images need no second opinion.
        ruled = {f.path for one in tables if one.role == "rules" for f in one.manifest.files}
        rules = [one.manifest for one in tables if one.role == "rules"]
        every = [m for m in every if m in rules or ruled.isdisjoint(f.path for f in m.files)]
    by_split = _without_unions([one for one in every if split_of_file(one.path) != UNSPLIT])
    if "train" in (split_of_file(one.path) for one in by_split):
        return by_split
    whole = [one for one in every if one not in by_split]
    listed = {file.path for one in whole for file in one.files}
    held_out = [one for one in by_split if listed.isdisjoint(file.path for file in one.files)]
    for one in whole if held_out else ():
        one.splits = ["train" if split == UNSPLIT else split for split in one.splits]
    return [*whole, *held_out]


def _without_unions(manifests: list[Manifest]) -> list[Manifest]:
    """Leave `trainval` out, where train and val are there too."""
    parts = [one for one in manifests if not re.search("train.?val", one.path, re.IGNORECASE)]
    return parts if {"train", "val"} <= {s for one in parts for s in one.splits} else manifests


def _from_folders(tree: Tree, folders: Placement, tables: Sequence[Judged]) -> Listing:
    options = tree.options
    for one in tables:
        if one.role == "rivals":
            lines = options.choices([f"table={one.manifest.path}", f"table={NONE}"])
            raise InputError(
                f"{tree.root}: its folders and {one.columns} of {one.manifest.path!r} give "
                f"different classes. {lines}"
            )
    if options["label"]:
        raise InputError(f"{tree.root}: no table of its images has a column {options['label']!r}.")
    if folders.doubt:
        raise folders.doubt
    if tree.images and not folders.labels:
        begun = [found[1] for path in tree.images if (found := re.match(_NAMED, stem(path)))]
        if recurs(begun):
            raise InputError(
                f"{tree.root}: its images are not in class folders, but their names begin with "
                f"{some(sorted(set(begun)))}. {options.choices([f'pattern={_NAMED}'])}"
            )
        raise InputError(
            f"{tree.root}: its {len(tree.images):,} images are not in class folders, and no table "
            "labels them. Put them in one folder per class, or add a manifest. If their names "
            "hold the classes, give pattern= (docs/data.md)."
        )
    classes = sorted(set(folders.labels.values()))
    labels = dict(folders.labels)
    how = "from its files' names" if options["pattern"] else "from its class folders"
    for one in tables:
        if one.role in ("rules", "completes") and (
            more := _flat_labels(one.manifest, folders, classes)
        ):
            labels |= more
            how += f", and {one.manifest.path!r}"
    unlabelled = sorted(
        p for p, split in folders.splits.items() if split == "val" and p not in labels
    )
    labels |= labels_by_position(tree, unlabelled) if unlabelled else {}

    listing = Listing(how, notes=list(folders.notes), warnings=list(folders.warnings))
    for path, split in folders.splits.items():
        if path in labels:
            group = folders.groups.get(path, "")
            listing.samples.append(
                Sample(path, tree.files[path], [labels[path]], split, group=group)
            )
        else:
            listing.skipped.append(Skipped(path, "it has no class"))
    for path in [one.manifest.path for one in tables if one.role == "differs"][:3]:
        listing.warnings.append(
            f"Its folders give the classes, and not {path!r}; table= would choose it."
        )
    if classes and all(map(STORAGE.fullmatch, classes)):
        listing.warnings.append(
            f"Its folders {some(classes)} are read as classes, but look like storage."
        )
    return listing


def _flat_labels(manifest: Manifest, folders: Placement, classes: list[str]) -> dict[str, str]:
    """Read the classes of the images that are in a split's folder, but in no class's."""
    known = set(classes)
    by_index = not any(name.isdecimal() for name in classes)
    by_number = {str(int(name)): name for name in classes if name.isdecimal()}  # 7 for 00007
    found = {}
    rows = zip(manifest.table.lines, manifest.files, manifest.labels(known).rows, strict=True)
    for line, file, names in rows:
        if not names or file.path in folders.labels or file.path not in folders.splits:
            continue
        label = names[0] if len(names) == 1 else ";".join(names)
        label = by_number.get(label, label)
        # Caffe's lists count the class folders in sorted order.
        if by_index and label.isdecimal() and int(label) < len(classes):
            label = classes[int(label)]
        if label not in known:
            raise InputError(
                f"{manifest.table.file}, line {line}: {label!r} is not a class folder of the "
                "training split. Correct the line, or add the class."
            )
        found[file.path] = label
    return found


def _split_by_paths(listing: Listing, folders: Placement) -> None:
    """Where a table gives no splits, take those of the folders in which all its images lie."""
    if any(sample.split != UNSPLIT for sample in listing.samples):
        return

    def split_of(sample: Sample) -> str:
        if folders.splits:
            return folders.splits.get(sample.id, UNSPLIT)
        names = (name for name in reversed(sample.id.split("/")[:-1]) if name not in sample.labels)
        return next(filter(None, map(split_within, names)), UNSPLIT)

    splits = list(map(split_of, listing.samples))
    if UNSPLIT not in splits and "train" in splits and len(set(splits)) > 1:
        listing.samples = [
            one._replace(split=s) for one, s in zip(listing.samples, splits, strict=True)
        ]
        listing.how += ", and splits from its folders"


def _complete(listing: Listing, lists: list[Manifest], is_chosen: bool) -> None:
    """Add the groups and, if there are none so far, the splits that other tables give."""
    grouping = (zip(one.files, one.groups, strict=True) for one in lists if any(one.groups))
    if groups := {file.path: group for pairs in grouping for file, group in pairs}:
        listing.samples = [
            s._replace(group=s.group or groups.get(s.id, "")) for s in listing.samples
        ]
    if any(sample.split != UNSPLIT for sample in listing.samples):
        return
    lists = _without_unions([one for one in lists if UNSPLIT not in one.splits])
    splits: dict[str, str] = {}
    for one in lists:
        for file, split in zip(one.files, one.splits, strict=True):
            if splits.setdefault(file.path, split) != split:
                listing.warnings.append(
                    f"Its lists {some(one.path for one in lists)} put images in several splits, so "
                    f"they are passed over; {table_choices(lists)[0]} would choose among them."
                )
                return
    if not HELD_OUT.intersection(splits.values()):
        return
    rest = None if "train" in splits.values() else "train"
    names = some((one.path for one in lists), 3)
    if not rest and 2 * len(splits) < len(listing.samples):
        is_meant = is_chosen or all(split_of_file(one.path) != UNSPLIT for one in lists)
        fate = (
            "the others are left out" if is_meant else "are passed over; table= would choose them"
        )
        listing.warnings.append(f"Its lists {names} name only {len(splits):,} images, and {fate}.")
        if not is_meant:
            return
    every, listing.samples = listing.samples, []
    for sample in every:
        if own := splits.get(sample.id, rest):
            listing.samples.append(sample._replace(split=own))
        else:
            listing.skipped.append(Skipped(sample.id, "no list of a split names it"))
    listing.how += f", with splits from {names}"
