"""What a tree's folders say of each image, judged by their structure: its split and its class."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.layouts.words import IMAGES, MASKS, PART_OF_CLASS, STORAGE, UNLABELLED
from univ_ray.data.options import Options
from univ_ray.data.samples import UNSPLIT, split_named, split_within, stem
from univ_ray.errors import InputError, some, suggest

# Each image's folders, from the level being read down to the one that holds it.
Folders = dict[str, tuple[str, ...]]
_LEVELS = ("split", "class", "group", "any")
_MASK_ENDING = re.compile(rf"(.+?)[-_ ](?:{MASKS.pattern})(?:_\d+)?", re.IGNORECASE)


@dataclass
class Placement:
    """By each image's path. An image that `reasons` lists has neither a split nor a class."""

    splits: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubt: InputError | None = None  # to be raised if no table gives the classes


def placed(tree: Tree) -> Placement:
    found = _by_folders(tree)
    if not (pattern := tree.options["pattern"]):
        return found
    try:
        search = re.compile(pattern).search
    except (re.error, OverflowError) as error:
        raise InputError(f"{tree.options.given}: not a regular expression ({error}).") from None
    matches = ((path, search(path if "/" in pattern else stem(path))) for path in found.splits)
    names = {path: "/".join(filter(None, m.groups() or [m[0]])) for path, m in matches if m}
    if not (labels := {path: name for path, name in names.items() if name}):
        raise InputError(f"{tree.options.given}: the pattern fits the name of no image.")
    return replace(found, labels=labels, notes=[], doubt=None)


def _by_folders(tree: Tree) -> Placement:
    found = Placement()

    @cache  # A million images then share a thousand tuples.
    def parts_of(folder: str) -> tuple[str, ...]:
        return tuple(map(_without_zip, folder.split("/"))) if folder else ()

    folders = {path: parts_of(path.rpartition("/")[0]) for path in tree.images}
    if levels := tree.options["levels"]:
        return _by_levels(folders, levels.split("/"), tree.options)
    found.reasons = dict.fromkeys(_masks(folders), "it is a mask of another image")
    whole = {path: own for path, own in folders.items() if path not in found.reasons}
    by_split = _by_split(_without_doubles(_unwrapped(whole), found), tree, found)
    classed = {path: own for images in by_split.values() for path, own in images.items() if own}
    for split, images in by_split.items():
        found.splits |= dict.fromkeys(images, split)
    classed = {path: own for path, own in classed.items() if not UNLABELLED.fullmatch(own[0])}

    if repeated := _repeated_classes(classed):
        tops = sorted(_children(classed))
        if all(map(STORAGE.fullmatch, tops)):
            classed = {path: own[1:] for path, own in classed.items() if own[1:]}
        else:
            lines = _readings({whole[path] for path in classed})
            lines += [f"train={'+'.join(tops[:-1])}:test={tops[-1]}"] * (
                len(by_split) == 1 and len(tops) < 6
            )
            found.doubt = InputError(
                f"{tree.root}: the folders {some(tops)} all hold {some(repeated)}. They could be "
                f"domains, the classes, or splits. {tree.options.choices(lines)}"
            )
    nested = _is_taxonomy(classed)
    if not (repeated or nested) and _splits_lie_between(whole, classed, found.splits):
        children = _children(classed)
        tops = sorted(children)
        below = _possible_classes(set().union(*children.values()))
        found.doubt = InputError(
            f"{tree.root}: the classes could be {some(tops)}, or {some(sorted(below))} within "
            f"their splits. {tree.options.choices(_readings({whole[path] for path in classed}))}"
        )
    found.labels = {path: "/".join(own if nested else own[:1]) for path, own in classed.items()}
    if nested:
        example = min(found.labels.values())
        found.notes.append(
            f"Its folders are nested, so classes are named like {example!r}. "
            "If the inner ones are patients or the like, say so with levels=."
        )
    elif any(len(inner - {""}) > 1 for inner in _children(classed).values()):
        found.notes.append("Subfolders count as parts of the class folder above them.")
    return found


def _splits_lie_between(whole: Folders, classed: Folders, splits: dict[str, str]) -> bool:
    """Say whether images lie as A/SPLIT/B/x.jpg, where B could be classes as well as A."""
    has_choice = any(len(_possible_classes(own)) > 1 for own in _children(classed).values())
    if not has_choice or all(whole[path][-len(own) :] == own for path, own in classed.items()):
        return False
    inner = {(splits[path], own[:2]) for path, own in classed.items() if own[1:]}
    return len({names for _, names in inner}) < len(inner)  # A class is in several splits.


