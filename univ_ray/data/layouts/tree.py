"""One listing of a data set's files, shared by all the layouts."""

import os
import posixpath
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from pyarrow.fs import FileInfo

from univ_ray.data.images import is_image_name
from univ_ray.data.options import Options
from univ_ray.data.samples import File
from univ_ray.data.scanner import Scanner
from univ_ray.data.zips import ThroughZips
from univ_ray.errors import InputError
from univ_ray.storage import Location

# What operating systems, archivers and notebooks leave behind.
_CLUTTER = re.compile(r"(^|/)(\.|__MACOSX/|__pycache__/|@eaDir/|\$RECYCLE\.BIN/)")
_CARD_PICTURES = 2  # that may lie beside shards or archives


def is_clutter(path: str) -> bool:
    return _CLUTTER.search(path) is not None


class Tree:
    """The files below `root`, by their relative paths."""

    def __init__(
        self, root: Location, options: Options | None = None, scanner: Scanner | None = None
    ) -> None:
        self.root = root
        self.scanner = scanner or Scanner()
        self.options = options or Options()
        self.explained: set[str] = set()  # the tables and archives that a reading has used
        self.repeated_folders: list[str] = []

    @cached_property
    def files(self) -> dict[str, File]:
        in_zip = isinstance(self.root, ThroughZips) and self.root.inside()
        listed = self._walk(self.root) if self.root.scheme or in_zip else self._walk_locally()
        found = {file.path: file for file in listed if not is_clutter(file.path)}
        if is_packed([path for path in found if is_image_name(path)]) and not in_zip:
            for path in [path for path in found if path.lower().endswith(".zip")]:
                self.root = ThroughZips.at(self.root)
                del found[path]
                found |= {f.path: f for f in self._walk(self.root / path) if not is_clutter(f.path)}
        return dict(sorted(found.items()))

    @cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if is_image_name(path)]

    @cached_property
    def others(self) -> list[str]:
        return [path for path in self.files if not is_image_name(path)]

    def find(self, pattern: str) -> list[str]:
        """List the files, images aside, whose last path parts match `pattern` in any case."""
        matches = re.compile(f"(^|/)({pattern})$", re.IGNORECASE).search
        return [path for path in self.others if matches(path)]

    def stat(self, paths: Iterable[str]) -> list[File]:
        """Look files up without listing the folder. They may be missing, or lie outside it."""
        inside = self.root.path + "/"
        normal = [posixpath.normpath(path).removeprefix(inside) for path in paths]
        listed = vars(self).get("files", {})
        unlisted = [path for path in normal if path not in listed]
        found = dict(zip(unlisted, map(_file, unlisted, self.root.infos(unlisted)), strict=True))
        return [listed.get(path) or found[path] for path in normal]

    def holder(self, names: Sequence[str], folders: Iterable[str]) -> str | None:
        """Find the folder that holds most of a sample of the named files, if any holds one."""
        sample = names[:: max(1, len(names) // 20)]
        hits = {}
        for folder in folders:
            files = self.stat(posixpath.join(folder, name) for name in sample)
            hits[folder] = sum(bool(file.stamp) for file in files)
            if hits[folder] == len(sample):  # In a bucket, each further look costs requests.
                break
        return max(filter(hits.__getitem__, hits), key=hits.__getitem__, default=None)

    def _walk(self, folder: Location) -> Iterator[File]:
        return (_file(posixpath.relpath(one.path, self.root.path), one) for one in folder.walk())

    def _walk_locally(self) -> Iterator[File]:
        """Enter each folder once: by its own name if it has one here, else by its first link."""

        def identity(folder: Path) -> tuple[int, int]:
            return (status := folder.stat()).st_dev, status.st_ino

        root = Path(self.root.path)
        seen = set(map(identity, root.resolve().parents))
        waiting = deque([""])
        while waiting:
            folder = waiting.popleft()
            if identity(root / folder) in seen:
                self.repeated_folders.append(folder.rstrip("/"))
                continue
            seen.add(identity(root / folder))
            for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
                path = _checked(folder + entry.name)
                if os.path.isdir(entry):  # noqa: PTH112  A link to itself is neither.
                    if not is_clutter(f"{path}/"):
                        (waiting.append if entry.is_symlink() else waiting.appendleft)(f"{path}/")
                elif os.path.isfile(entry):  # noqa: PTH113
                    yield File(path, f"{entry.stat().st_size}:{entry.stat().st_mtime_ns}")
                elif is_image_name(path):  # a link that leads nowhere
                    yield File(path, "")


def is_packed(images: Sequence[str]) -> bool:
    """Say whether there are so few loose images that the data must lie within other files."""
    return len(images) <= _CARD_PICTURES and not any("/" in path for path in images)


def _checked(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{os.fsencode(path)!r}: the file's name is not UTF-8. Rename it."
        ) from None
    return path


def _file(path: str, info: FileInfo) -> File:
    return File(path, f"{info.size}:{info.mtime_ns}" if info.is_file else "")
