"""Reading each image's split and class from its folders.

Wrappers are stepped into, folders that are named for splits are the splits, and the first level
below those that branches holds the classes. If the level under it could hold them as well, the
folders are refused.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from shlex import quote

from univ_ray.data.layouts.extras import find_figures
from univ_ray.data.layouts.tree import MAX_STRAY_IMAGES, TABLE_NAME, Tree
from univ_ray.data.layouts.words import MASKS, PART_OF_CLASS, STORAGE, UNLABELLED, are_ids
from univ_ray.data.samples import SPLITS, UNSPLIT, split_named, split_of_file, split_within, stem
from univ_ray.errors import InputError, some, suggest

# For each folder that holds images, the parts of its path that are not yet explained.
Paths = dict[str, tuple[str, ...]]
_LEVELS = ("split", "class", "group", "any")
_MANY_FOLDERS = 10  # So many could be patients as well as classes.
_MASK = "it is a mask of another image"


@dataclass
class FolderReading:
    """The split, class and group of each image, by its path, or the reason to leave it out."""

    splits: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: InputError | None = None  # to be raised unless a table gives the classes


def read_folders(tree: Tree, masks: Collection[str]) -> FolderReading:
    """Read the folders as `levels=` and `pattern=` say, or else by their structure."""
    extras = dict.fromkeys(masks, _MASK)
    extras |= dict.fromkeys(find_figures(tree), "it is a figure of the repository")
    images = defaultdict(list)
    for path in tree.images:
        if path not in extras:
            images[path.rpartition("/")[0]].append(path)
    paths = {f: tuple(re.sub(r"(?i)\.zip$", "", n) for n in f.split("/") if n) for f in images}

    reading = FolderReading()
    if levels := tree.options["levels"]:
        _apply_levels(reading, tree, paths, levels.split("/"))
    else:
        below_splits = _find_splits(reading, tree, _drop_copies(reading, _unwrap(paths)))
        sizes = {folder: len(files) for folder, files in images.items()}
        _find_classes(reading, tree, below_splits, paths, sizes)
    for values in (reading.splits, reading.labels, reading.groups, reading.left_out):
        for folder in list(values):  # So far they are by folder.
            values |= dict.fromkeys(images[folder], values.pop(folder))
    reading.left_out |= extras
    if pattern := tree.options["pattern"]:
        reading.labels = _match_pattern(tree, pattern, reading.splits)
        reading.notes, reading.refusal = [], None
    return reading


def _match_pattern(tree: Tree, pattern: str, images: Iterable[str]) -> dict[str, str]:
    try:
        search = re.compile(pattern).search
    except (re.error, OverflowError) as error:
        raise InputError(f"{tree.options.given}: not a regular expression ({error}).") from None
    matches = ((path, search(path if "/" in pattern else stem(path))) for path in images)
    names = {path: "/".join(filter(None, m.groups() or [m[0]])) for path, m in matches if m}
    if not any(names.values()):
        raise InputError(f"{tree.options.given}: the pattern fits the name of no image.")
    return {path: name for path, name in names.items() if name}


def _apply_levels(reading: FolderReading, tree: Tree, paths: Paths, levels: list[str]) -> None:
    options = tree.options
    if unknown := [level for level in levels if level not in _LEVELS]:
        remedy = suggest(unknown[0], _LEVELS)
        raise InputError(f"{options.given}: {unknown[0]!r} is no level. {remedy}")
    renamed = options.renamed_splits()
    for folder, path in paths.items():
        split_name, label, group = (
            "/".join(name for name, level in zip(path, levels, strict=False) if level == wanted)
            for wanted in ("split", "class", "group")
        )
        split = renamed.get(split_name.casefold()) or split_within(split_name)
        if len(path) < len(levels):
            reading.left_out[folder] = f"it lies above the levels {'/'.join(levels)}"
        elif not split and MASKS.fullmatch(split_name):
            reading.left_out[folder] = _MASK
        elif not split and split_name:
            lines = options.choices(f"{split}={split_name}" for split in SPLITS)
            raise InputError(f"{tree.root / folder}: {split_name!r} is not a split. {lines}")
        else:
            reading.splits[folder], reading.groups[folder] = split or UNSPLIT, group
            if label:
                reading.labels[folder] = label


def _unwrap(paths: Paths, classes: Collection[str] = ()) -> Paths:
    """Step into a folder that holds all the rest, and into storage such as `batch1`, `batch2`."""
    while tops := {path[0] for path in paths.values() if path}:
        below = [name for by_top in _group_by_top(paths).values() for name in _tops(by_top)]
        is_storage = all(map(STORAGE.fullmatch, tops)) and all(map(_could_be_class, below))
        holds_patients = are_ids(below) and len(set(below)) == len(below)
        if tops.issubset(classes) or not (len(tops) == 1 or (is_storage and not holds_patients)):
            break
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths


def _drop_copies(reading: FolderReading, paths: Paths) -> Paths:
    """Leave out a folder that holds its siblings once more, as archives from Kaggle often do."""
    by_top = _group_by_top(paths)
    for top, inner in by_top.items():
        names = _tops(_unwrap(inner))
        if len(names) == len(by_top) - 1 > 1 and names == by_top.keys() - {top}:
            reading.left_out |= dict.fromkeys(inner, "its folder repeats the others")
    return {folder: path for folder, path in paths.items() if folder not in reading.left_out}


def _find_splits(reading: FolderReading, tree: Tree, paths: Paths) -> Paths:
    """Record each folder's split, and return what is left of its path."""
    paths = _move_splits_first(paths)
    by_top = _group_by_top(paths)
    renamed = tree.options.renamed_splits()
    unknown = sorted(renamed.keys() - map(str.casefold, by_top))
    if unknown and not (tree.options.values.get("split") or tree.find(TABLE_NAME)):
        remedy = suggest(unknown[0], by_top)
        raise InputError(f"{tree.root}: it has no folder {unknown[0]!r}. {remedy}")
    splits = _name_splits(by_top, renamed)
    if not splits:
        reading.splits = dict.fromkeys(paths, UNSPLIT)
        return paths

    # A split with one class must not be unwrapped past it, as `test/unknown` is.
    classes = set().union(*(_tops(_unwrap(by_top[top])) for top in splits)) - {""}
    others = [top for top in by_top if top not in splits and not UNLABELLED.fullmatch(top)]
    alike = [top for top in others if len(_tops(_unwrap(by_top[top])) & classes) > 1]
    lacks_training = "train" not in splits.values()
    if lacks_training and renamed:
        splits |= dict.fromkeys(others, "train")
    elif lacks_training and others:
        lines = tree.options.choices([f"train={'+'.join(others)}"])
        reading.refusal = InputError(f"{tree.root}: no folder is named for training. {lines}")
    elif alike and (set(splits.values()) == {"train"} or alike[0].lower().startswith("eval")):
        lines = tree.options.choices(f"{split}={alike[0]}" for split in reversed(SPLITS))
        reading.refusal = InputError(f"{tree.root}: {alike[0]!r} has the classes of train. {lines}")
    elif alike:
        reading.warnings.append(f"Its folders {some(alike)} hold its classes, and are left out.")

    remaining: Paths = {}
    for top, split in splits.items():
        remaining |= _unwrap(by_top[top], classes)
        reading.splits |= dict.fromkeys(by_top[top], split)
    outside = (folder for folder in paths if folder not in remaining)
    reading.left_out |= dict.fromkeys(outside, "it is not in a train, val or test folder")
    return remaining


