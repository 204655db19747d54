"""What each of a folder's manifests says, beside what its folders do."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.columns import (
    LABEL_COLUMNS,
    LabelColumns,
    NoLabelColumn,
    counts_rows,
    is_subject,
    recurs,
)
from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.folders import Placement
from univ_ray.data.layouts.labels import cell_text
from univ_ray.data.layouts.manifest import Manifest
from univ_ray.data.layouts.sniffing import is_named_for_labels, tables_naming_images
from univ_ray.data.layouts.table_files import TABLE_NAME
from univ_ray.data.layouts.words import STORAGE
from univ_ray.data.options import NONE
from univ_ray.data.samples import UNSPLIT, split_within, stem
from univ_ray.data.tables import column_name
from univ_ray.errors import InputError

# It rules over the folders; labels images that have no class folder; repeats the folders; may or
# may not overrule them; tells of something else; or lists images without labels.
Role = Literal["rules", "completes", "agrees", "rivals", "differs", "lists"]
HELD_OUT = frozenset({"val", "test"})
_GLUED = re.compile("(train|val|test)(list|set|data|images|files)", re.IGNORECASE)


@dataclass(frozen=True)
class Judged:
    manifest: Manifest
    role: Role
    columns: LabelColumns | None = None


def judged_tables(finder: Finder, folders: Placement, warnings: list[str]) -> list[Judged]:
    """Read and judge the tables. A fault in one that nothing depends on becomes a warning."""
    tree = finder.tree
    chosen = tree.options.listed("table")
    if chosen == [NONE] or (tree.options["levels"] and folders.labels and not chosen):
        tree.explained.update(tree.find(TABLE_NAME))
        return []
    found = []
    faults = []
    paths = chosen or tables_naming_images(finder)
    glued = _glued_splits(paths)
    for path in paths:
        tree.explained.add(path)
        try:
            found.append(_judged(Manifest(finder, path, glued.get(path)), folders, bool(chosen)))
        except InputError as fault:
            if chosen or (is_named_for_labels(path) and not isinstance(fault, NoLabelColumn)):
                raise
            faults.append(fault)
    found = found if chosen else _without_asides(found)
    found = list(_consistent(found, folders, warnings))
    labelling = (one.manifest for one in found if one.role in ("rules", "completes"))
    is_labelled = any(not HELD_OUT.issuperset(one.splits) for one in labelling)
    if faults and not is_labelled and _are_storage(set(folders.labels.values())):
        raise faults[0]
    warnings += [f"A table is passed over. {fault}" for fault in faults[:3]]
    return found


def _without_asides(tables: list[Judged]) -> list[Judged]:
    """Let JSON that only pairs images with something give way to a table that labels them."""

    def is_aside(one: Judged) -> bool:
        is_nameless = one.columns and one.columns.columns[0].name in ("", "value")
        return one.manifest.path.endswith(".json") and bool(is_nameless) and one.role != "agrees"

    has_labels = any(one.role in ("rules", "completes") and not is_aside(one) for one in tables)
    return [replace(one, role="differs") if has_labels and is_aside(one) else one for one in tables]


def _consistent(tables: list[Judged], folders: Placement, warnings: list[str]) -> Iterator[Judged]:
    """Hold the tables of held-out images to the training table's column. Theirs may be withheld."""
    held_out = [one for one in tables if HELD_OUT.issuperset(one.manifest.splits)]
    leading = (one for one in tables if one not in held_out and one.role in ("rules", "completes"))
    names = {one.columns.columns[0].name for one in leading if one.columns}
    for one in tables:
        if one in held_out and not one.columns:  # A few rows cannot show that they hold classes.
            one = _judged(one.manifest, folders, False, names - {""})
        if one.columns and one.role != "agrees" and HELD_OUT.issuperset(one.manifest.splits):
            (name, cells), *others = one.columns.columns
            is_placeholder = not others and len(cells) > 5 and len(set(map(str, cells))) == 1
            if is_placeholder and cell_text(cells[0]):
                warnings.append(
                    f"Its table {one.manifest.path!r} is passed over: it has one label."
                )
            if is_placeholder or (names and not one.columns.is_stated and name not in names):
                one = Judged(one.manifest, "lists")
        yield one


