"""Class folders, with or without split folders; ImageNet and Tiny ImageNet are such layouts."""

import posixpath
from collections import defaultdict

from univ_ray.data.layouts.imagenet import flat_labels
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import (
    UNSPLIT,
    Sample,
    Samples,
    Skipped,
    collect,
    split_named,
    split_within,
)
from univ_ray.errors import InputError

# Each image's folders, from the level being read down to the one that holds it.
Folders = dict[str, tuple[str, ...]]


def read_folders(tree: Tree) -> Samples:
    folders = _unwrapped({path: tuple(path.split("/")[:-1]) for path in tree.images})
    by_split, skipped = _by_split(folders)
    flat = {split for split, images in by_split.items() if not any(images.values())}
    foldered = {p: f for split in by_split.keys() - flat for p, f in by_split[split].items()}
    nested = _is_taxonomy(foldered)
    labels = {path: "/".join(f if nested else f[:1]) for path, f in foldered.items() if f}
    notes = []
    if nested:
        notes.append(f"Its folders are nested, so classes are named like {min(labels.values())!r}.")
    elif any(len(inner - {""}) > 1 for inner in _children(foldered).values()):
        notes.append("Subfolders count as parts of the class folder above them.")
    classes = sorted(set(labels.values()))
    for split in flat if classes else ():
        labels |= flat_labels(tree, split, sorted(by_split[split]), classes)

    samples = []
    for split, images in by_split.items():
        if split in flat and labels.keys().isdisjoint(images):
            notes.append(f"Its {len(images):,} {split} images have no labels and are left out.")
            continue
        for path in images:
            if path in labels:
                samples.append(Sample(path, tree.files[path], [labels[path]], split))
            else:
                skipped.append(Skipped(path, "it has no class"))
    if tree.images and not samples:
        raise InputError(
            f"{tree.root}: its {len(tree.images):,} images are not in class folders. Put them in "
            "one folder per class, or give a manifest of paths and labels (docs/data.md)."
        )
    return collect(tree.root, samples, skipped=skipped, notes=notes)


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
    """Each top folder's subfolders; the empty name stands for images directly inside."""
    children = defaultdict(set)
    for f in folders.values():
        if f:
            children[f[0]].add(f[1] if len(f) > 1 else "")
    return children


def _by_split(folders: Folders) -> tuple[dict[str, Folders], list[Skipped]]:
    children = _children(folders)
    if children and all(split_named(name) for names in children.values() for name in names):
        # CLASS/SPLIT/image
        folders = {path: (f[1], f[0], *f[2:]) if f else f for path, f in folders.items()}
        children = _children(folders)

    # A folder of trains is a class: split folders hold classes, and do not stand alone among many.
    split_tops = {top for top in children if split_within(top)}
    holds_classes = any(len(children[top] - {""}) > 1 for top in split_tops)
    others = len(children) - len(split_tops)
    if not split_tops or (others and not holds_classes) or (others > 1 and len(split_tops) == 1):
        return {UNSPLIT: folders}, []

    by_top: dict[str, Folders] = defaultdict(dict)
    skipped = []
    for path, f in folders.items():
        if f and f[0] in split_tops:
            by_top[f[0]][path] = f[1:]
        else:
            skipped.append(Skipped(path, "it is not in a train, val or test folder"))
    by_split: dict[str, Folders] = defaultdict(dict)
    for top, images in by_top.items():
        by_split[split_within(top) or UNSPLIT] |= _without_wrapper(top, images)
    return by_split, skipped


def _without_wrapper(top: str, images: Folders) -> Folders:
    """`val/images/` and `seg_train/seg_train/` wrap a split; `val/cat/` is its only class."""
    inner = {f[0] if f else "" for f in images.values()}
    if len(inner) == 1 and posixpath.basename(inner.pop()).casefold() in ("images", top.casefold()):
        return {path: f[1:] for path, f in images.items()}
    return images


def _is_taxonomy(folders: Folders) -> bool:
    """Whether subfolders are classes (`animals/cat`), not parts of one (`cat/images`, `cat/2019`).

    They are when no top folder holds images itself and no subfolder's name recurs.
    """
    children = _children(folders)
    names = [name for inner in children.values() for name in inner]
    return "" not in names and len(set(names)) == len(names) > len(children)
