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
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pyarrow as pa
from pyarrow import fs as arrow_fs

from univ_ray.errors import InputError
from univ_ray.threads import IN_FLIGHT, ahead

REQUEST_BYTES = 2**24
_FEW_FILES = 50
_READ_ATTEMPTS = 10
_S3_RETRIES = 10  # Their pauses double from 50 ms, and add up to 26 seconds.


class _RetryingS3(arrow_fs.S3FileSystem):
    """S3 that waits out throttling. pyarrow's own class loses its retries when it is pickled."""

    def __init__(self, options: dict[str, Any]) -> None:
        # Not the standard strategy, whose quota of retries a few dozen threads use up at once.
        super().__init__(**options, retry_strategy=arrow_fs.AwsDefaultS3RetryStrategy(_S3_RETRIES))

    @classmethod
    def like(cls, fs: arrow_fs.S3FileSystem) -> _RetryingS3:
        _, (options,) = arrow_fs.S3FileSystem.__reduce__(fs)
        return cls(options)

    def __reduce__(self) -> tuple[Any, ...]:
        _, arguments = super().__reduce__()
        return _RetryingS3, arguments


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
        if text.startswith("file://"):
            text = url2pathname(urlsplit(text).path)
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
        if isinstance(fs, arrow_fs.S3FileSystem):
            fs = _RetryingS3.like(fs)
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
        """Look up many paths, relative to this folder, with few requests."""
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
        selectors = (arrow_fs.FileSelector(folder, True, recursive) for folder in folders)
        listings = ahead(self.fs.get_file_info, selectors, IN_FLIGHT)
        by_path = {info.path: info for listing in listings for info in listing}
        return [
            by_path.get(path) or arrow_fs.FileInfo(path, arrow_fs.FileType.NotFound)
            for path in whole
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
        """List the folder's files and subfolders, sorted by name. A missing folder has none."""
        infos = self.fs.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True))
        return sorted(infos, key=lambda info: info.base_name)

    def children(self) -> list[Location]:
        return [self / info.base_name for info in self.entries()]

    def walk(self) -> list[arrow_fs.FileInfo]:
        """List every file below this folder."""
        infos = self.fs.get_file_info(arrow_fs.FileSelector(self.path, recursive=True))
        try:
            return [info for info in infos if info.is_file and info.path]
        except UnicodeDecodeError as error:
            message = f"{error.object!r}: the file's name is not UTF-8. Rename it."
            raise InputError(message) from None

    def open(self) -> pa.NativeFile:
        return self.fs.open_input_file(self.path)

    def open_for_a_pass(self) -> IO[bytes]:
        """Open a file that is read forwards in small steps. In a bucket each would be a request."""
        return io.BufferedReader(self.open(), REQUEST_BYTES) if self.scheme else self.open()

    def read_bytes(self) -> bytes:
        """Read one whole version of the file, even if another job replaces it meanwhile."""
        if not self.scheme:
            return Path(self.path).read_bytes()
        # pyarrow asks for the size and then for that many bytes, which cuts a file that has grown.
        for _ in range(_READ_ATTEMPTS):
            with self.open() as file:
                content = file.read()
            if len(content) == self.info().size:
                return content
        raise OSError(f"{self}: it kept changing while it was read")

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


def user_cache() -> Path:
    """Return the folder where generated and downloaded data sets are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "univ-ray"


@contextlib.contextmanager
def scratch_folder(folder: Location) -> Iterator[Path]:
    """Yield a temporary local folder for files bound for `folder`: inside it, if it is local."""
    try:
        if not folder.scheme:
            Path(folder.path).mkdir(parents=True, exist_ok=True)
        parent = None if folder.scheme else folder.path
        scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=parent)
    except OSError as error:
        message = f"{folder}: cannot be written ({error.strerror}). Choose another."
        raise InputError(message) from None
    with scratch as path:
        yield Path(path)


@contextlib.contextmanager
def replacing(where: str | Path) -> Iterator[Path]:
    """Yield a local path to write to. It replaces `where` only if the block succeeds.

    This is for our own caches. A file that the user names goes through `jobs.outputs`.
    """
    file = Location.of(where)
    with scratch_folder(file.parent) as scratch:
        yield (written := scratch / file.name)
        if file.scheme:
            Location.of(written).copy_to(file)
        else:
            written.replace(file.path)
