"""WebDataset tars: KEY.jpg beside KEY.cls, or beside KEY.json with a label in it."""

import json
import posixpath
import tarfile
from collections.abc import Iterator

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.labels import read_labels
from univ_ray.data.layouts.parquet import labelled_listing
from univ_ray.data.layouts.parquet_files import Name
from univ_ray.data.layouts.tree import Tree, is_clutter
from univ_ray.data.layouts.words import MASKS
from univ_ray.data.samples import Listing, Sample, Skipped, split_named, split_of_file
from univ_ray.data.tables import read_text
from univ_ray.errors import InputError
from univ_ray.storage import Location

TAR_NAME = r"[^/]*\.(tar|tar\.gz|tgz)"


def read_webdataset(tree: Tree, files: list[str], labelled: bool = True) -> Listing:
    tree.explained.update(files)
    names = _class_names(tree, files[0])
    samples, cells, skipped = [], [], []
    for file in tree.stat(files):
        where = tree.root / file.path
        try:
            images, labels = _index(where)
        except (tarfile.TarError, EOFError, ValueError) as error:
            raise InputError(f"{where}: damaged ({error}). Fetch or write it again.") from None
        split = split_of_file(file.path)
        if labelled and not labels and (split not in ("val", "test") or len(files) == 1):
            raise InputError(
                f"{where}: no KEY.cls or KEY.json labels, so it is not a WebDataset. "
                "If it is an archive of folders, unpack it."
            )
        for offset, member in images.items():
            name = f"{file.path}#{member}"
            if labelled and any(map(MASKS.fullmatch, posixpath.basename(member).split(".")[1:-1])):
                skipped.append(Skipped(name, "it is a mask of another image"))
                continue
            own, key = _keys(member)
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


def tar_images(file: Location, offsets: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the members whose data starts at these offsets, seeking past the others."""
    with tarfile.open(fileobj=file.open()) as tar:
        for offset in sorted(offsets):
            tar.fileobj.seek(offset - tarfile.BLOCKSIZE)
            header = tar.fileobj.read(tarfile.BLOCKSIZE)
            yield offset, tar.fileobj.read(tarfile.TarInfo.frombuf(header, "utf-8", "replace").size)


def _index(file: Location) -> tuple[dict[int, str], dict[str, object]]:
    """The images by their offset in the archive, and the labels by key."""
    images: dict[int, str] = {}
    labels: dict[str, object] = {}
    with tarfile.open(fileobj=file.open()) as tar:
        for member in tar:
            name = posixpath.normpath(member.name)
            if not member.isfile() or is_clutter(name):
                continue
            if is_image_name(name):
                images[member.offset_data] = name
            elif name.lower().endswith(".cls"):
                text = _content(tar, member).decode("utf-8-sig").strip()
                labels |= dict.fromkeys(_keys(name), text)
            elif name.lower().endswith(".json"):
                fields = json.loads(_content(tar, member))
                if isinstance(fields, dict) and "split" in fields:
                    labels[f"{_keys(name)[0]}/split"] = fields["split"]
                for field in ("label", "labels", "cls", "class"):
                    if isinstance(fields, dict) and field in fields:
                        for key in _keys(name):
                            labels.setdefault(key, fields[field])
        # tarfile takes an archive that was cut between two members for a whole one.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends early")
    return images, labels


def _keys(member: str) -> tuple[str, str]:
    """Give the name up to its last dot, and its key in WebDataset's sense: up to its first."""
    folder, name = posixpath.split(member)
    return posixpath.splitext(member)[0], f"{folder}/{name.partition('.')[0]}."


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = tar.extractfile(member)
    return stream.read() if stream else b""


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
