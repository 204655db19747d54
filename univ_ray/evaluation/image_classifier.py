"""A saved model with one target's probe: from images to labels and probabilities."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from univ_ray.data.images import UnreadableImage
from univ_ray.errors import InputError, some, suggest
from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.spec import ModelSpec, Reading, probe_file
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.models.extractor import Extractor

Images = Iterable[Image.Image | bytes | str | os.PathLike[str]]
UNKNOWN = "unknown"
_IMAGES_AT_ONCE = 256


class ImageClassifier:
    """Labels images. A model that was fitted on ready features takes a matrix of those instead.

    Attributes:
        target: The name of the target whose classes it knows.
        classes: Their names, in the order of `predict_proba`'s columns.
        multi_label: Whether an image may have any number of them.
    """

    def __init__(self, model: str, target: str | None = None) -> None:
        self.folder = Location.of(model).required()
        self._spec = ModelSpec.read(self.folder)
        self.target = _chosen(self.folder, self._spec.probes, target)
        self.probe = Classifier.load(probe_file(self.folder, self._spec.probes.index(self.target)))
        self.classes = list(self.probe.classes)
        self.multi_label = self.probe.multi_label
        self.reads_images = bool(self._spec.networks)
        self.reading = self._spec.readings.get(self.target, Reading())
        if not self.probe.calibration:
            warnings.warn(
                f"{self.folder}: its probabilities are not calibrated. {_ANEW}", stacklevel=3
            )

    def predict_proba(self, images: Images) -> np.ndarray:
        """Give images x classes. With one label an image, each row sums to one."""
        found = [self.probe.probabilities(features) for features in self._features(images)]
        return np.concatenate([np.empty((0, len(self.classes)), np.float32), *found])

    def predict(self, images: Images, unknown: bool = False) -> list[Any]:
        """Give each image's class name or, if multi-label, a list of names.

        With `unknown`, an image that is unlike all training images gets the name "unknown".
        """
        return [
            one for features in self._features(images) for one in self.labels(features, unknown)
        ]

    def outputs(self, images: Images, unknown: bool) -> tuple[list[Any], np.ndarray]:
        """Give what `predict` and `predict_proba` do, in one pass."""
        features = np.concatenate(list(self._features(images)))
        return self.labels(features, unknown), self.probe.probabilities(features)

    def labels(self, features: np.ndarray, unknown: bool = False) -> list[Any]:
        names = [list(itertools.compress(self.classes, row)) for row in self.probe.chosen(features)]
        for row in np.flatnonzero(self.declined(features)) if unknown else ():
            names[row] = [UNKNOWN]
        return names if self.multi_label else [name for (name,) in names]

    def declined(self, features: np.ndarray) -> np.ndarray:
        if not self.probe.familiarity:
            why = "A zero-shot class has none." if self.probe.calibration else _ANEW
            raise InputError(f"{self.folder}: it keeps no training images to compare with. {why}")
        return self.probe.familiarity.is_unknown(features)

    @cached_property
    def _extractor(self) -> Extractor:
        from univ_ray.models.extractor import local_extractor

        return local_extractor(self.folder.uri, self.reading)

    def _features(self, images: Images) -> Iterator[np.ndarray]:
        if isinstance(images, str | bytes | os.PathLike | Image.Image):
            raise InputError("Give a list of images, even for one: predict([image]).")
        if not self.reads_images:
            yield self._checked(np.asarray(images, np.float32))
            return
        numbered = enumerate(images)
        while batch := list(itertools.islice(numbered, _IMAGES_AT_ONCE)):
            views = zip(*itertools.starmap(self._pixels, batch), strict=True)
            yield self._extractor.embed([np.stack(view) for view in views])

    def _pixels(self, number: int, image: Any) -> list[np.ndarray]:
        name = image if isinstance(image, str | os.PathLike) else f"image {number}"
        if not isinstance(image, str | bytes | os.PathLike | Image.Image):
            raise InputError(
                f"{name} is a {type(image).__name__}. Give paths, bytes or Pillow images."
            )
        try:
            return self._extractor.model.preprocess.pixels(image)
        except (UnreadableImage, OSError) as error:
            raise InputError(f"{name}: cannot be read ({error}).") from None

    def _checked(self, features: np.ndarray) -> np.ndarray:
        if features.shape[1:] != (width := self.probe.weights.shape[1],):
            raise InputError(f"{self.folder}: it takes ready features, rows x {width:,}.")
        return features


_ANEW = "Version 0.1.0 saved it: run its job again, which trains no network."


def _chosen(folder: Location, targets: list[str], target: str | None) -> str:
    if not targets:
        raise InputError(
            f"{folder}: it has no probe. Score it with a linear probe.protocol, such as svm."
        )
    if target is None and len(targets) > 1:
        raise InputError(f"{folder}: it has probes for {some(targets, 20)}. Choose with --target.")
    if target and target not in targets:
        raise InputError(f"{folder}: it has no probe for {target!r}. {suggest(target, targets)}")
    return target or targets[0]