def _name_splits(by_top: dict[str, Paths], renamed: dict[str, str]) -> dict[str, str]:
    """Return the split of each top folder that is named for one, itself or by its only subfolder.

    `train` and `test_tube` may also be classes: they are if they look like their siblings.
    """
    names = {
        top: name
        for top, inner in by_top.items()
        for name in reversed([top, *posixpath.commonprefix(list(inner.values()))])
        if name.casefold() in renamed or split_within(name)
    }
    splits = {top: renamed.get(n.casefold()) or str(split_within(n)) for top, n in names.items()}
    held = {top: set(filter(_could_be_class, _tops(_unwrap(p)))) for top, p in by_top.items()}
    classes = set().union(*(held[top] for top in splits))
    unlike = [
        t for t in by_top.keys() - splits if not (UNLABELLED.fullmatch(t) or held[t] & classes)
    ]
    if renamed or len(set(map(split_named, names.values())) - {None}) > 1:
        return splits
    if classes:
        return splits if len(splits) > 1 or len(unlike) < 2 else {}
    return splits if not unlike and (len(splits) == 1 or len(set(splits.values())) > 1) else {}


def _move_splits_first(paths: Paths) -> Paths:
    """Turn `CLASS/SPLIT` into `SPLIT/CLASS`, if the top folders are each divided into splits."""
    moved: Paths = {}
    splits = defaultdict(set)  # within each top folder; None for a folder that is in no split
    for folder, path in paths.items():
        depth = next((d for d in range(1, len(path)) if split_named(path[d])), 1)
        moved[folder] = (*path[depth : depth + 1], *path[:depth], *path[depth + 1 :])
        if path:
            splits[path[0]].add(split_named(moved[folder][0]) if path[1:] else None)
    kinds = set().union(*splits.values())
    are_divided = all(len(names - {None}) > 1 for names in splits.values())
    # Folders that each hold one split, and not the same one, only wrap those.
    are_wrappers = len(kinds) > 1 and all(len(names) == 1 for names in splits.values())
    return moved if are_divided or not (None in kinds or are_wrappers) else paths


