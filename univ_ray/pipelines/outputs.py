"""Writing a command's output file."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from univ_ray.errors import InputError
from univ_ray.storage import Location


@contextlib.contextmanager
def replacing(where: str | Path) -> Iterator[Path]:
    """A path to write to. It replaces `file` only on success, so a failure loses nothing."""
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
