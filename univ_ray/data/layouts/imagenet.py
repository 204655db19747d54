"""ImageNet's validation labels, from the files that give them in order and name no image."""

import io
import posixpath
import re

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import stem
from univ_ray.data.tables import read_lines
from univ_ray.errors import InputError


def labels_by_position(tree: Tree, images: list[str]) -> dict[str, str]:
    """Read the class of each of the sorted `images`; empty if there is no such file."""
    if found := tree.find(r"[^/]*validation_synset_labels\.txt"):
        labels = [row.cells[0] for row in read_lines(tree.root / found[0])]
        return _by_position(tree, found[0], images, labels)
    if found := tree.find(r"[^/]*validation_ground_truth\.txt"):
        tree.explained.update(tree.find(r"meta\.mat"))
        return _by_position(tree, found[0], images, _devkit_labels(tree, found[0]))
    return {}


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
