"""Reading a folder of image files by the rule of precedence in docs/data.md.

Classes come from the first of: the options, a main manifest, class folders, any other table.
Splits come from the first of: the tables that give the classes, the folders, other tables.
A later source only fills in what the earlier ones leave out.
"""

import re
from collections.abc import Sequence

from univ_ray.data.layouts import columns
from univ_ray.data.layouts.annotations import read_imagenet_labels
from univ_ray.data.layouts.columns import choose_labels, has_named_labels, recurs
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.folders import FolderReading, read_folders
from univ_ray.data.layouts.group_columns import add_groups, is_id_header
from univ_ray.data.layouts.manifest import (
    Manifest,
    NoImages,
    open_manifests,
    read_manifests,
    table_choices,
)
from univ_ray.data.layouts.table_files import find_manifests, has_usual_name
from univ_ray.data.layouts.tree import TABLE_NAME, Tree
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

_CLASS_IN_NAME = r"^(.*?[^-_. \d])[-_. ]*\d+$"  # as in cat.12.jpg
_MOST_FAULTS_SHOWN = 3
_MAIN, _NAMED_COLUMN, _OTHER, _DOUBTFUL = range(4)  # the ranks of tables that give labels


def read_folder(tree: Tree) -> Listing:
    finder = Finder(tree)
    folders = read_folders(tree, finder.masks)
    tables, faults = _open_tables(finder)
    faults = _choose_labels(tables, folders) + faults
    labelling = _keep_highest_ranks([table for table in tables if table.label_columns])

    used = _join_splits(labelling) if _outrank_folders(labelling, folders) else []
    if used:
        listing = read_manifests(used)
        _add_splits_from_folders(listing, folders)
        unused = [table.name for table in tables if table.label_columns and table not in used]
        listing.warnings += [f"The labels in {n!r} are not used; see table=." for n in unused[:3]]
    elif faults and (folders.refusal or not folders.labels):
        raise faults[0]
    else:
        listing = _read_class_folders(tree, folders, labelling)
    if not listing.has_splits():
        _add_splits_from_lists(listing, [table for table in tables if table not in used])
    add_groups(listing, tables)

    if len(faults) > _MOST_FAULTS_SHOWN:  # as where each class has a file of boxes
        count = f"{len(faults):,} tables give no clear labels"
        listing.warnings.append(f"{count}. To read one of them, name it with table=.")
    else:
        listing.warnings += [f"A table gives no labels. {fault}" for fault in faults]
    listed = {sample.id for sample in listing.samples} | {entry.path for entry in listing.skipped}
    listing.skipped += [Skipped(p, why) for p, why in folders.left_out.items() if p not in listed]
    return listing


def read_manifest_file(tree: Tree, path: str, labelled: bool) -> Listing:
    """Read the one table or workbook that was named, without a look at the other files."""
    tables = open_manifests(Finder(tree), path)
    faults = [fault for table in tables if labelled and (fault := choose_labels(table))]
    if len(faults) == len(tables):
        raise faults[0]
    tables = [table for table in tables if table.label_columns or not labelled]
    listing = read_manifests(tables)
    _add_splits_from_folders(listing, FolderReading())
    add_groups(listing, tables)
    return listing


def _open_tables(finder: Finder) -> tuple[list[Manifest], list[InputError]]:
    """Open the tables that name images. A fault in one that may not matter is returned."""
    tree = finder.tree
    chosen = tree.options.listed("table")
    paths = [] if chosen == [NONE] else chosen or find_manifests(finder)
    tree.explained.update(tree.find(TABLE_NAME) if chosen == [NONE] else paths)
    tables, faults = [], []
    for path in paths:
        try:
            tables += open_manifests(finder, path, paths)
        except InputError as fault:
            is_absent_split = isinstance(fault, NoImages) and split_of_file(path) in ("val", "test")
            is_needed = has_usual_name(path) and "levels" not in tree.options.values
            if chosen or (is_needed and not is_absent_split):
                raise
            faults.append(fault)
    return tables, faults


def _choose_labels(tables: Sequence[Manifest], folders: FolderReading) -> list[InputError]:
    """Set each table's `label_columns`, if it has any. Return the choices that were not clear."""
    classes = set(folders.labels.values())
    training_headers: set[str] = set()
    faults: list[InputError] = []
    for table in sorted(tables, key=lambda table: table.is_held_out):
        given = table.options.values
        is_overruled = classes and given.keys() & {"levels", "pattern"} and "table" not in given
        if is_overruled or not all(map(table.find, table.list_wanted_labels())):
            continue
        if isinstance(fault := choose_labels(table, classes), columns.UnclearLabels):
            if "table" in given:
                raise fault
            faults.append(fault)
        elif fault or not _holds_labels(table, folders, classes, training_headers):
            table.label_columns = []
        elif not table.is_held_out:
            training_headers.add(table.label_columns[0].name)
    return faults


