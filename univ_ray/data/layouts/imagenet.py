"""Labels for a flat validation or test folder, from files such as those ImageNet comes with."""

import io
import posixpath
import re

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import split_within, stem
from univ_ray.data.tables import read_lines, read_text
from univ_ray.errors import InputError


def flat_labels(tree: Tree, split: str, images: list[str], classes: list[str]) -> dict[str, str]:
    """Read the class of each of the sorted `images`; empty if there is no label file."""
    tables = tree.find(r"[a-z]+(_labels|_map)?\.(txt|csv|tsv)")
    own = [path for path in tables if split_within(stem(path)) == split]
    found = _imagenet_labels(tree, images, classes) if split == "val" else {}
    return found or (_by_image_name(tree, own[0], images, classes) if own else {})


def _imagenet_labels(tree: Tree, images: list[str], classes: list[str]) -> dict[str, str]:
    if found := tree.find(r"val_annotations\.txt|LOC_val_solution\.csv"):
        return _by_image_name(tree, found[0], images, classes)
    if found := tree.find(r"[^/]*validation_synset_labels\.txt"):
        labels = [row.cells[0] for row in read_lines(tree.root / found[0])]
        return _by_position(tree, found[0], images, labels)
    if found := tree.find(r"[^/]*validation_ground_truth\.txt"):
        return _by_position(tree, found[0], images, _devkit_labels(tree, found[0]))
    return {}


def _by_image_name(tree: Tree, file: str, images: list[str], classes: list[str]) -> dict[str, str]:
    """Lines that start with an image's name and its class. Boxes may follow."""
    paths = {stem(path): path for path in images}
    known = set(classes)
    by_index = not any(name.isdecimal() for name in classes)
    labels = {}
    for number, line in enumerate(read_text(tree.root / file).splitlines(), start=1):
        cells = re.split(r"[\t,;]", line.replace('"', ""))
        cells = cells if len(cells) > 1 else cells[0].split(maxsplit=1)
        name, cell = [*cells, "", ""][:2]
        path = paths.get(stem(name.strip().replace("\\", "/")))
        label = cell.strip()
        if path is None or not label:
            continue
        if label not in known and (boxed := re.match(r"(\S+)( \d+){4}", label)):
            label = boxed[1]
        # Caffe's lists count the class folders in sorted order.
        if by_index and label.isdecimal() and int(label) < len(classes):
            label = classes[int(label)]
        if label not in known:
            raise InputError(
                f"{tree.root / file}, line {number}: {label!r} is not a class folder of the "
                "training split. Correct the line, or add the class."
            )
        labels[path] = label
    return labels


def _by_position(tree: Tree, file: str, images: list[str], labels: list[str]) -> dict[str, str]:
    """Line n labels ILSVRC2012_val_0000000n, also when only some of the images are there."""
    numbers = [re.search(r"_val_(\d{8})$", stem(path)) for path in images]
    lines = [int(number[1]) for number in numbers if number]
    if len(lines) == len(images) and min(lines) >= 1 and max(lines) <= len(labels):
        return {path: labels[line - 1] for path, line in zip(images, lines, strict=True)}
    if len(labels) != len(images):
        raise InputError(
            f"{tree.root / file}: {len(labels):,} labels for {len(images):,} validation images. "
            "It needs one line per image, in the order of their names."
        )
    return dict(zip(images, labels, strict=True))


def _devkit_labels(tree: Tree, file: str) -> list[str]:
    """The development kit's numbers follow meta.mat, not the order of the class folders."""
    from scipy.io import loadmat

    meta = tree.root / posixpath.dirname(file) / "meta.mat"
    if not meta.exists():
        raise InputError(
            f"{tree.root / file}: its numbers are ILSVRC ids, which only the development kit's "
            "meta.mat maps to classes. Put meta.mat beside it."
        )
    synsets = loadmat(io.BytesIO(meta.read_bytes()), simplify_cells=True)["synsets"]
    wnids = {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
    rows = read_lines(tree.root / file)
    if unknown := [row for row in rows if row.cells[0] not in wnids]:
        raise InputError(f"{tree.root / file}, line {unknown[0].line}: not an id in {meta.name}.")
    return [wnids[row.cells[0]] for row in rows]
