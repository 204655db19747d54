"""WebDataset tars: KEY.jpg beside KEY.cls, or beside KEY.json with a label in it."""

import json
import posixpath
import tarfile
from collections.abc import Iterator

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.tree import Tree, is_clutter
from univ_ray.data.samples import Sample, Samples, Skipped, Task, collect, split_of_file
from univ_ray.data.tables import read_text
from univ_ray.errors import InputError
from univ_ray.storage import Location

TAR_NAME = r"[^/]*\.(tar|tar\.gz|tgz)"


def read_webdataset(tree: Tree, files: list[str], labelled: bool = True) -> Samples:
    names = _class_names(tree, files[0])
    samples, skipped = [], []
    named: set[str] = set()
    task: Task = "single-label"
    for file in tree.stat(files):
        where = tree.root / file.path
        try:
            images, labels = _index(where)
        except (tarfile.TarError, EOFError, ValueError) as error:
            raise InputError(f"{where}: damaged ({error}). Fetch or write it again.") from None
        if labelled and not labels:
            raise InputError(
                f"{where}: no KEY.cls or KEY.json labels, so it is not a WebDataset. "
                "If it is an archive of folders, unpack it."
            )
        for offset, member in images.items():
            name = f"{file.path}#{member}"
            label = labels.get(_key(member)) if labelled else []
            if label is None or label == "":
                skipped.append(Skipped(name, "it has no class"))
                continue
            if isinstance(label, list):
                task = "multi-label"
            found = [str(one) for one in (label if isinstance(label, list) else [label])]
            if names and any(one.isdecimal() and one not in names for one in found):
                raise InputError(f"{where}: the label of {member}, {label}, has no class name.")
            named.update(names.keys() & found)
            found = [names.get(one, one) for one in found]
            samples.append(Sample(name, file, found, split_of_file(file.path), part=offset))
    return collect(tree.root, samples, task, skipped, _spare_names(names, named))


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
                labels[_key(name)] = _content(tar, member).decode("utf-8-sig").strip()
            elif name.lower().endswith(".json"):
                fields = json.loads(_content(tar, member))
                for field in ("label", "labels", "cls", "class"):
                    if isinstance(fields, dict) and field in fields:
                        labels.setdefault(_key(name), fields[field])
        # tarfile takes an archive that was cut between two members for a whole one.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends early")
    return images, labels


def _key(member: str) -> str:
    return posixpath.splitext(member)[0]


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
                return {str(index): line for index, line in enumerate(lines)}
    return {}