def _holds_labels(
    table: Manifest, folders: FolderReading, classes: set[str], training_headers: set[str]
) -> bool:
    """Tell labels from row numbers, ids, checksums, a list of classes, or a placeholder."""
    column, *others = table.label_columns
    if others:
        return True
    texts, values, is_named = column.texts, set(column.texts), has_named_labels(table)
    if not column.name and columns.counts_rows(texts) and texts[0] == "1" and values - classes:
        return False
    if classes and not (is_named or folders.refusal) and is_id_header(column.name):
        pairs = set(zip(texts, map(folders.labels.get, table.ids), strict=True))
        if len(pairs) < 1.5 * len(values):  # Ids such as `lesion_id` only divide the classes.
            return False
    # In ImageNet's solutions, the numbers of a box follow the class.
    are_classes = any(text in classes or text.partition(" ")[0] in classes for text in values)
    if table.is_held_out:
        is_placeholder = len(values) == 1 and len(texts) > 5
        as_in_training = column.name in training_headers or not (classes or training_headers)
        as_in_training &= bool(folders.refusal) or not classes
        is_label = table.labels_are_stated or is_named or are_classes or as_in_training
        return is_label and not is_placeholder
    if _rank(table) == _MAIN:
        return True
    is_class_list = len(values) == len(texts) and all(map(str.isdecimal, table.names))
    if is_class_list and len(texts) != len(table.finder.tree.images):
        return False
    repeats = recurs(texts) if classes else len(values) < len(texts) or table.labels_are_stated
    return is_named or are_classes or repeats


def _rank(table: Manifest) -> int:
    if table.options["table"] or table.options["label"]:
        return _MAIN
    if columns.has_doubtful_labels(table):
        return _DOUBTFUL
    return _MAIN if table.is_main else _NAMED_COLUMN if has_named_labels(table) else _OTHER


def _keep_highest_ranks(tables: list[Manifest]) -> list[Manifest]:
    """Drop each table that labels images which a table of a higher rank labels."""
    kept: list[Manifest] = []
    for rank in sorted(set(map(_rank, tables))):
        labelled = {path for table in kept for path in table.ids}
        kept += [t for t in tables if _rank(t) == rank and labelled.isdisjoint(t.ids)]
    return [table for table in tables if table in kept]


def _outrank_folders(tables: list[Manifest], folders: FolderReading) -> bool:
    """Return whether the tables give the classes: one is main, or the folders are no classes."""
    if not folders.labels:
        return bool(tables)
    training = [table for table in tables if not table.is_held_out]
    paths = {path for table in training for path in table.ids}
    names = {folders.labels[path] for path in paths if path in folders.labels}
    are_storage = bool(names) and all(map(STORAGE.fullmatch, names))
    is_one_folder = len(names) == 1 and len(paths) > 0.75 * len(folders.labels)
    needed_rank = _NAMED_COLUMN if folders.refusal else _MAIN
    return are_storage or is_one_folder or any(_rank(table) <= needed_rank for table in training)


def _join_splits(tables: list[Manifest]) -> list[Manifest]:
    """Prefer a table for each split to one for the whole set. A lone test table adds to that."""
    parts = _drop_trainval([table for table in tables if table.named_split != UNSPLIT])
    if any(table.named_split == "train" for table in parts):
        return parts
    wholes = [table for table in tables if table.named_split == UNSPLIT]
    listed = {path for table in wholes for path in table.ids}
    parts = [table for table in parts if listed.isdisjoint(table.ids)]
    if parts:
        for table in wholes:
            table.splits = ["train" if split == UNSPLIT else split for split in table.splits]
    return [*wholes, *parts]


def _drop_trainval(tables: list[Manifest]) -> list[Manifest]:
    """Leave `trainval` out, where train and val are there too."""
    parts = [table for table in tables if not re.search("(?i)train.?val", table.name)]
    return parts if {"train", "val"} <= {s for table in parts for s in table.splits} else tables


def _read_class_folders(tree: Tree, folders: FolderReading, tables: list[Manifest]) -> Listing:
    options = tree.options
    if options["label"] and not tables:
        raise InputError(f"{tree.root}: no table of its images has a column {options['label']!r}.")
    how = "from its files' names" if options["pattern"] else "from its class folders"
    listing = Listing(how, notes=folders.notes, warnings=folders.warnings)
    labels = dict(folders.labels)
    # A table may write 7 for the folder 00007. Caffe's lists count the folders in sorted order.
    classes = sorted(set(labels.values()))
    aliases = {str(int(name)): name for name in classes if name.isdecimal()}
    aliases = aliases or {str(index): name for index, name in enumerate(classes)}
    aliases |= {name: name for name in classes}
    for table in sorted(tables, key=lambda table: table.is_held_out):
        if added := _read_beside_folders(table, folders, aliases):
            labels |= added
            listing.how += f", and {table.name!r}"
    if folders.refusal:
        raise folders.refusal
    training = [path for path, split in folders.splits.items() if split in ("train", UNSPLIT)]
    if tree.images and not any(path in labels for path in training or folders.splits):
        raise _refuse_unlabelled(tree, training or tree.images)
    flat_val = [p for p, split in folders.splits.items() if split == "val" and p not in labels]
    labels |= read_imagenet_labels(tree, sorted(flat_val))
    for path, split in folders.splits.items():
        if path in labels:
            group = folders.groups.get(path, "")
            sample = Sample(path, tree.files[path], [labels[path]], split, group=group)
            listing.samples.append(sample)
        else:
            listing.skipped.append(Skipped(path, "it has no class"))
    return listing


