"""Reading a tar of images and labels: its index, which is remembered, and its members."""

import contextlib
import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.tree import Tree, is_clutter
from univ_ray.data.samples import File
from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.threads import IN_FLIGHT, ahead

_FORMAT = 1
_LARGE_BYTES = 2**30
_FEW_MEMBERS = 32


class Index(NamedTuple):
    images: list[tuple[int, str]]  # by their offset in the archive
    labels: dict[str, object]  # by key


def indexes(tree: Tree, files: Sequence[File]) -> Iterator[Index]:
    """Yield each tar's index. Making one reads all of the tar, so that is done only once."""
    is_large = sum(file.size for file in files) > _LARGE_BYTES
    tars = [tree.root / file.path for file in files]
    keys = ([_FORMAT, tar.uri, file.stamp] for tar, file in zip(tars, files, strict=True))
    memories = [tree.scanner.memory(key, "json", is_large) for key in keys]
    known = list(ahead(Location.read_json, memories, IN_FLIGHT))
    new = [number for number, index in enumerate(known) if index is None]
    made = tree.scanner.map(_index, [tars[number] for number in new], tree.root, is_large)
    for number, index in zip(new, made if new else (), strict=True):
        known[number] = index
        with contextlib.suppress(OSError, InputError):
            memories[number].replace_with(json.dumps(index).encode())
    return (Index(*index) for index in known)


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
    labels: dict[str, object] = {}
    for member in tar:
        name = posixpath.normpath(member.name)
        if not member.isfile() or is_clutter(name):
            continue
        if is_image_name(name):
            images.append((member.offset_data, name))
        elif name.lower().endswith(".cls"):
            text = _content(tar, member).decode("utf-8-sig").strip()
            labels |= dict.fromkeys(keys_of(name), text)
        elif name.lower().endswith(".json"):
            fields = json.loads(_content(tar, member))
            if isinstance(fields, dict) and "split" in fields:
                labels[f"{keys_of(name)[0]}/split"] = fields["split"]
            for field in ("label", "labels", "cls", "class"):
                if isinstance(fields, dict) and field in fields:
                    for key in keys_of(name):
                        labels.setdefault(key, fields[field])
    # tarfile takes an archive that was cut between two members for a whole one.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early")
    return Index(images, labels)


def keys_of(member: str) -> tuple[str, str]:
    """Give the name up to its last dot, and its key in WebDataset's sense: up to its first."""
    folder, name = posixpath.split(member)
    return posixpath.splitext(member)[0], f"{folder}/{name.partition('.')[0]}."


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = tar.extractfile(member)
    return stream.read() if stream else b""
