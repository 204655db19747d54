"""WebDataset tars: KEY.jpg beside KEY.cls, or beside KEY.json with a label in it."""

import contextlib
import json
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.columns import label_samples
from univ_ray.data.layouts.group_columns import add_groups
from univ_ray.data.layouts.labels import name_classes
from univ_ray.data.layouts.table import Column, Table
from univ_ray.data.layouts.tree import Tree, is_clutter
from univ_ray.data.layouts.words import MASKS
from univ_ray.data.samples import File, Listing, Sample, Skipped, split_named, split_of_file
from univ_ray.data.tables import read_text
from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.threads import IN_FLIGHT, ahead

TAR_NAME = r"[^/]*\.(tar|tar\.gz|tgz)"
_FORMAT = 3
_LABEL_FIELDS = ("label", "labels", "cls", "class")
_LARGE_BYTES = 2**30
_FEW_MEMBERS = 32
_LONGEST_ID = 100  # characters

Index = list[tuple[int, str, dict[str, Any]]]  # each image's offset, name, label and short fields


def read_webdataset(tree: Tree, paths: list[str], labelled: bool = True) -> Listing:
    tree.explained.update(paths)
    listing = Listing("as a WebDataset")
    records, masks = [], []
    tars = tree.stat(paths)
    for file, index in zip(tars, _cached_indexes(tree, tars), strict=True):
        split = split_of_file(file.path)
        needs_labels = labelled and (split not in ("val", "test") or len(paths) == 1)
        if needs_labels and not any("label" in record for _, _, record in index):
            raise InputError(
                f"{tree.root / file.path}: no KEY.cls or KEY.json labels, so it is not a "
                "WebDataset. If it is an archive of folders, unpack it."
            )
        for offset, member, record in index:
            name = f"{file.path}#{member}"
            if labelled and any(map(MASKS.fullmatch, posixpath.basename(member).split(".")[1:-1])):
                masks.append(Skipped(name, "it is a mask of another image"))
            else:
                stated = split_named(str(record.get("split")))
                listing.samples.append(Sample(name, file, [], stated or split, part=offset))
                records.append(record)
    if not labelled:
        return listing

    headers = dict.fromkeys(["label", *(field for record in records for field in record)])
    cells = {header: [record.get(header) for record in records] for header in headers}
    cells["label"], notes = _name_labels(cells["label"], tree, paths[0])
    columns = [Column(number, *column) for number, column in enumerate(cells.items(), start=1)]
    table = Table(tree.root / paths[0], tree.options, range(len(records)), columns)
    table.ids, table.splits = [s.id for s in listing.samples], [s.split for s in listing.samples]
    table.label_columns, table.labels_are_stated = columns[:1], True
    listing = label_samples(table, listing.samples, listing.how)
    listing.skipped += masks
    listing.notes += notes
    add_groups(listing, [table])
    return listing


def _name_labels(cells: list[Any], tree: Tree, tar: str) -> tuple[list[Any], list[str]]:
    """Replace label n by line n of classnames.txt, if there is one. Also return any note."""
    folders = (tree.root / posixpath.dirname(tar), tree.root)
    files = (folder / name for folder in folders for name in ("classnames.txt", "classes.txt"))
    if not (file := next((file for file in files if file.exists()), None)):
        return cells, []
    names = list(filter(None, map(str.strip, read_text(file).splitlines())))
    cells = [int(cell) if str(cell).isdecimal() else cell for cell in cells]
    labels = (label for cell in cells for label in (cell if isinstance(cell, list) else [cell]))
    highest = max((label for label in labels if isinstance(label, int)), default=len(names))
    notes = []
    if highest < len(names) - 1:  # Shards that lack the last class look the same as a title.
        notes.append(
            f"It lists {len(names):,} class names, but its highest label is {highest}. Label 0 is "
            f"read as {names[0]!r}: if that line is a title, delete it, or every name is wrong."
        )
    return name_classes(cells, names, tree.root / tar), notes


