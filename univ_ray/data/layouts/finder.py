"""Finding the images that a table names: with or without a suffix, from wherever it was written."""

import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple
from urllib.parse import unquote

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.extras import find_masks
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.layouts.words import MASKS
from univ_ray.data.samples import File, split_of_file, stem
from univ_ray.errors import InputError, some

Key = tuple[str, ...]  # a path's parts, without the suffix, the letter case and the Unicode form
_ELSEWHERE = re.compile(r"/|~|\.\./|\w+:/")
_UPLOADED = re.compile(r"(?<=/upload/)(\d+/)[0-9a-f]{8}-")  # Label Studio renames its files.
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_ZEROS = re.compile(r"(^|/)0*(\d{1,20})(?:\.0)?$")  # A spreadsheet turns the id 0012 into 12.
_MOST_NAMESAKES = 64


class _Match(NamedTuple):
    path: str
    home: str  # the folder from which the name, or its end, leads to it


class Finder:
    """Matches the names in a table to the images of a tree, by the ends of their paths."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    @cached_property
    def masks(self) -> set[str]:
        return find_masks(self.tree)

    def names_image(self, cell: object) -> bool:
        return bool(self._ending_in(_key(str(cell))[-1:]))

    def is_path(self, text: str) -> bool:
        """Return whether all of the text, spaces included, is the end of an image's path."""
        return bool(self._ending_in(_key(text)))

    def find(
        self, names: Sequence[str], folders: Sequence[str], splits: Sequence[str] = ()
    ) -> list[File]:
        """Return each name's file, with no stamp if it is missing.

        Names lead from one of `folders`, of which the first is the table's own. Those that do not
        are looked for among all the images. The rows' `splits` then decide between namesakes.
        """
        tree, here = self.tree, folders[0]
        root = tree.options["root"]
        if (folder := tree.find_holder(names, [root] if root else folders)) is not None:
            files = self._look_up(folder, names)
            return files if root or folder == here else self._add_others(files, names)
        if root:
            inner = Finder(Tree((tree.root / root).required(), tree.options))
            return self._look_up(root, [f.path for f in inner._search(names, "", splits, root)])
        files = self._search(names, here, splits, "")
        above = [posixpath.join(here, "..", name) for name in ("", "images")]
        if not any(file.stamp for file in files) and (folder := tree.find_holder(names, above)):
            return self._look_up(folder, names)
        return files

    def _look_up(self, folder: str, names: Sequence[str]) -> list[File]:
        files = self.tree.stat(posixpath.join(folder, name) for name in names)
        for form in _FORMS:
            lost = [i for i, file in enumerate(files) if not (file.stamp or file.path.isascii())]
            respelt = self.tree.stat(unicodedata.normalize(form, files[i].path) for i in lost)
            for index, file in zip(lost, respelt, strict=True):
                files[index] = file if file.stamp else files[index]
        return files

    def _add_others(self, files: list[File], names: Sequence[str]) -> list[File]:
        """Look for missing files in other folders, except those that repeat a found file's name."""
        lost = [index for index, file in enumerate(files) if not file.stamp]
        known = (_key(file.path)[-1:] for file in files if lost and file.stamp)
        rivals = {posixpath.dirname(path) for key in known for path in self._ending_in(key)}
        for index in lost:
            paths = self._ending_in(_key(names[index]))
            if len(paths) == 1 and posixpath.dirname(paths[0]) not in rivals:
                files[index] = self.tree.files[paths[0]]
        return files

    @cached_property
    def _index(self) -> list[tuple[str, str]]:
        """The images, sorted by their keys read backwards, so that like endings are neighbours."""
        return sorted(("/".join(_key(path)[::-1]) + "/", path) for path in self.tree.images)

    def _ending_in(self, ending: Key) -> list[str]:
        """List the images whose keys end so, up to a limit."""
        backwards = "/".join(ending[::-1])
        start, stop = (bisect_left(self._index, (backwards + c,)) for c in "/0")  # 0 follows /
        return [path for _, path in self._index[start : min(stop, start + _MOST_NAMESAKES)]]

    def _search(
        self, names: Sequence[str], here: str, splits: Sequence[str], root: str
    ) -> list[File]:
        """Look for the names among all the images. `root` is the tree's path in a remedy."""
        keys = [_key(name) for name in names]
        shared = len(posixpath.commonprefix([key[:-1] for key in keys]))
        namesakes = Counter(key[-1] for key in set(keys))
        rows = []
        for name, key, split in zip(names, keys, splits or [""] * len(names), strict=True):
            matches = self._match(name, key, shared, namesakes[key[-1]] == 1)
            if len(matches) == _MOST_NAMESAKES:
                raise self._refuse_namesakes(name, matches, root)
            rows.append(self._narrow(matches, name, here, split))
        homes = Counter(match.home for row in rows for match in row)
        # A folder that is not meant for one name, such as test/, is not meant for any.
        beaten = {m.home for row in rows for m in row for r in row if homes[m.home] < homes[r.home]}
        files = []
        for name, row in zip(names, rows, strict=True):
            if len(matches := [match for match in row if match.home not in beaten]) > 1:
                raise self._refuse_namesakes(name, matches, root)
            files.append(self.tree.files[matches[0].path] if matches else File(name, ""))
        return files

    def _refuse_namesakes(self, name: str, matches: list[_Match], root: str) -> InputError:
        lines = dict.fromkeys(f"root={posixpath.join(root, m.home) or '.'}" for m in matches[:4])
        remedy = self.tree.options.choices(lines) if len(lines) > 1 else "Write its suffix."
        paths = some(match.path for match in matches[:2])
        return InputError(f"{self.tree.root}: {name!r} could be {paths}. {remedy}")

    def _match(self, name: str, key: Key, shared: int, is_unique: bool) -> list[_Match]:
        """List the images whose paths end most like the name. All names share `shared` folders."""
        for overlap in range(len(key), 0, -1):
            if paths := self._ending_in(key[-overlap:]):
                break
        is_foreign = bool(_ELSEWHERE.match(name))
        if not (is_foreign and is_unique and len(paths) == 1):
            fits = len(key) - overlap <= shared
            has_folder = is_foreign or overlap >= min(2, len(key))
            paths = [path for path in paths if fits and (has_folder or "/" not in path)]
        return [_Match(path, "/".join(path.split("/")[:-overlap])) for path in paths]

    def _narrow(self, matches: list[_Match], name: str, here: str, split: str) -> list[_Match]:
        """Of several images, keep those that pass each test in turn, unless none does."""
        file_name = posixpath.basename(name)
        for passes in (
            lambda match: not any(map(MASKS.fullmatch, match.home.split("/"))),
            lambda match: match.path.startswith(f"{here}/"),
            lambda match: split_of_file(match.home) == split,
            lambda match: split_of_file(match.home) == "train",  # The others are seldom labelled.
            lambda match: file_name in (posixpath.basename(match.path), stem(match.path)),
            lambda match: match.path not in self.masks,
        ):
            if len(matches) > 1:
                matches = list(filter(passes, matches)) or matches
        return matches


def _key(name: str) -> Key:
    if _ELSEWHERE.match(name):
        name = _UPLOADED.sub(r"\1", unquote(name).partition("?X-")[0])
    bare = posixpath.splitext(name)[0] if is_image_name(name) else name
    plain = unicodedata.normalize("NFC", bare.replace("\\", "/")).casefold()
    plain = _ZEROS.sub(r"\1\2", plain)
    return tuple(part for part in plain.split("/") if part not in ("", ".")) or ("",)