def _find_classes(
    reading: FolderReading, tree: Tree, paths: Paths, full_paths: Paths, sizes: dict[str, int]
) -> None:
    """Take the top folders for the classes, unless their subfolders are or could be."""
    paths = {f: path for f, path in paths.items() if path and not UNLABELLED.fullmatch(path[0])}
    paths = {folder: path for folder, path in _unwrap(paths).items() if path} or paths
    reading.labels = {folder: path[0] for folder, path in paths.items()}
    by_top = _group_by_top(paths)
    rivals = _find_rival_classes(by_top, sizes)
    leaves = set(paths.values())
    leaves_by_split = {(reading.splits[folder], path) for folder, path in paths.items()}
    has_splits = len({split for split, _ in leaves_by_split}) > 1
    cross_splits = len(leaves_by_split) > len(leaves)
    is_tree = _is_taxonomy(by_top)

    if len(set(map(split_named, rivals)) - {None}) > 1:
        doubt = "only some of its folders are divided into splits"
    elif by_top and all(map(STORAGE.fullmatch, by_top)):
        doubt = f"its folders {some(sorted(by_top))} look like storage, and no table labels them"
    elif not rivals:
        return
    elif _are_numbered(rivals, leaves) or (is_tree and has_splits and not cross_splits):
        reading.notes.append(
            f"Subfolders such as {min(rivals)!r} count as parts of the class above them. "
            "If they are the classes, say so with levels=."
        )
        return
    elif is_tree and (cross_splits or len(leaves) < _MANY_FOLDERS):
        reading.labels = {folder: "/".join(path) for folder, path in paths.items()}
        reading.notes.append(
            f"Its folders are nested, so classes are named like {min(reading.labels.values())!r}. "
            "If the inner ones are patients or the like, say so with levels=."
        )
        return
    else:
        doubt = f"the classes could be {some(sorted(by_top))}, or {some(sorted({*rivals}))} in them"
    remedy = _list_readings(tree, {folder: full_paths[folder] for folder in paths}, by_top, is_tree)
    reading.refusal = reading.refusal or InputError(f"{tree.root}: {doubt}. {remedy}")


def _find_rival_classes(by_top: dict[str, Paths], sizes: dict[str, int]) -> list[str]:
    """List the subfolders that could be the classes, if there are as many as top folders."""
    rivals: list[str] = []
    for inner in by_top.values():
        if sum(sizes[folder] for folder, path in inner.items() if not path) <= MAX_STRAY_IMAGES:
            rivals += filter(_could_be_class, _tops(_unwrap(inner)))
    if len(rivals) >= max(2, len(by_top)):
        return rivals
    # An only subfolder is a wrapper, unless the top folders share a few, as in `P17/benign`.
    children = [n for inner in by_top.values() for n in _tops(inner) if _could_be_class(n)]
    are_shared = 2 * len(children) > len(by_top) and 2 <= len(set(children)) <= len(children) / 2
    return children if are_shared or _is_taxonomy(by_top) else []


