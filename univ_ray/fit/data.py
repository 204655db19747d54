"""The images that `fit` trains on: its sources, or else the targets' training splits."""

from dataclasses import replace

import numpy as np

from univ_ray.data.catalogue import Catalogue
from univ_ray.data.draws import class_sample
from univ_ray.data.named import check_paths, short_names
from univ_ray.data.samples import Samples
from univ_ray.data.splits import strata_of
from univ_ray.errors import InputError
from univ_ray.fit.settings import FitSettings


class FitData:
    """The targets, and the sources' training images, by name."""

    def __init__(self, settings: FitSettings, catalogue: Catalogue) -> None:
        check_paths([*settings.sources, *settings.targets])
        self.targets = catalogue.targets(settings.targets, settings.split_seed)
        self.has_sources = bool(settings.sources)
        self.sources = {
            name: _checked(catalogue.examples(path, settings.split_seed, settings.targets))
            for name, path in zip(short_names(settings.sources), settings.sources, strict=True)
        } or {
            name: replace(target, table=target.table.filter(target.splits() == "train"))
            for name, target in self.targets.items()
        }
        catalogue.check()
        catalogue.announce()
        self.source_images = sum(map(len, self.sources.values()))
        self.target_images = sum(map(len, self.targets.values()))
        trained = np.concatenate([_contents(source) for source in self.sources.values()])
        # Cross-validation on these targets' training images would flatter a tuned network.
        self.seen = [n for n, t in self.targets.items() if np.isin(_contents(t), trained).any()]

    def counts(self, images: int) -> dict[str, int]:
        """Share so many images among the sources: equally, as far as each has enough."""
        counts: dict[str, int] = {}
        for name in sorted(self.sources, key=lambda name: len(self.sources[name])):
            left = images - sum(counts.values())
            equal = max(2, left // (len(self.sources) - len(counts)))
            counts[name] = min(len(self.sources[name]), equal)
        return {name: counts[name] for name in self.sources}

    def sample(self, name: str, count: int) -> Samples:
        """Draw from a source by its images' hashes, so that a larger draw reuses their work."""
        source = self.sources[name]
        if count >= len(source):
            return source
        drawn = class_sample(strata_of(source), _contents(source), count)
        note = f"The time allowed for {count:,} of its {len(source):,} training images."
        return replace(source, table=source.table.filter(drawn), notes=(*source.notes, note))


def _contents(samples: Samples) -> np.ndarray:
    return samples.table["content"].to_numpy()


def _checked(source: Samples) -> Samples:
    if len(source) < 2:
        raise InputError(
            f"{source.root}: the targets are scored on its images, so none is left to train on. "
            "Give another source, or none."
        )
    if source.task == "single-label" and len(set(strata_of(source))) < 2:
        raise InputError(
            f"{source.root}: a source needs two classes, and it has one. "
            "Point at the folder that holds the class folders."
        )
    return source
