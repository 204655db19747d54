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
from univ_ray.data.layouts.words import FIGURES
from univ_ray.data.options import Options
from univ_ray.data.samples import File
from univ_ray.data.scanner import Scanner
from univ_ray.data.workbooks import WORKBOOK_SUFFIXES
from univ_ray.data.zips import ThroughZips
from univ_ray.errors import InputError
from univ_ray.storage import Location

TABLE_NAME = rf"[^/]*\.(csv|tsv|txt|jsonl?|ndjson|lst|parquet|{'|'.join(WORKBOOK_SUFFIXES)})"
MAX_STRAY_IMAGES = 2  # such as a banner, beside the folders or files that hold the data
MAX_FIGURES = 50  # in a repository's docs
# What operating systems, archivers, Excel and notebooks leave behind.
_CLUTTER = re.compile(r"(^|/)(\.|~\$|__MACOSX/|__pycache__/|@eaDir/|\$RECYCLE\.BIN/)")
_NOT_UTF8 = re.compile(r"[\ud800-\udfff]")  # Python keeps such bytes as surrogates.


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
        files = {file.path: file for file in listed if not is_clutter(file.path)}
        if is_packed([path for path in files if is_image_name(path)]) and not in_zip:
            for path in [path for path in files if path.lower().endswith(".zip")]:
                self.root = ThroughZips.at(self.root)
                del files[path]
                files |= {f.path: f for f in self._walk(self.root / path) if not is_clutter(f.path)}
        return dict(sorted(files.items()))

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
        looked_up = {file.path: file for file in map(_file, unlisted, self.root.infos(unlisted))}
        return [listed.get(path) or looked_up[path] for path in normal]

    def find_holder(self, names: Sequence[str], folders: Iterable[str]) -> str | None:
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
        return (_file(posixpath.relpath(i.path, self.root.path), i) for i in folder.walk())

    def _walk_locally(self) -> Iterator[File]:
        """Enter each folder once: by its own name if it has one here, else by its first link."""
        root = Path(self.root.path)
        seen = set(root.resolve().parents)
        waiting = deque([""])
        while waiting:
            folder = waiting.popleft()
            if (target := (root / folder).resolve()) in seen:
                self.repeated_folders.append(folder.rstrip("/"))
                continue
            seen.add(target)
            for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
                if _NOT_UTF8.search(path := folder + entry.name):
                    raise InputError(f"{os.fsencode(path)!r}: the name is not UTF-8. Rename it.")
                if os.path.isdir(entry):  # noqa: PTH112  A link to itself is neither.
                    if not is_clutter(f"{path}/"):
                        (waiting.append if entry.is_symlink() else waiting.appendleft)(f"{path}/")
                elif os.path.isfile(entry):  # noqa: PTH113
                    yield File(path, f"{entry.stat().st_size}:{entry.stat().st_mtime_ns}")
                elif is_image_name(path):  # a link that leads nowhere
                    yield File(path, "")


def is_packed(images: Sequence[str]) -> bool:
    """Return whether there are so few image files that the data must lie within other files."""
    if len(images) > MAX_FIGURES:
        return False
    loose = [p for p in images if not any(map(FIGURES.fullmatch, p.split("/")[:-1][:2]))]
    return len(loose) <= MAX_STRAY_IMAGES and len(set(map(posixpath.dirname, loose))) <= 1


def _file(path: str, info: FileInfo) -> File:
    return File(path, f"{info.size}:{info.mtime_ns}" if info.is_file else "")
