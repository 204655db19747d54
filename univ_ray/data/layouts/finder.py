"""Finding the images that a table names: with or without a suffix, from wherever it was written."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple
from urllib.parse import unquote

from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.layouts.words import MASKS
from univ_ray.data.samples import File, split_of_file, stem
from univ_ray.errors import InputError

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
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._namesakes: dict[str, dict[Key, list[tuple[str, Key]]]] = {}

    def names_image(self, cell: object) -> bool:
        return _key(str(cell))[-1] in self._by_name

    def is_path(self, text: str) -> bool:
        """Say whether all of the text, spaces included, is the end of an image's path."""
        key = _key(text)
        return any(own[-len(key) :] == key for _, own in self._ending_in(key[-2:]))

    def find(
        self, names: Sequence[str], folders: Sequence[str], splits: Sequence[str] = ()
    ) -> list[File]:
        """Give each name's file, with no stamp if it is missing.

        Names lead from one of `folders`, of which the first is the table's own. If none does, they
        are looked for among all the images. The rows' `splits` then decide between namesakes.
        """
        tree = self.tree
        here = folders[0]
        root = tree.options["root"]
        if root:
            folders = [root]
        if (folder := tree.holder(names, folders)) is not None:
            return self._within(folder, names)
        if root and not (tree.root / root).path.startswith(tree.root.path):
            outside = Finder(Tree((tree.root / root).required()))
            found = outside._anywhere(names, "", splits, "")
            return [file._replace(path=posixpath.join(root, file.path)) for file in found]
        found = self._anywhere(names, here, splits, root or "")
        above = [posixpath.join(here, "..", name) for name in ("", "images")]
        if not any(file.stamp for file in found) and (folder := tree.holder(names, above)):
            return self._within(folder, names)
        return found

    def _within(self, folder: str, names: Sequence[str]) -> list[File]:
        files = self.tree.stat(posixpath.join(folder, name) for name in names)
        for form in _FORMS:
            lost = [i for i, file in enumerate(files) if not (file.stamp or file.path.isascii())]
            respelt = self.tree.stat(unicodedata.normalize(form, files[i].path) for i in lost)
            for index, file in zip(lost, respelt, strict=True):
                files[index] = file if file.stamp else files[index]
        return files

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """The images, by the last part of their key. The whole keys would take a kilobyte each."""
        found: dict[str, list[str]] = {}
        for path in self.tree.images:
            if (name := _key(path)[-1]) in found:
                found[name].append(path)
            else:
                found[name] = [path]
        return found

    def _ending_in(self, ending: Key) -> list[tuple[str, Key]]:
        """List the images whose keys end in these one or two parts."""
        name = ending[-1]
        paths = self._by_name.get(name, [])
        if len(paths) < 2:
            return [(path, key) for path in paths if (key := _key(path))[-len(ending) :] == ending]
        if name not in self._namesakes:
            found = self._namesakes[name] = {}
            for path, key in zip(paths, map(_key, paths), strict=True):
                for end in {key[-1:], key[-2:]}:
                    found.setdefault(end, []).append((path, key))
        return self._namesakes[name].get(ending, [])

    def _anywhere(
        self, names: Sequence[str], here: str, splits: Sequence[str], root: str
    ) -> list[File]:
        keys = [_key(name) for name in names]
        shared = len(posixpath.commonprefix([key[:-1] for key in keys]))
        namesakes = Counter(key[-1] for key in set(keys))
        inside = posixpath.relpath((self.tree.root / root).path, self.tree.root.path) + "/"
        matches = []
        for name, key, split in zip(names, keys, splits or [""] * len(names), strict=True):
            own = self._matches(name, key, shared, namesakes[key[-1]] == 1)
            own = [match for match in own if inside == "./" or match.path.startswith(inside)]
            matches.append(_narrowed(own, name, here, split))
        homes = Counter(match.home for own in matches for match in own)
        # A folder that is not meant for one name, such as test/, is not meant for any.
        beaten = {
            m.home for own in matches for m in own if homes[m.home] < homes[_best(own, homes)]
        }
        files = []
        for name, own in zip(names, matches, strict=True):
            if len(own := [match for match in own if match.home not in beaten]) > 1:
                lines = dict.fromkeys(f"root={match.home or '.'}" for match in own[:4])
                raise InputError(
                    f"{self.tree.root}: {name!r} could be {own[0].path!r} or {own[1].path!r}. "
                    + (self.tree.options.choices(lines) if len(lines) > 1 else "Write its suffix.")
                )
            files.append(self.tree.files[own[0].path] if own else File(name, ""))
        return files

    def _matches(self, name: str, key: Key, shared: int, is_unique: bool) -> list[_Match]:
        """List the images whose paths end most like the name. All names share `shared` folders."""
        near = self._ending_in(key[-2:]) or self._ending_in(key[-1:])
        if len(near) > _MOST_NAMESAKES:
            near = [(path, own) for path, own in near if own[-3:] == key[-3:]] or near[:2]
        overlaps = [len(posixpath.commonprefix([key[::-1], own[::-1]])) for _, own in near]
        longest = max(overlaps, default=0)
        is_foreign = bool(_ELSEWHERE.match(name))
        found = []
        for (path, own), overlap in zip(near, overlaps, strict=True):
            dropped = len(key) - overlap
            fits = dropped <= shared and (is_foreign or overlap >= min(2, len(key), len(own)))
            if overlap == longest and (fits or (is_foreign and is_unique and len(near) == 1)):
                found.append(_Match(path, "/".join(path.split("/")[:-overlap])))
        return found


def _key(name: str) -> Key:
    if _ELSEWHERE.match(name):
        name = _UPLOADED.sub(r"\1", unquote(name).partition("?X-")[0])
    bare = posixpath.splitext(name)[0] if is_image_name(name) else name
    plain = unicodedata.normalize("NFC", bare.replace("\\", "/")).casefold()
    plain = _ZEROS.sub(r"\1\2", plain)
    return tuple(part for part in plain.split("/") if part not in ("", ".")) or ("",)


def _narrowed(matches: list[_Match], name: str, here: str, split: str) -> list[_Match]:
    """Of several images, keep those that each hint in turn speaks for."""
    for speaks_for in (
        lambda match: not any(map(MASKS.fullmatch, match.home.split("/"))),
        lambda match: match.path.startswith(f"{here}/"),
        lambda match: split_of_file(match.home) == split,
        lambda match: split_of_file(match.home) == "train",  # The others are seldom labelled.
        lambda match: (
            posixpath.basename(name) in (posixpath.basename(match.path), stem(match.path))
        ),
    ):
        if len(matches) < 2:
            break
        matches = list(filter(speaks_for, matches)) or matches
    return matches


def _best(matches: list[_Match], homes: Counter[str]) -> str:
    return max((match.home for match in matches), key=homes.__getitem__)