def _cached_indexes(tree: Tree, files: Sequence[File]) -> list[Index]:
    """Return each tar's index. Making one reads all of the tar, so it is cached."""
    is_large = sum(file.size for file in files) > _LARGE_BYTES
    tars = [tree.root / file.path for file in files]
    keys = ([_FORMAT, tar.uri, file.stamp] for tar, file in zip(tars, files, strict=True))
    caches = [tree.scanner.memory(key, "json", is_large) for key in keys]
    known = list(ahead(Location.read_json, caches, IN_FLIGHT))
    new = [number for number, index in enumerate(known) if index is None]
    made = tree.scanner.map(_index, [tars[number] for number in new], tree.root, is_large)
    for number, index in zip(new, made if new else (), strict=True):
        known[number] = index
        with contextlib.suppress(OSError, InputError):
            caches[number].replace_with(json.dumps(index).encode())
    return known


def is_compressed(file: Location) -> bool:
    try:
        tarfile.open(fileobj=file.open(), mode="r:").close()
    except tarfile.ReadError:
        return True
    return False


def tar_images(file: Location, offsets: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the members whose data starts at these offsets, seeking past the others."""
    compressed = is_compressed(file)
    with (
        file.open_for_a_pass() if compressed or len(offsets) > _FEW_MEMBERS else file.open() as raw
    ):
        tar = tarfile.open(fileobj=raw).fileobj if compressed else raw  # noqa: SIM115
        for offset in sorted(offsets):
            tar.seek(offset - tarfile.BLOCKSIZE)
            header = tar.read(tarfile.BLOCKSIZE)
            yield offset, tar.read(tarfile.TarInfo.frombuf(header, "utf-8", "replace").size)


def _index(file: Location) -> Index:
    try:
        with tarfile.open(fileobj=file.open_for_a_pass()) as tar:
            return _members(tar)
    except (tarfile.TarError, EOFError, ValueError) as error:
        raise InputError(f"{file}: damaged ({error}). Fetch or write it again.") from None


def _members(tar: tarfile.TarFile) -> Index:
    images = []
    records: dict[str, dict[str, Any]] = defaultdict(dict)
    for member in tar:
        name = posixpath.normpath(member.name)
        if not member.isfile() or is_clutter(name):
            continue
        if is_image_name(name):
            images.append((member.offset_data, name))
        elif name.lower().endswith((".cls", ".json")) and (stream := tar.extractfile(member)):
            text = stream.read().decode("utf-8-sig")
            for key in _keys(name):
                if name.lower().endswith(".cls"):
                    records[key]["label"] = text.strip()
                else:
                    records[key] = _keep_short_fields(json.loads(text)) | records[key]
    # tarfile takes an archive that was cut between two members for a whole one.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early")
    return [
        (offset, name, dict(field for key in _keys(name) for field in records[key].items()))
        for offset, name in images
    ]


def _keep_short_fields(content: Any) -> dict[str, Any]:
    fields = content if isinstance(content, dict) else {}
    short = {
        field: value
        for field, value in fields.items()
        if isinstance(value, str | int) and len(str(value)) <= _LONGEST_ID
        if field not in _LABEL_FIELDS
    }
    labels = [fields[name] for name in _LABEL_FIELDS if name in fields]
    return short | {"label": labels[0]} if labels else short


def _keys(member: str) -> list[str]:
    """Return the name up to its first dot, as WebDataset has it, and up to its last."""
    folder, name = posixpath.split(member)
    bare = posixpath.splitext(member)[0]
    # `a.1.jpg` without its `a.1.cls` must not get the label of `a.2.cls`.
    is_numbered = "." in name.rpartition(".")[0] and bare.rpartition(".")[2].isdecimal()
    return [bare] if is_numbered else [f"{folder}/{name.partition('.')[0]}.", bare]
