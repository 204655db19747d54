"""Checksums of a stage's files, and the damage that they show."""

import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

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


def damaged_files(folder: Location, recorded: Mapping[str, int] | None) -> list[str]:
    """List the files that are not as `recorded`. Version 0.1.0 recorded none: see if any is cut."""
    if recorded is None:
        return [file.name for file in folder.children() if _is_cut(file)]
    found = checksums(folder)
    return [name for name, value in recorded.items() if found.get(name) != value]


def _is_cut(file: Location) -> bool:
    try:
        if file.name.endswith(".parquet"):
            pq.read_metadata(file.open())
        elif file.name.endswith(".safetensors"):
            with file.open() as stream:
                length = min(int.from_bytes(stream.read(8), "little"), stream.size())
                tensors = json.loads(stream.read(length)).values()
                ends = [tensor["data_offsets"][1] for tensor in tensors if "dtype" in tensor]
                return stream.size() != 8 + length + max(ends, default=0)
    except (ValueError, pa.ArrowException):
        return True
    return False
