"""Reading zip archives in place, as if they were folders."""

import posixpath
import re
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
from pyarrow.fs import FileInfo, FileType

from univ_ray.errors import InputError
from univ_ray.storage import Location

MAX_MEMBER_BYTES = 2**30
_ZIP = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError)


@dataclass(frozen=True)
class _Archive:
    reader: zipfile.ZipFile
    members: dict[str, zipfile.ZipInfo]
    folders: set[str]


@dataclass(frozen=True)
class ThroughZips(Location):
    """A place on whose path there may be a zip archive. It is only read."""

    @classmethod
    def at(cls, where: Location) -> "ThroughZips":
        return cls(where.path, where.scheme, where.fs, where.options)

    def inside(self) -> tuple[_Archive, str] | None:
        """Return the archive that holds it, and its name there."""
        for match in _ZIP.finditer(self.path):
            file = Location(self.path[: match.end()], self.scheme, self.fs)
            if (info := file.info()).is_file:
                return _open_archive(file, info.size, info.mtime_ns), self.path[match.end() + 1 :]
        return None

    def info(self) -> FileInfo:
        if not (inside := self.inside()):
            return super().info()
        archive, name = inside
        if name in archive.members:
            return _info(self.path, archive.members[name])
        is_folder = name in archive.folders
        return FileInfo(self.path, FileType.Directory if is_folder else FileType.NotFound)

    def infos(self, paths: list[str]) -> list[FileInfo]:
        return [(self / path).info() for path in paths]

    def walk(self) -> list[FileInfo]:
        if not (inside := self.inside()):
            return super().walk()
        archive, folder = inside
        prefix = f"{folder}/" if folder else ""
        below = (pair for pair in archive.members.items() if pair[0].startswith(prefix))
        return [_info(f"{self.path}/{name.removeprefix(prefix)}", member) for name, member in below]

    def read_bytes(self) -> bytes:
        return self.open().read() if self.inside() else super().read_bytes()

    def open(self) -> pa.NativeFile:
        if not (inside := self.inside()):
            return super().open()
        archive, name = inside
        if name not in archive.members:
            raise FileNotFoundError(self.path)
        if archive.members[name].file_size > MAX_MEMBER_BYTES:
            raise InputError(f"{self}: larger than the limit of 1 GiB in a zip archive. Unpack it.")
        try:
            return pa.BufferReader(archive.reader.read(archive.members[name]))
        except _DAMAGE as error:
            raise InputError(f"{self}: cannot be read ({error}). Unpack the archive.") from None


def through_zips(where: Location) -> Location:
    return ThroughZips.at(where) if _ZIP.search(where.path) else where


def _info(path: str, member: zipfile.ZipInfo) -> FileInfo:
    return FileInfo(path, FileType.File, size=member.file_size, mtime_ns=member.CRC)


@lru_cache(maxsize=64)
def _open_archive(file: Location, size: int, changed: int) -> _Archive:
    try:
        reader = zipfile.ZipFile(file.open(), metadata_encoding="utf-8")
    except _DAMAGE as error:
        raise InputError(f"{file}: not a readable zip archive ({error}). Unpack it.") from None
    files = (member for member in reader.infolist() if not member.is_dir())
    # Normalised below a root, so that no name leads out of the archive.
    members = {
        posixpath.normpath(f"/{member.filename}".replace("\\", "/")).lstrip("/"): member
        for member in files
    }
    folders = {name[: slash.start()] for name in members for slash in re.finditer("/", name)}
    return _Archive(reader, members, folders | {""})
