"""The list files of Caltech-UCSD Birds 2011."""

import posixpath

from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import UNSPLIT, Listing, Sample
from univ_ray.data.tables import read_lines
from univ_ray.errors import InputError


def read_cub(tree: Tree) -> Listing | None:
    found = tree.find(r"image_class_labels\.txt")
    if not found:
        return None
    folder = posixpath.dirname(found[0])

    def lookup(name: str, keys: list[str] | None = None) -> dict[str, str]:
        file = tree.root / folder / name
        values = {row.cells[0]: " ".join(row.cells[1:]) for row in read_lines(file)}
        if missing := [key for key in keys or () if not values.get(key)]:
            raise InputError(f"{file}: it has no line for the id {missing[0]}. Add one.")
        return values

    paths = lookup("images.txt")
    labels = lookup("image_class_labels.txt", list(paths))
    names = lookup("classes.txt", [labels[image] for image in paths])
    splits = {}
    if (tree.root / folder / "train_test_split.txt").exists():
        flags = lookup("train_test_split.txt", list(paths))
        splits = {image: "train" if flag == "1" else "test" for image, flag in flags.items()}
    files = Finder(tree).find(list(paths.values()), [posixpath.join(folder, "images"), folder])
    samples = [
        Sample(file.path, file, [names[labels[image]]], splits.get(image, UNSPLIT))
        for image, file in zip(paths, files, strict=True)
    ]
    return Listing("from CUB's lists", samples)
