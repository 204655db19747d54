"""A job's data sets, each listed once however many trials of a search ask for it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import check_paths, short_names
from univ_ray.data.samples import Samples
from univ_ray.data.splits import as_source, as_target

T = TypeVar("T")


class Catalogue:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Any] = {}

    def once(self, read: Callable[..., T], *arguments: Any) -> T:
        key = (read.__qualname__, *arguments)
        if key not in self._known:
            self._known[key] = read(*arguments)
        return self._known[key]

    def source(self, path: str, seed: int, targets: Sequence[str]) -> Samples:
        """List a source, without the images on which the `targets` are scored."""
        return self.once(self._source, path, seed, tuple(targets))

    def targets(self, paths: Sequence[str], seed: int, images: bool = True) -> dict[str, Samples]:
        """List the targets, by name. If they are not `images`, they are files of features."""
        check_paths(paths)
        pairs = zip(short_names(paths), paths, strict=True)
        return {name: self.once(_target, path, seed, images) for name, path in pairs}

    def _source(self, path: str, seed: int, targets: Sequence[str]) -> Samples:
        return as_source(read_samples(path), seed, self.targets(targets, seed).values())


def _target(path: str, seed: int, images: bool) -> Samples:
    return as_target((read_samples if images else read_feature_files)(path), seed)