def _refuse_unlabelled(tree: Tree, images: list[str]) -> InputError:
    prefixes = [match[1] for path in images if (match := re.match(_CLASS_IN_NAME, stem(path)))]
    remedy = "Put them in one folder per class, add a manifest, or give pattern= (docs/data.md)."
    if recurs(prefixes) and not all(map(split_within, prefixes)):
        lines = tree.options.choices([f"pattern={_CLASS_IN_NAME}"])
        remedy = f"Their names begin with {some(sorted(set(prefixes)))}. {lines}"
    return InputError(
        f"{tree.root}: {len(images):,} images, such as {images[0]!r}, are not in class folders, "
        f"and no table labels them. {remedy}"
    )


def _read_beside_folders(
    table: Manifest, folders: FolderReading, aliases: dict[str, str]
) -> dict[str, str]:
    """Check a table against the class folders, and return its labels for images outside them.

    `aliases` maps labels to class folders, and gains the pairs that this table shows.
    """
    rows = zip(table.lines, table.ids, columns.read_labels(table).rows, strict=True)
    labelled = [(line, path, ";".join(names)) for line, path, names in rows if names]
    pairs = {(folders.labels[path], label) for _, path, label in labelled if path in folders.labels}
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        may_be_shards = all(re.fullmatch(r"[\da-f]{1,5}", name) for name, _ in pairs)
        if has_named_labels(table) or table.has_plain_name or folders.refusal or may_be_shards:
            lines = table.options.choices([f"table={table.path}", f"table={NONE}"])
            raise InputError(
                f"{table.finder.tree.root}: its folders and {columns.describe_labels(table)} of "
                f"{table.name!r} give different classes. {lines}"
            )
        folders.warnings.append(
            f"Its folders give the classes, and not {table.name!r}; table= would choose it."
        )
        return {}
    aliases |= {label: folder for folder, label in pairs}
    added = {}
    for line, path, label in labelled:
        if path in folders.splits and path not in folders.labels:
            if label not in aliases:
                raise InputError(
                    f"{table.file}, line {line}: {label!r} is not a class folder of the "
                    f"training split. Correct the line, or ignore the folders: table={table.path}"
                )
            added[path] = aliases[label]
    return added


def _add_splits_from_folders(listing: Listing, folders: FolderReading) -> None:
    """Where the tables give no splits, take those of the folders, if all images lie in one."""
    if listing.has_splits():
        return

    def find_split(sample: Sample) -> str:
        if folders.splits and not folders.refusal:
            return folders.splits.get(sample.id, UNSPLIT)
        names = (name for name in reversed(sample.id.split("/")[:-1]) if name not in sample.labels)
        return next(filter(None, map(split_within, names)), UNSPLIT)

    splits = list(map(find_split, listing.samples))
    if UNSPLIT not in splits and "train" in splits and len(set(splits)) > 1:
        listing.set_splits(splits)
        listing.how += ", and splits from its folders"


def _add_splits_from_lists(listing: Listing, tables: list[Manifest]) -> None:
    """Take the splits of tables that do not give the classes, such as `meta/train.txt`."""
    lists = _drop_trainval([table for table in tables if UNSPLIT not in table.splits])
    names = some((table.name for table in lists), 3)
    pairs = {pair for table in lists for pair in zip(table.ids, table.splits, strict=True)}
    splits = dict(pairs)
    if len(splits) < len(pairs):
        listing.warnings.append(
            f"Its lists {names} put images in several splits, so they are passed over; "
            f"{table_choices(lists)[0]} would choose among them."
        )
        return
    if all(splits.get(sample.id, "train") == "train" for sample in listing.samples):
        return
    unlisted = None if "train" in splits.values() else "train"
    if not unlisted and 2 * len(splits) < len(listing.samples):
        warning = f"Its lists {names} name only {len(splits):,} images, and "
        if not lists[0].options["table"] and any(table.named_split == UNSPLIT for table in lists):
            listing.warnings.append(warning + "are passed over; table= would choose them.")
            return
        listing.warnings.append(warning + "the others are left out.")
    samples, listing.samples = listing.samples, []
    for sample in samples:
        if split := splits.get(sample.id, unlisted):
            listing.samples.append(sample._replace(split=split))
        else:
            listing.skipped.append(Skipped(sample.id, "no list of a split names it"))
    listing.how += f", with splits from {names}"
