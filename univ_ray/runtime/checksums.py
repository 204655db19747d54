"""Checksums of a stage's files, and the damage that they show."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from univ_ray.storage import Location

MARKER = "done.json"
_CHUNK = 2**23
_THREADS = 8


def checksums(folder: Location) -> dict[str, int]:
    """Compute the CRC-32 of each file in the folder itself, its marker aside."""
    files = [folder / info.base_name for info in folder.entries() if info.is_file]
    files = [file for file in files if file.name != MARKER]
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip((file.name for file in files), pool.map(checksum, files), strict=True))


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