def _readings(folders: set[tuple[str, ...]]) -> list[str]:
    """Word an option for each level that could hold the classes, the deepest first."""
    depth = Counter(map(len, folders)).most_common(1)[0][0]
    levels = [set(names) for names in zip(*(f for f in folders if len(f) == depth), strict=True)]
    kinds = ["split" if all(map(split_within, names)) else "any" for names in levels]
    lines = []
    for place in reversed(range(depth)):
        if kinds[place] == "any" and len(levels[place]) > 1:
            own = [*kinds[:place], "class", *kinds[place + 1 :]]
            lines.append("levels=" + re.sub("(/any)+$", "", "/".join(own)))
    return lines


def _without_zip(name: str) -> str:
    return name[:-4] if name.lower().endswith(".zip") else name


def _by_levels(folders: Folders, levels: list[str], options: Options) -> Placement:
    for level in set(levels) - set(_LEVELS):
        raise InputError(f"{options.given}: {level!r} is no level. {suggest(level, _LEVELS)}")
    renamed = options.renamed_splits()
    found = Placement()
    for path, own in folders.items():
        if len(own) < len(levels):
            found.reasons[path] = f"it lies above the levels {'/'.join(levels)}"
            continue
        names = {
            kind: "/".join(n for n, level in zip(own, levels, strict=False) if level == kind)
            for kind in _LEVELS
        }
        split = renamed.get(names["split"].casefold()) or split_within(names["split"])
        if not split and MASKS.fullmatch(names["split"]):
            found.reasons[path] = "it is a mask of another image"
            continue
        if names["split"] and not split:
            lines = options.choices(f"{one}={names['split']}" for one in ("train", "val", "test"))
            raise InputError(f"{path}: {names['split']!r} is not a split. {lines}")
        found.splits[path] = split or UNSPLIT
        found.groups[path] = names["group"]
        if names["class"]:
            found.labels[path] = names["class"]
    return found


def _masks(folders: Folders) -> list[str]:
    """List the masks: `masks/x.png` beside `images/`, and `x_mask.png` beside `x.png`."""
    beside = defaultdict(set)
    for own in set(folders.values()):
        for depth in range(len(own) + 1):
            beside[own[:depth]].add(own[depth] if depth < len(own) else "")

    def holds_masks(own: tuple[str, ...], depth: int) -> bool:
        others = beside[own[:depth]] - {own[depth]}
        by_pictures = any(IMAGES.fullmatch(name) or split_named(name) for name in others)
        is_named = MASKS.fullmatch(own[depth]) and (by_pictures or (depth > 0 and "" in others))
        return bool(is_named) or (depth > 0 and _masked_name(own[depth]) in others - {""})

    masked = {
        own for own in set(folders.values()) if any(holds_masks(own, d) for d in range(len(own)))
    }
    marked = [path for path in folders if _masked_name(stem(path))]
    pictures = {(own, stem(path)) for path, own in folders.items()} if marked else set()
    marked = [path for path in marked if (folders[path], _masked_name(stem(path))) in pictures]
    return [*marked, *(path for path, own in folders.items() if own in masked)]


def _masked_name(name: str) -> str:
    """Give `x` for `x_mask` or `x GT`, and else the empty text."""
    found = _MASK_ENDING.fullmatch(name)
    return found[1] if found else ""


def _without_doubles(folders: Folders, found: Placement) -> Folders:
    """Leave out a folder that holds its siblings once more, as archives from Kaggle often do."""
    children = _children(folders)
    doubles = {
        top
        for top, inner in children.items()
        if len(inner) > 1 and inner == children.keys() - {top}
    }
    doubled = [path for path, own in folders.items() if own and own[0] in doubles]
    found.reasons |= dict.fromkeys(doubled, "its folder repeats the others")
    return {path: own for path, own in folders.items() if path not in found.reasons}


def _unwrapped(folders: Folders) -> Folders:
    """Step into a folder that holds all the rest, such as `images/` or `ILSVRC/Data/`."""
    while len({f[0] for f in folders.values() if f}) == 1:
        loose = sum(not f for f in folders.values())
        deeper = {f[1] for f in folders.values() if len(f) > 1}
        if loose and len(deeper) < 2:
            break
        folders = {path: f[1:] for path, f in folders.items()}
    return folders


def _children(folders: Folders) -> dict[str, set[str]]:
    """List each top folder's subfolders; the empty name stands for images directly inside."""
    children = defaultdict(set)
    for own in set(folders.values()):
        if own:
            children[own[0]].add(own[1] if len(own) > 1 else "")
    return children


def _possible_classes(names: set[str]) -> set[str]:
    return {name for name in names if name and not PART_OF_CLASS.fullmatch(name)}


