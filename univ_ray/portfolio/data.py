"""The images that `fit` trains on: its sources, or else the targets' training splits."""

import copy
import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from univ_ray.data.catalogue import Catalogue
from univ_ray.data.draws import class_sample
from univ_ray.data.images import decode
from univ_ray.data.named import check_paths, short_names
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.reading import read_images
from univ_ray.data.samples import Samples
from univ_ray.data.splits import for_joint_tuning, strata_of
from univ_ray.data.unlabelled import read_unlabelled
from univ_ray.errors import InputError
from univ_ray.evaluation.latency import Workload
from univ_ray.portfolio.settings import FitSettings
from univ_ray.training import groupings
from univ_ray.training.problems import Problem

_MIN_TUNING_IMAGES, _MIN_TUNING_IMAGES_A_CLASS = 100, 20
_MEASURED_IMAGES = 9
MIN_CLASSES_TO_CLUSTER = 8
LARGE_IMAGES = 10_000
_TRIAL_ROWS, _TRIAL_ROWS_A_CLASS = 2000, 5  # of a target, on which a trial is scored


class FitData:
    """The targets, and the sources' training images, by name."""

    def __init__(self, settings: FitSettings, catalogue: Catalogue) -> None:
        check_paths([*settings.sources, *settings.targets, *settings.hierarchy.files()])
        self.has_sources = bool(settings.sources)
        # First, since reading a source may mark some of the targets' images as trained on.
        sources = {
            name: _check_source(catalogue.examples(path, settings.split_seed, settings.targets))
            for name, path in zip(short_names(settings.sources), settings.sources, strict=True)
        }
        self.targets = catalogue.targets(settings.targets, settings.split_seed)
        if not sources:
            self.targets = for_joint_tuning(self.targets, catalogue.scanner)
        self.sources = sources or {
            name: replace(target, table=target.table.filter(target.splits() == "train"))
            for name, target in self.targets.items()
        }
        self.unlabelled: Samples | None = None
        if settings.unlabelled and settings.limit:
            self.unlabelled = read_unlabelled(settings.unlabelled, self.targets, catalogue)
        elif settings.unlabelled:
            catalogue.listing(settings.unlabelled, labelled=False)
            catalogue.sentences.append("Only a limit (--max-ms or --max-mb) uses those images.")
        self.unlabelled_images = len(self.unlabelled or ())
        catalogue.sentences += self.unlabelled.notes if self.unlabelled is not None else ()
        catalogue.check()
        self._image_size = settings.image_size
        self.groupings = _read_groupings(settings, next(iter(self.sources.values())))
        self.source_images = sum(map(len, self.sources.values()))
        self.target_images = sum(map(len, self.targets.values()))
        trained = np.concatenate([_contents(source) for source in self.sources.values()])
        # Cross-validation on these targets' training images would flatter a fine-tuned network.
        self.seen = [n for n, t in self.targets.items() if np.isin(_contents(t), trained).any()]

    @property
    def is_large(self) -> bool:
        return max(self.source_images, self.target_images, self.unlabelled_images) > LARGE_IMAGES

    @cached_property
    def training_images(self) -> int:
        """The images of the targets' training splits."""
        return sum(int(np.sum(target.splits() == "train")) for target in self.targets.values())

    @property
    def classes(self) -> int:
        return sum(len(source.classes) for source in self.sources.values())

    @property
    def clusterable_classes(self) -> int:
        """The most classes of any source that has enough to cluster, or zero."""
        sources = filter(can_cluster, self.sources.values())
        return max((len(source.classes) for source in sources), default=0)

    @cached_property
    def suits_fine_tuning(self) -> bool:
        """Whether there is a source, or else enough labels to train on and to check the result."""
        enough = max(_MIN_TUNING_IMAGES, _MIN_TUNING_IMAGES_A_CLASS * self.classes)
        can_check = all("val" in target.splits() for target in self.targets.values())
        return self.has_sources or (can_check and self.source_images >= enough)

    def sample_targets(self, images: int) -> dict[str, Samples]:
        """Sample about so many images of each target for a race, and none of a test split."""
        samples = {}
        for name, target in self.targets.items():
            learnt = replace(target, table=target.table.filter(target.splits() != "test"))
            drawn = class_sample(strata_of(learnt), _contents(learnt), images)
            table = learnt.table.filter(drawn)
            samples[f"a sample of {name}"] = replace(target, table=table, notes=(), warnings=())
        return samples

    def subset(self, images: int) -> "FitData":
        """Return so many of the training images, and a sample of the targets with no test image."""
        smaller = copy.copy(self)
        smaller.sources = {name: self.sample(name, n) for name, n in self.counts(images).items()}
        smaller.targets = {}
        for name, target in self.targets.items():
            splits, contents = target.splits(), _contents(target)
            scored = np.flatnonzero(splits != "test" if self.has_sources else splits == "val")
            count = max(_TRIAL_ROWS, _TRIAL_ROWS_A_CLASS * len(target.classes))
            is_kept = np.zeros(len(target), bool)
            is_kept[scored[np.argsort(contents[scored])[:count]]] = True
            if not self.has_sources:
                is_kept |= (splits == "train") & np.isin(contents, _contents(smaller.sources[name]))
            table = target.table.filter(is_kept)
            smaller.targets[name] = replace(target, table=table, notes=(), warnings=())
        smaller.source_images = sum(map(len, smaller.sources.values()))
        smaller.target_images = sum(map(len, smaller.targets.values()))
        return smaller

    def count_tuned_on(self, target: str, images: int) -> int:
        """Count a target's images among those that a fine-tuning on so many images sees."""
        counts = self.counts(images)
        if not self.has_sources:
            return counts[target]
        trained = [_contents(self.sample(name, count)) for name, count in counts.items()]
        return int(np.isin(_contents(self.targets[target]), np.concatenate(trained)).sum())

    @property
    def image_side(self) -> int:
        """The usual shorter side of the targets' images, in pixels."""
        return min(self._usual_size)

    @cached_property
    def workload(self) -> Workload:
        """What the models are timed on."""
        targets = self.targets.values()
        scale = next(filter(None, (target.pixel_scale for target in targets)), None)
        classes = max(len(target.classes) for target in targets)
        return Workload(*(self._image_size or self._usual_size), classes, scale)

    @cached_property
    def _usual_size(self) -> tuple[int, int]:
        """The width and height of the median image, from a few of each target."""
        sizes: list[tuple[int, int]] = []
        for target in self.targets.values():
            rows = target.table.take(np.argsort(_contents(target))[:_MEASURED_IMAGES])
            sizes += read_images(target.root, rows, partial(_read_size, target.pixel_scale))[1]
        return sorted(sizes, key=math.prod)[len(sizes) // 2] if sizes else (224, 224)

    def counts(self, images: int) -> dict[str, int]:
        """Divide a number of images among the sources: equally, as far as each has enough."""
        counts: dict[str, int] = {}
        for name in sorted(self.sources, key=lambda name: len(self.sources[name])):
            left = images - sum(counts.values())
            equal = max(2, left // (len(self.sources) - len(counts)))
            counts[name] = min(len(self.sources[name]), equal)
        return {name: counts[name] for name in self.sources}

    def sample(self, name: str, count: int) -> Samples:
        """Sample a source by its images' hashes, so that a larger sample contains a smaller one."""
        source = self.sources[name]
        if count >= len(source):
            return source
        drawn = class_sample(strata_of(source), _contents(source), count)
        note = f"This is a sample of its {len(source):,} training images."
        return replace(source, table=source.table.filter(drawn), notes=(*source.notes, note))


def can_cluster(source: Samples) -> bool:
    return source.task == "single-label" and len(source.classes) >= MIN_CLASSES_TO_CLUSTER


def _read_groupings(settings: FitSettings, first_source: Samples) -> dict[str, Problem]:
    """Read the groupings of the first source's classes, without those that teach nothing new."""
    if settings.hierarchy.files() and first_source.task != "single-label":
        raise InputError(
            f"{first_source.root}: a hierarchy groups classes of which each image has one, and it "
            "is multi-label. Remove the hierarchy settings."
        )
    tables = groupings.from_files(settings.hierarchy, first_source.classes)
    classes = len(first_source.classes)
    return {name: table for name, table in tables.items() if 1 < len(table.groups) < classes}


def _read_size(scale: PixelScale | None, file: bytes) -> tuple[int, int]:
    return decode(file, None, scale).size


def _contents(samples: Samples) -> np.ndarray:
    return samples.table["content"].to_numpy()


def _check_source(source: Samples) -> Samples:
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
