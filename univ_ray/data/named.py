"""Data that has a name in place of a path: `demo:glyphs`, `torchvision:CIFAR100`."""

import posixpath
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from univ_ray.data.options import split_options
from univ_ray.data.zips import through_zips
from univ_ray.errors import InputError
from univ_ray.storage import Location, user_cache

_NAMED = re.compile(r"(demo|torchvision):([\w.-]+)(/.+)?")
_DATA_SUFFIX = re.compile(
    r"\.(csv|tsv|txt|lst|jsonl?|ndjson|parquet|mat|tar|tar\.gz|tgz|zip)$", re.I
)


def locate(path: str) -> Location:
    """Find the data. Named data is generated or downloaded the first time it is asked for."""
    path, _ = split_options(path)
    named = _NAMED.fullmatch(path)
    if not named:
        return through_zips(Location.of(path)).required()
    provider, name, inside = named.groups(default="")
    if provider == "demo":
        from univ_ray.data.demo import VERSION, generator

        folder = make_once(user_cache() / f"demo-{VERSION}" / name, generator(name))
    else:
        from univ_ray.data.downloads import downloader

        folder = make_once(user_cache() / "torchvision" / name.casefold(), downloader(name))
    return Location.of(f"{folder}{inside}").required()


def is_named(root: Location) -> bool:
    """Return whether it is `demo:` or `torchvision:` data, which only the driver has."""
    homes = ("torchvision", *(folder.name for folder in user_cache().glob("demo-*")))
    return not root.scheme and any(Path(root.path).is_relative_to(user_cache() / h) for h in homes)


def short_names(paths: Sequence[str]) -> list[str]:
    """Name each data set by its folder or file, with as many parents as tell it from the others."""
    bare_paths, options = zip(*map(split_options, paths), strict=True) if paths else ((), ())
    texts = [
        p.replace(":", "/") if _NAMED.fullmatch(p) else Location.of(p).path for p in bare_paths
    ]
    parts = [posixpath.normpath(text).strip("/").split("/") for text in texts]
    for pieces, text, given in zip(parts, texts, options, strict=True):
        if texts.count(text) > 1:  # One table may give several targets.
            pieces[-1] = "-".join([_DATA_SUFFIX.sub("", pieces[-1]), *given.values.values()])
    if twice := [
        path for path, pieces in zip(paths, parts, strict=True) if parts.count(pieces) > 1
    ]:
        raise InputError(f"{twice[-1]}: it is given twice. Remove one.")
    depths = [1] * len(paths)
    while True:
        names = ["/".join(pieces[-depth:]) for pieces, depth in zip(parts, depths, strict=True)]
        bare = [_DATA_SUFFIX.sub("", name) for name in names]
        # Files that differ in nothing else keep their suffix.
        chosen = [
            name if depth > len(pieces) else short
            for name, short, pieces, depth in zip(names, bare, parts, depths, strict=True)
        ]
        counts = Counter(chosen)
        if len(counts) == len(paths):
            return chosen
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, chosen, strict=True)]


def make_once(folder: Path, make: Callable[[Path], None]) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder


def check_paths(paths: Sequence[str]) -> None:
    """Refuse a mistyped path before the time is spent to list the others."""
    for path in paths:
        if not _NAMED.fullmatch(split_options(path)[0]):
            locate(path)
