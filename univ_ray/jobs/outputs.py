"""Writing results without losing a file.

Every command writes through `Output`, which keeps a record of its files' checksums. A file is
replaced or deleted only if the record shows that we wrote it and that nobody has changed it since,
and never if the command reads it.
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from univ_ray.data.options import split_options
from univ_ray.errors import InputError, check_format
from univ_ray.models.names import members
from univ_ray.runtime.checksums import checksum
from univ_ray.storage import Location, replacing, scratch_folder

RECORD_FILE = ".univ-ray.json"
RECORD_FORMAT = 1


@dataclass
class Record:
    """What we have written in a folder. Its paths are relative, so the folder can be moved."""

    # While a file is being replaced, it has two checksums: the old one and the new one.
    files: dict[str, list[int]] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)  # by folder; see `jobs.saved_models`


class Inputs:
    """What a command reads, as the user named it: data sets, and `others` (files and models)."""

    def __init__(self, data: Iterable[str | None] = (), others: Iterable[str | None] = ()) -> None:
        self.data = [path for path in data if path]
        self._places: list[Location] = []
        self._others = [Location.of(part) for name in others if name for part in members(name)]
        for path, options in map(split_options, self.data):
            self._places.append(where := Location.of(path))
            if table := options.values.get("table"):
                self._others += [Location.of(table), where / table]

    @cached_property
    def data_folders(self) -> list[Location]:
        """The folders that are searched for images, with those that their links lead to."""
        folders = [where for where in self._places if where.is_dir()]
        return [*folders, *(linked for folder in folders for linked in _linked_folders(folder))]

    @cached_property
    def _protected(self) -> list[Location]:
        files = [where for where in (*self._places, *self._others) if where.info().is_file]
        return [*files, *(where for where in self._others if (where / "model.json").exists())]

    def check_outside_data(self, where: Location, option: str) -> None:
        """Refuse a place where the next command would take our files for data."""
        for folder in self.data_folders:
            if lies_within(where, folder):
                raise InputError(
                    f"{where}: writing there would put results among the data in {folder}. "
                    f"Choose a place outside it for {option}."
                )

    def check_not_read(self, file: Location, option: str) -> None:
        """Refuse to write a file that is an input, or is part of an input model."""
        if any(lies_within(file, where) for where in self._protected):
            raise InputError(
                f"{file}: it is an input, and this command would write over it. "
                f"Choose another {option}."
            )


class Output:
    """A folder that a command writes into. `option` is the flag that messages tell to change."""

    def __init__(
        self, folder: Location, inputs: Inputs, option: str = "--out", record: str = RECORD_FILE
    ) -> None:
        self.folder = folder
        self.inputs = inputs
        self.option = option
        self.record_file = folder / record
        stored = self.record_file.read_json() if self.record_file.info().is_file else None
        self.record = Record()
        if isinstance(stored, dict):
            check_format(stored.get("format"), RECORD_FORMAT, self.record_file)
            self.record = Record(stored["files"], stored["models"])

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless each of these files is absent, or is ours, unchanged and no input."""
        names = list(names)
        for name in dict.fromkeys(map(posixpath.dirname, names)):
            self._check_is_folder(name)
        for name, info in zip(names, self.folder.infos(names), strict=True):
            file = self.folder / name
            if not info.is_file:
                if file.is_dir():
                    raise InputError(f"{file}: this is a folder. Choose another {self.option}.")
                continue
            self.inputs.check_not_read(file, self.option)
            if name not in self.record.files:
                cause = "it exists, and univ-ray has no record of writing it"
            elif checksum(file) not in self.record.files[name]:
                cause = "it has changed since univ-ray wrote it"
            else:
                continue
            raise InputError(
                f"{file}: {cause}, so it is not replaced. "
                f"Move or delete it, or choose another {self.option}."
            )

    def _check_is_folder(self, name: str) -> None:
        for part in (name, *map(str, Path(name).parents)):
            if (self.folder / part).info().is_file:
                raise InputError(
                    f"{self.folder / part}: this is a file, and a folder is needed there. "
                    f"Move it, or choose another {self.option}."
                )

    @contextlib.contextmanager
    def writing(self, supersedes: Iterable[str] = ()) -> Iterator[Location]:
        """Yield an empty local folder, whose files move into the output if the block succeeds.

        Our earlier files that are named in `supersedes`, and are not written again, are deleted.
        """
        with scratch_folder(self.folder) as path:
            yield (scratch := Location.of(path))
            self._install(scratch, supersedes)

    def _install(self, scratch: Location, supersedes: Iterable[str]) -> None:
        names = [posixpath.relpath(info.path, scratch.path) for info in scratch.walk()]
        names.sort(key=lambda name: (name.endswith("model.json"), name))  # It lists the others.
        files = self.record.files
        stale = [name for name in supersedes if name in files and name not in names]
        self.check([*names, *stale])  # Again: hours may have passed since the first check.

        # The record allows both versions first, so that a kill at any point leaves it true.
        new = {name: [checksum(scratch / name)] for name in names}
        files |= {name: sorted({*files.get(name, ()), *new[name]}) for name in names}
        self._save_record()
        for name in names:
            with replacing((self.folder / name).uri) as unfinished:
                (scratch / name).share_with(Location.of(unfinished))
        for name in stale:
            (self.folder / name).remove()
            files.pop(name, None)
        files |= new
        self._save_record()

    def _save_record(self) -> None:
        content = {"format": RECORD_FORMAT, **asdict(self.record)}
        self.record_file.replace_with(json.dumps(content).encode())


class OutputFile:
    """A single file that a command writes. Creating this refuses a file that is not ours.

    Its record is a hidden file beside it. `side_files` are the suffixes that a library may add to
    its name for further files.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        inputs: Inputs,
        option: str = "--out",
        side_files: Sequence[str] = (),
    ) -> None:
        self.file = file = Location.of(path)
        self._output = Output(file.parent, inputs, option, f".{file.name}{RECORD_FILE}")
        inputs.check_outside_data(file, option)
        self._output.check(file.name + suffix for suffix in ("", *side_files))

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a local path to write to. It becomes the file if the block succeeds."""
        with self._output.writing(supersedes=list(self._output.record.files)) as scratch:
            yield Path(scratch.path, self.file.name)


def lies_within(inner: Location, outer: Location) -> bool:
    """Say whether a path is `outer` or lies below it, whatever links lead to either."""
    if inner.scheme or outer.scheme:
        return f"{inner}/".startswith(f"{outer}/")
    if not outer.exists():
        return False
    path = Path(os.path.realpath(inner.path))
    return any(part.exists() and part.samefile(outer.path) for part in (path, *path.parents))


def _linked_folders(root: Location) -> Iterator[Location]:
    """Yield the folders that links below `root` lead to, as a listing of its images would."""
    if root.scheme:
        return
    seen = set(map(str, Path(root.path).resolve().parents))
    for folder, subfolders, _ in os.walk(root.path, followlinks=True):
        if (target := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(target)
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if Path(folder).is_symlink():
            yield Location.of(folder)
