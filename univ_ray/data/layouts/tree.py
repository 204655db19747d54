"""One listing of a data set's files, shared by all the layouts."""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from pyarrow.fs import FileInfo

from univ_ray.data.images import is_image_name
from univ_ray.data.samples import File
from univ_ray.storage import Location

# What operating systems, archivers and notebooks leave behind.
_CLUTTER = re.compile(r"(^|/)(\.|__MACOSX/|__pycache__/|@eaDir/|\$RECYCLE\.BIN/)")


def is_clutter(path: str) -> bool:
    return _CLUTTER.search(path) is not None


class Tree:
    """The files below `root`, by their relative paths."""

    def __init__(self, root: Location, group_column: str | None = None) -> None:
        self.root = root
        self.group_column = group_column  # in its tables, if the user names one

    @cached_property
    def files(self) -> dict[str, File]:
        found = {posixpath.relpath(info.path, self.root.path): info for info in self.root.walk()}
        if not self.root.scheme:
            # pyarrow passes over links that lead nowhere, and those are missing images.
            for folder, _, names in os.walk(self.root.path, followlinks=True):
                for path in (f"{folder}/{name}"[len(self.root.path) + 1 :] for name in names):
                    if is_image_name(path) and path not in found:
                        found[path] = FileInfo(path)
        return {path: _file(path, found[path]) for path in sorted(found) if not is_clutter(path)}

    @cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if is_image_name(path)]

    @cached_property
    def _others(self) -> list[str]:
        return [path for path in self.files if not is_image_name(path)]

    def find(self, pattern: str) -> list[str]:
        """List the files, images aside, whose last path parts match `pattern` in any case."""
        matches = re.compile(f"(^|/)({pattern})$", re.IGNORECASE).search
        return [path for path in self._others if matches(path)]

    def stat(self, paths: Iterable[str]) -> list[File]:
        """Look files up without listing the folder. They may be missing, or lie outside it."""
        normal = [posixpath.normpath(path) for path in paths]
        infos = self.root.fs.get_file_info([(self.root / path).path for path in normal])
        inside = self.root.path + "/"
        return [_file(p.removeprefix(inside), info) for p, info in zip(normal, infos, strict=True)]

    def locate(self, names: Sequence[str], folders: Iterable[str]) -> list[File]:
        """Find the named files, in whichever of the folders holds most of a sample of them."""
        sample = names[:: max(1, len(names) // 20)]

        def hits(folder: str) -> int:
            return sum(bool(f.stamp) for f in self.stat(posixpath.join(folder, n) for n in sample))

        folder = max(folders, key=hits)
        return self.stat(posixpath.join(folder, name) for name in names)


def _file(path: str, info: FileInfo) -> File:
    return File(path, f"{info.size}:{info.mtime_ns}" if info.is_file else "")