def _is_taxonomy(by_top: dict[str, Paths]) -> bool:
    """Return whether all images lie in subfolders whose names never recur, as in `pets/cat`."""
    children = [name for inner in by_top.values() for name in _tops(inner)]
    leaves = {path for inner in by_top.values() for path in inner.values()}
    return (
        len(set(children)) == len(children) > len(by_top)
        and all(_could_be_class(name) and not split_within(name) for name in children)
        and (len(leaves) == len(children) or not are_ids([path[-1] for path in leaves]))
    )


def _are_numbered(subfolders: list[str], paths: set[tuple[str, ...]]) -> bool:
    """Return whether every class has, at one depth, ids that seldom recur, such as patients'."""
    depths = {next((d for d, n in enumerate(p) if d and re.search(r"\d", n)), 0) for p in paths}
    is_even = len(depths - {0}) == 1 and {p[0] for p in paths if p[1:]} == {p[0] for p in paths}
    has_others = any(not re.search(r"\d", "".join(path[1:])) for path in paths if path[1:])
    seldom_recur = len(set(subfolders)) > 0.75 * len(subfolders)
    return is_even and seldom_recur and are_ids(subfolders) and not has_others


def _list_readings(tree: Tree, paths: Paths, by_top: dict[str, Paths], is_tree: bool) -> str:
    """Return a remedy with a line to type for each plausible reading of the folders."""
    depths = set(map(len, paths.values()))
    levels = [{path[level] for path in paths.values()} for level in range(min(depths))]
    kinds = ["split" if all(map(split_within, names)) else "any" for names in levels]
    branching = [n for n, names in enumerate(levels) if kinds[n] == "any" and len(names) > 1]
    for level in branching:
        if len(levels[level]) >= _MANY_FOLDERS and are_ids(levels[level]):
            kinds[level] = "group"
    # Folders of uneven depth have no lower level in common, but each may be a data set.
    is_even = len(depths) == 1 or all(len(inner) > 1 for inner in by_top.values())
    choices = [[level] for level in reversed(branching if is_even else branching[:1])]
    choices = [c for c in choices if len({*map(split_named, levels[c[0]])} - {None}) < 2]
    if is_tree and len(depths) == 1 and branching:
        choices.append(list(range(branching[0], len(levels))))
    lines = []
    for chosen in choices or [[len(levels) - 1]]:
        names = ("class" if level in chosen else kind for level, kind in enumerate(kinds))
        lines.append("levels=" + re.sub("(/any)+$", "", "/".join(names)))
    if is_tree and len(depths) > 1 and branching:
        lines.append(f"pattern=^{'[^/]+/' * branching[0]}(.+)/")

    tests = [top for top in by_top if {*map(split_of_file, by_top[top])} <= {"val", "test"}]
    tests = tests or (sorted(by_top)[-1:] if len(depths) == 1 and not is_tree else [])
    trains = [top for top in by_top if top not in tests and len(by_top[top]) > 1]
    if tests and trains and "split" not in kinds and len(by_top) < 6:
        lines.append(f"train={'+'.join(trains)}:test={'+'.join(tests)}")
    homes = [posixpath.commonpath(list(inner)) for inner in by_top.values() if len(inner) > 1]
    alone = [] if len(depths) == 1 or is_tree else homes[:4]
    return "\n  ".join([tree.options.choices(lines), *(quote(str(tree.root / h)) for h in alone)])


def _group_by_top(paths: Paths) -> dict[str, Paths]:
    """Group the paths by their first part, and remove it."""
    groups: dict[str, Paths] = defaultdict(dict)
    for folder, path in paths.items():
        if path:
            groups[path[0]][folder] = path[1:]
    return dict(groups)


def _tops(paths: Paths) -> set[str]:
    """Return the first parts of the paths. "" stands for images that lie in no subfolder."""
    return {path[0] if path else "" for path in paths.values()}


def _could_be_class(name: str) -> bool:
    return bool(name) and not PART_OF_CLASS.fullmatch(name)
