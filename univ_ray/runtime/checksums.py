"""Checksums of a stage's files, and the damage that they show."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from univ_ray.storage import Location

MARKER = "done.json"
_CHUNK = 2**23
_THREADS = 8


def checksums(folder: Location, known: Mapping[str, int] | None = None) -> dict[str, int]:
    """Give the CRC-32 of each file in the folder itself, its marker aside.

    Files whose checksums are `known` are not read.
    """
    known = known or {}

    def look_up(name: str) -> int:
        return known[name] if name in known else checksum(folder / name)

    files = (info.base_name for info in folder.entries() if info.is_file)
    names = [name for name in files if name != MARKER]
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(look_up, names), strict=True))


def write_with_checksum(file: Location, content: bytes) -> int:
    """Write a file and return its checksum, so that nobody need read it back for that."""
    file.write_bytes(content)
    return zlib.crc32(content)


def checksum(file: Location) -> int:
    total = 0
    with file.open() as stream:
        while chunk := stream.read_buffer(_CHUNK):
            total = zlib.crc32(chunk, total)
    return total


def damaged_files(folder: Location, recorded: Mapping[str, int]) -> list[str]:
    """List the files that are missing, or whose checksums are not as `recorded`."""
    actual = checksums(folder)
    return [name for name, value in recorded.items() if actual.get(name) != value]
