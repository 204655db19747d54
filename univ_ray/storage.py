"""Paths on any pyarrow file system."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs as arrow_fs

from univ_ray.errors import InputError
from univ_ray.s3 import read_object
from univ_ray.threads import IN_FLIGHT, ahead

REQUEST_BYTES = 2**24
_FEW_FILES = 50


@dataclass(frozen=True)
class Location:
    """A file or folder. It can be pickled, so workers reach the same place as the driver."""

    path: str
    scheme: str
    fs: arrow_fs.FileSystem = field(compare=False, repr=False)
    options: str = ""  # the URI's query, such as `?endpoint_override=...`

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> Location:
        text = os.fspath(where)
        if "://" not in text:
            # Not resolve(): a data set behind a link keeps the link's name.
            path = os.path.normpath(Path(text).expanduser().absolute())
            return cls(Path(path).as_posix(), "", arrow_fs.LocalFileSystem())
        if re.match(r"\w+://[^/@]*:[^@]*@", text):
            raise InputError(
                f"{text.partition('://')[0]}://***@{text.rpartition('@')[2]}: a secret in a path "
                "would be logged. Give it in the environment, or through the machine's role."
            )
        try:
            fs, path = arrow_fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{text.partition('?')[0]}: cannot be opened ({error}).") from error
        scheme = text.partition("://")[0] + "://"
        return cls(path.rstrip("/"), scheme, fs, options="".join(text.partition("?")[1:]))

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, relative: str) -> Location:
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, relative)))

    @property
    def uri(self) -> str:
        """The text that `of` turns into this location again."""
        return f"{self}{self.options}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return self / ".."

    def info(self) -> arrow_fs.FileInfo:
        return self.fs.get_file_info(self.path)

    def infos(self, paths: list[str]) -> list[arrow_fs.FileInfo]:
        """Look up many paths, from this folder, at once."""
        whole = [(self / path).path for path in paths]
        if not self.scheme:
            return self.fs.get_file_info(whole)
        if len(whole) <= _FEW_FILES:
            return list(ahead(self.fs.get_file_info, whole, IN_FLIGHT))
        # A page of a listing stands for a thousand requests. Many small folders are listed as one.
        folders = {posixpath.dirname(path) for path in whole}
        scattered = len(folders) > len(whole) / _FEW_FILES
        if recursive := scattered and bool(above := posixpath.commonpath(folders)):
            folders = {above}
        asked = (arrow_fs.FileSelector(folder, True, recursive) for folder in folders)
        listings = ahead(self.fs.get_file_info, asked, IN_FLIGHT)
        found = {info.path: info for listing in listings for info in listing}
        return [
            found.get(path) or arrow_fs.FileInfo(path, arrow_fs.FileType.NotFound) for path in whole
        ]

    def exists(self) -> bool:
        return self.info().type != arrow_fs.FileType.NotFound

    def is_dir(self) -> bool:
        return self.info().type == arrow_fs.FileType.Directory

    def required(self) -> Location:
        if not self.exists():
            raise InputError(f"{self}: no such file or folder. Check the path.")
        return self

    def entries(self) -> list[arrow_fs.FileInfo]:
        """List what the folder itself holds, by name. A missing one holds nothing."""
        found = self.fs.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True))
        return sorted(found, key=lambda info: info.base_name)

    def children(self) -> list[Location]:
        return [self / info.base_name for info in self.entries()]

    def walk(self) -> list[arrow_fs.FileInfo]:
        """List every file below this folder."""
        found = self.fs.get_file_info(arrow_fs.FileSelector(self.path, recursive=True))
        try:
            return [info for info in found if info.is_file and info.path]
        except UnicodeDecodeError as error:
            message = f"{error.object!r}: the file's name is not UTF-8. Rename it."
            raise InputError(message) from None

    def open(self) -> pa.NativeFile:
        return self.fs.open_input_file(self.path)

    def open_for_a_pass(self) -> IO[bytes]:
        """Open a file that is read forwards in small steps. In a bucket each would be a request."""
        return io.BufferedReader(self.open(), REQUEST_BYTES) if self.scheme else self.open()

    def read_bytes(self) -> bytes:
        """Read all of the file in one request, so that another job cannot replace it halfway."""
        if not self.scheme:
            return Path(self.path).read_bytes()
        is_s3 = isinstance(self.fs, arrow_fs.S3FileSystem)
        if is_s3 and (content := read_object(self.fs, self.path)) is not None:
            return content
        with self.fs.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def write_bytes(self, content: bytes) -> None:
        with self.fs.open_output_stream(self.path, compression=None) as file:
            file.write(content)

    def replace_with(self, content: bytes) -> None:
        """Write the file so that a failure leaves the old one whole."""
        with replacing(self.uri) as unfinished:
            unfinished.write_bytes(content)

    def read_json(self) -> Any:
        """Parse the file, or return None if it is missing or its writer did not finish."""
        try:
            return json.loads(self.read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=1).encode())

    def copy_to(self, other: Location) -> None:
        """Copy a file, or a folder's files, to any file system."""
        (other if self.is_dir() else other.parent).mkdir()
        arrow_fs.copy_files(self.path, other.path, self.fs, other.fs)

    def share_with(self, other: Location) -> None:
        """Give a file that never changes a second name: a hard link where possible, else a copy."""
        other.parent.mkdir()
        other.remove()
        if not (self.scheme or other.scheme):
            with contextlib.suppress(OSError):  # another disk, or one without links
                return os.link(self.path, other.path)
        return self.copy_to(other)

    def mkdir(self) -> None:
        self.fs.create_dir(self.path)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.delete_file(self.path)

    def remove_dir(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.delete_dir(self.path)


def digest(value: Any) -> str:
    """Hash a JSON value into a short, stable name."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def stamps(name: str) -> list[tuple[str, int, int]]:
    """List a model folder's files with sizes and times, to detect a change. A hub name has none."""
    where = Location.of(name)
    return sorted((i.path, i.size, i.mtime_ns) for i in where.walk()) if where.is_dir() else []


def user_cache() -> Path:
    """Return the folder where generated and downloaded data sets are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "univ-ray"


@contextlib.contextmanager
def replacing(where: str | Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `where` only on success, so a failure loses nothing."""
    if (remote := Location.of(where)).scheme:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder) / remote.name
            Location.of(folder).copy_to(remote.parent)
        return
    file = Path(where)
    if file.is_dir():
        raise InputError(f"{file}: this is a folder. Name a file to write.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=file.parent)
    except OSError as error:
        raise InputError(f"{file}: cannot be written ({error.strerror}). Choose another.") from None
    with scratch as folder:
        yield Path(folder) / file.name
        # Also what was written beside it, such as a large ONNX model's weights.
        for written in Path(folder).iterdir():
            written.replace(file.parent / written.name)