def _by_split(folders: Folders, tree: Tree, found: Placement) -> dict[str, Folders]:
    children = _children(folders)
    if children and all(split_named(name) for names in children.values() for name in names):
        # CLASS/SPLIT/image
        folders = {path: (f[1], f[0], *f[2:]) if f else f for path, f in folders.items()}
    by_top: dict[str, Folders] = defaultdict(dict)
    for path, own in folders.items():
        by_top[own[0] if own else ""][path] = own[1:]
    renamed = tree.options.renamed_splits()
    tops = [top for top in by_top if top]
    for name in (
        renamed.keys() - map(str.casefold, tops)
        if not (tree.options.values.get("split") or tree.find(r".*\.(csv|tsv|jsonl?|parquet)"))
        else ()
    ):
        raise InputError(f"{tree.root}: it has no folder {name!r}. {suggest(name, tops)}")
    splits = {
        top: split for top in tops if (split := renamed.get(top.casefold()) or split_within(top))
    }
    if not splits:
        return {UNSPLIT: folders}

    inside = {top: _unwrapped_split(top, by_top[top]) for top in tops}
    held = {top: _possible_classes(set(_children(images))) for top, images in inside.items()}
    classes = {name for top, split in splits.items() if split == "train" for name in held[top]}
    others = [top for top in tops if top not in splits and not UNLABELLED.fullmatch(top)]
    alike = [top for top in others if _share_classes(held[top], classes)]
    if not (renamed or _are_splits(splits, held, len(others) - len(alike))):
        return {UNSPLIT: folders}
    if "train" not in splits.values() and renamed:
        splits |= dict.fromkeys(others, "train")
        classes = {name for top in others for name in held[top]}
    found.warnings += [f"Its folder {top!r} holds its classes, and is left out." for top in alike]
    if alike and (set(splits.values()) == {"train"} or alike[0].lower().startswith("eval")):
        lines = tree.options.choices(f"{split}={alike[0]}" for split in ("test", "val", "train"))
        found.doubt = InputError(f"{tree.root}: {alike[0]!r} holds the classes of train. {lines}")

    by_split: dict[str, Folders] = defaultdict(dict)
    for top, images in by_top.items():
        if top not in splits:
            found.reasons |= dict.fromkeys(images, "it is not in a train, val or test folder")
        elif splits[top] == "train" or not classes:
            by_split[splits[top]] |= inside[top]
        elif len(names := set(_children(images))) == 1 and names <= classes:
            by_split[splits[top]] |= images  # its only class, and no wrapper
        else:
            # A lone folder that is no class, such as test/unknown, is there for folder loaders.
            names = set(_children(inside[top]))
            is_placeholder = len(names) == 1 and not names <= classes
            by_split[splits[top]] |= dict.fromkeys(images, ()) if is_placeholder else inside[top]
    return by_split


def _are_splits(splits: dict[str, str], held: dict[str, set[str]], others: int) -> bool:
    """Tell split folders from classes such as `train` and `bullet_train`."""
    if len({split_named(top) for top in splits} - {None}) > 1:
        return True
    if not any(len(held[top]) > 1 for top in splits):
        return not others and (len(set(splits.values())) > 1 or len(splits) == 1)
    return others < 2 or len(splits) > 1


def _unwrapped_split(top: str, images: Folders) -> Folders:
    """Step into `train/data/`, `val/images/` and `train/day1/`, but not into `val/cat/`."""
    while "" not in (inner := {own[0] if own else "" for own in images.values()}):
        below = {own[1] if own[1:] else "" for own in images.values()}
        name, *others = inner
        wraps = "" not in below or IMAGES.fullmatch(name) or name.casefold() == top.casefold()
        store = all(map(STORAGE.fullmatch, inner)) and below == _possible_classes(below)
        if not (store if others else wraps):
            break
        images = {path: own[1:] for path, own in images.items()}
    return images


def _share_classes(own: set[str], others: set[str]) -> bool:
    return len(own & others) >= max(2, len(own) / 2)


def _repeated_classes(folders: Folders) -> list[str]:
    """List the subfolders that all the top folders have in common, if they could be classes."""
    children = _children(folders)
    held = [_possible_classes(names) for names in children.values()]
    counts: dict[str, int] = defaultdict(int)
    for name in (name for names in held for name in names):
        counts[name] += 1
    repeated = {name for name, count in counts.items() if count > 1}
    are_alike = all("" not in names for names in children.values()) and all(
        2 * len(names & repeated) > len(names) for names in held
    )
    return sorted(repeated) if are_alike and len(repeated) > 1 else []


def _is_taxonomy(folders: Folders) -> bool:
    """Say whether subfolders are classes (`animals/cat`), not parts of one (`cat/2019`).

    They are when no top folder holds images itself and no subfolder's name recurs.
    """
    children = _children(folders)
    names = [name for inner in children.values() for name in inner]
    are_parts = all(map(PART_OF_CLASS.fullmatch, names))
    return "" not in names and len(set(names)) == len(names) > len(children) and not are_parts
