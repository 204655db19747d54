"""The tables in a folder that name its images, and what each says beside the folders."""

import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Literal

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.columns import (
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
from univ_ray.data.layouts.parquet_files import open_parquet
from univ_ray.data.layouts.table_files import SUFFIX, TABLE_NAME
from univ_ray.data.layouts.words import GUESSES, PROSE, STORAGE
from univ_ray.data.options import NONE
from univ_ray.data.samples import split_within, stem
from univ_ray.errors import InputError

# It rules over the folders; labels images that have no class folder; repeats the folders; may or
# may not overrule them; tells of something else; or lists images without labels.
Role = Literal["rules", "completes", "agrees", "rivals", "differs", "lists"]
HELD_OUT = frozenset({"val", "test"})
_HEAD_BYTES = 2**16
_MOST_TABLES = 2000
_TABLE_WORDS = {"manifest", "metadata", "labels", "data"}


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
    for path in chosen or _candidates(finder):
        tree.explained.add(path)
        try:
            found.append(_judged(Manifest(finder, path), folders, bool(chosen)))
        except InputError as fault:
            if chosen or (_is_named_for_labels(path) and not isinstance(fault, NoLabelColumn)):
                raise
            faults.append(fault)
    found = list(_consistent(found, folders, warnings))
    is_labelled = any(one.role in ("rules", "completes") for one in found)
    if faults and not is_labelled and all(map(STORAGE.fullmatch, set(folders.labels.values()))):
        raise faults[0]
    warnings += [f"A table is passed over. {fault}" for fault in faults[:3]]
    return found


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


def _candidates(finder: Finder) -> list[str]:
    tree = finder.tree
    stems = set(map(stem, tree.images))  # Each image may have a file of its own.
    paths = [path for path in tree.find(TABLE_NAME) if stem(path) not in stems]
    tree.explained.update(path for path in paths if GUESSES.fullmatch(stem(path)))
    paths = [
        path for path in paths if path not in tree.explained and not PROSE.fullmatch(stem(path))
    ]
    nearest = sorted(paths, key=lambda path: path.count("/"))[:_MOST_TABLES]
    return [path for path in sorted(nearest) if _names_images(finder, path)]


def _names_images(finder: Finder, path: str) -> bool:
    """Look at a file's start, in any encoding: do most of its lines name an image each?"""
    file = finder.tree.root / path
    if path.lower().endswith(".parquet"):
        first = next(open_parquet(file).iter_batches(50), None)
        lines = list(map(str, first.to_pylist() if first else []))
    else:
        with file.open() as stream:
            text = stream.read(_HEAD_BYTES).decode(errors="ignore").replace("\0", "")
        lines = [line for line in text.splitlines()[:200] if line.strip()]
        if path.lower().endswith((".json", ".jsonl", ".ndjson")):
            strings = set(
                re.findall(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"', text)
            )
            return sum(finder.names_image(json.loads(string)) for string in strings) > 1
    named: set[str] = set()
    naming = 0
    for line in lines:
        with_suffix = re.findall(rf"[^,;|\t\"]+?(?:{SUFFIX})\b", line, re.IGNORECASE)
        cells = with_suffix or [*re.split("[,;|\t\"']", line), *line.split()]
        cells += [re.split("[ ']", cell)[-1] for cell in cells]
        own = set(filter(finder.names_image, map(str.strip, cells)))
        if with_suffix and _is_named_for_labels(path):  # Its images may be missing.
            own.add(line)
        named |= own
        naming += bool(own)
    return 2 * naming >= max(1, len(lines) - 3) and 10 * len(named) >= naming


def _is_named_for_labels(path: str) -> bool:
    name = stem(path).casefold()
    has_word = _TABLE_WORDS.intersection(re.findall("[a-z]+", name)) or split_within(name)
    return (
        path.count("/") <= 1
        and bool(has_word or name == "annotations")
        and not path.endswith(".json")
    )


def _judged(
    manifest: Manifest, folders: Placement, is_chosen: bool, label_names: Container[str] = ()
) -> Judged:
    classes = set(folders.labels.values())
    if manifest.options["label"] and not manifest.has_stated_labels:
        return Judged(manifest, "lists")
    try:
        columns = manifest.label_columns(classes)
    except NoLabelColumn as error:
        paths = [file.path for file in manifest.files]
        own = {folders.labels[path] for path in paths if path in folders.labels}
        if error.candidates and (is_chosen or all(map(STORAGE.fullmatch, own))):
            raise
        return Judged(manifest, "differs" if any(error.candidates) else "lists")
    first, *others = columns.columns
    is_named = is_subject(first.name) or first.name in label_names
    is_numbering = counts_rows(first.cells, [1]) and not set(map(cell_text, first.cells)) <= classes
    is_plausible = (
        columns.is_stated or is_named or recurs(first.cells) or _are_classes(first.cells, classes)
    )
    if not others and ((is_numbering and not first.name) or not is_plausible):
        return Judged(manifest, "lists")

    is_plainly_named = stem(manifest.path).casefold() in ("manifest", "labels", "annotations")
    is_usual = is_image_name(manifest.names[0]) and _is_named_for_labels(manifest.path)
    is_usual &= manifest.finder.tree.holder(manifest.names, manifest.usual_folders) is not None
    if (
        is_chosen
        or manifest.has_stated_labels
        or (is_usual and (columns.is_stated or is_plainly_named))
    ):
        return Judged(manifest, "rules", columns)
    rows = zip(manifest.files, manifest.labels(classes).rows, strict=True)
    pairs = {
        (folders.labels[f.path], tuple(row)) for f, row in rows if row and f.path in folders.labels
    }
    own = {folder for folder, _ in pairs}
    if not pairs:
        return Judged(manifest, "completes", columns)
    if all(STORAGE.fullmatch(name) or (len(own) == 1 and split_within(name)) for name in own):
        return Judged(manifest, "rules", columns)
    if len(pairs) == len(own) == len({label for _, label in pairs}):
        return Judged(manifest, "agrees", columns)
    are_numbered = all(re.fullmatch(r"[\da-f]{1,4}", folder) for folder in own)
    is_rival = (columns.is_stated and first.name) or is_named or are_numbered or folders.doubt
    return Judged(manifest, "rivals" if is_rival else "differs", columns)


def _are_classes(cells: list, classes: set[str]) -> bool:
    """Say whether the cells are the folders' classes, alone or before the numbers of a box."""
    return any(
        text in classes or text.partition(" ")[0] in classes for text in map(cell_text, cells)
    )
