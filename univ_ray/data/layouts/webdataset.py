"""WebDataset tars: KEY.jpg beside KEY.cls, or beside KEY.json with a label in it."""

import posixpath
from collections.abc import Iterator

from univ_ray.data.layouts.labels import read_labels
from univ_ray.data.layouts.parquet import labelled_listing
from univ_ray.data.layouts.parquet_files import Name
from univ_ray.data.layouts.tars import indexes, keys_of
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.layouts.words import MASKS
from univ_ray.data.samples import Listing, Sample, Skipped, split_named, split_of_file
from univ_ray.data.tables import read_text
from univ_ray.errors import InputError

TAR_NAME = r"[^/]*\.(tar|tar\.gz|tgz)"


def read_webdataset(tree: Tree, files: list[str], labelled: bool = True) -> Listing:
    tree.explained.update(files)
    names = _class_names(tree, files[0])
    samples, cells, skipped = [], [], []
    tars = tree.stat(files)
    for file, (images, labels) in zip(tars, indexes(tree, tars), strict=True):
        where = tree.root / file.path
        split = split_of_file(file.path)
        if labelled and not labels and (split not in ("val", "test") or len(files) == 1):
            raise InputError(
                f"{where}: no KEY.cls or KEY.json labels, so it is not a WebDataset. "
                "If it is an archive of folders, unpack it."
            )
        for offset, member in images:
            name = f"{file.path}#{member}"
            if labelled and any(map(MASKS.fullmatch, posixpath.basename(member).split(".")[1:-1])):
                skipped.append(Skipped(name, "it is a mask of another image"))
                continue
            own, key = keys_of(member)
            stated = split_named(str(labels.get(f"{own}/split")))
            samples.append(Sample(name, file, [], stated or split, part=offset))
            # `a.1.jpg` without its `a.1.cls` must not get the label of `a.2.cls`.
            is_numbered = own.rpartition(".")[2].isdecimal()
            cells.append(labels.get(own, None if is_numbered else labels.get(key)))
    if not labelled:
        return Listing("as a WebDataset", samples)

    numbers = {str(one) for cell in cells for one in (cell if isinstance(cell, list) else [cell])}
    if names and (unnamed := {one for one in numbers if one.isdecimal()} - names.keys()):
        raise InputError(f"{tree.root / files[0]}: the label {min(unnamed)} has no class name.")

    def named(cell: object) -> object:
        return list(map(named, cell)) if isinstance(cell, list) else names.get(str(cell), cell)

    splits = [sample.split for sample in samples]
    found = read_labels(
        "label", list(map(named, cells)), splits, tree.root / files[0], tree.options
    )
    listing = labelled_listing("as a WebDataset", samples, found)
    listing.skipped += skipped
    listing.notes += _spare_names(names, numbers & names.keys())
    return listing


def _spare_names(names: dict[str, str], named: set[str]) -> Iterator[str]:
    """A title above the names looks the same as shards that lack the last class, so only warn."""
    highest = max(map(int, named), default=None)
    if highest is not None and highest < len(names) - 1:
        yield (
            f"It lists {len(names):,} class names, but its highest label is {highest}. Label 0 is "
            f"read as {names['0']!r}: if that line is a title, delete it, or every name is wrong."
        )


def _class_names(tree: Tree, tar: str) -> dict[str, str]:
    """Line n of classnames.txt names label n."""
    for folder in (posixpath.dirname(tar), ""):
        for name in ("classnames.txt", "classes.txt"):
            if (file := tree.root / folder / name).exists():
                lines = filter(None, map(str.strip, read_text(file).splitlines()))
                return {str(index): Name(line) for index, line in enumerate(lines)}
    return {}