def _judged(
    manifest: Manifest, folders: Placement, is_chosen: bool, label_names: Container[str] = ()
) -> Judged:
    classes = set(folders.labels.values())
    if manifest.options["label"] and not manifest.has_stated_labels:
        return Judged(manifest, "lists")
    has_splits = UNSPLIT not in manifest.splits
    if has_splits and not is_named_for_labels(manifest.path):
        _ = manifest.files  # If they are missing, that is a fault of this table, and not of all.
    if not (is_chosen or has_splits) and _is_class_map(manifest):
        return Judged(manifest, "lists")
    try:
        columns = manifest.label_columns(classes)
    except NoLabelColumn as error:
        own = {folders.labels[one.path] for one in manifest.files if one.path in folders.labels}
        if error.candidates and (is_chosen or _are_storage(own)):
            raise
        return Judged(manifest, "differs" if any(error.candidates) else "lists")

    (header, cells), *others = columns.columns
    texts = set(map(cell_text, cells))
    is_plainly_named = stem(manifest.path).casefold() in ("manifest", "labels", "annotations")
    is_named = is_subject(header) or header in label_names or (columns.is_stated and bool(header))
    # In ImageNet's solutions, the numbers of a box follow the class.
    holds_classes = any(text in classes or text.partition(" ")[0] in classes for text in texts)
    repeats = recurs(cells) or (not classes and len(texts) < len(cells))
    is_plausible = columns.is_stated or is_plainly_named or is_named or holds_classes or repeats
    is_numbering = not header and counts_rows(cells, [1]) and not texts <= classes
    if not others and (is_numbering or not is_plausible):
        return Judged(manifest, "lists")

    is_usual = (columns.is_stated or is_plainly_named) and _lies_as_usual(manifest)
    if is_chosen or manifest.has_stated_labels or is_usual:
        return Judged(manifest, "rules", columns)
    role = _beside_folders(manifest, folders, is_named)
    if role == "completes" and header and not (is_named or holds_classes or _are_storage(classes)):
        return Judged(manifest, "lists")  # A test table's only column need not be its labels.
    return Judged(manifest, role, columns)


def _is_class_map(manifest: Manifest) -> bool:
    """Say whether it names classes by their numbers, which images may happen to be called too."""
    rows = len(manifest.names)
    if not all(map(str.isdecimal, manifest.names)) or rows == len(manifest.finder.tree.images):
        return False
    distinct = {c.name: len({*map(str, c.cells)}) == rows for c in manifest.rest}
    labelling = [
        name for name in distinct if is_subject(name) or column_name(name) in LABEL_COLUMNS
    ]
    naming = labelling or [name for name in distinct if column_name(name) == "name"] or distinct
    return bool(naming) and all(distinct[name] for name in naming)


def _glued_splits(paths: Sequence[str]) -> dict[str, str]:
    """Give the splits of tables such as `trainlist01.txt`, where another one names its opposite."""
    named = ((path, _GLUED.match(stem(path))) for path in paths)
    splits = {path: found[1].lower() for path, found in named if found}
    return splits if "train" in splits.values() and len({*splits.values()}) > 1 else {}


def _lies_as_usual(manifest: Manifest) -> bool:
    """Say whether it has a manifest's usual name, and whole paths from a usual folder."""
    if not (is_image_name(manifest.names[0]) and is_named_for_labels(manifest.path)):
        return False
    return manifest.finder.tree.holder(manifest.names, manifest.usual_folders) is not None


def _beside_folders(manifest: Manifest, folders: Placement, is_named: bool) -> Role:
    """Compare a table's labels with the classes that the folders give the same images."""
    rows = zip(manifest.files, manifest.labels(set(folders.labels.values())).rows, strict=True)
    foldered = ((file.path, row) for file, row in rows if row and file.path in folders.labels)
    pairs = {(folders.labels[path], tuple(row)) for path, row in foldered}
    own = {folder for folder, _ in pairs}
    if not pairs:
        return "completes"
    if _are_storage(own) or (len(own) == 1 and split_within(*own)):
        return "rules"
    if len(pairs) == len(own) == len({label for _, label in pairs}):
        return "agrees"
    are_numbered = all(re.fullmatch(r"[\da-f]{1,5}", folder) for folder in own)
    return "rivals" if is_named or are_numbered or folders.doubt else "differs"


def _are_storage(folders: Iterable[str]) -> bool:
    return all(map(STORAGE.fullmatch, folders))
