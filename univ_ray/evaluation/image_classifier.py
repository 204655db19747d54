"""A saved model with one target's linear head: from images to labels and probabilities."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from univ_ray.data.image_objects import unreadable
from univ_ray.data.images import UnreadableImage
from univ_ray.data.in_memory import Label, class_name, iterate_images
from univ_ray.errors import InputError, check_format, some, suggest
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.out_of_distribution import UNKNOWN, OutOfDistributionDetector
from univ_ray.models.recommended import resolve_model
from univ_ray.models.saving import MODEL_FILE
from univ_ray.models.spec import ModelSpec, Reading, probe_file
from univ_ray.storage import Location, scratch_folder

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike
    from sklearn.utils import Tags

    from univ_ray.models.extractor import Extractor
    from univ_ray.models.representation import Representation

# In a head's `embedding`, if its rows include a text tower's vectors: the factor of those.
NAMES_WEIGHT = "names_weight"
LABELS_FILE = "labels.json"  # in a model's folder, if a Python caller's labels were not text
_LABELS_FORMAT = 1
_IMAGES_AT_ONCE = 256
_REFIT = "Run its job again, which trains no network."


class ImageClassifier:
    """Labels images, with the methods of a fitted scikit-learn classifier.

    `images` is a list or another iterable, a stacked batch, or a table with a column of images.
    An image is a path, bytes, a Pillow image, an array or a tensor. A model that was fitted on
    ready features takes a matrix of those instead.

    Attributes:
        classes_: The classes, in the order of `predict_proba`'s columns. They are text, unless
            `univ_ray.fit` was given numbers.
        classes: The same, as a list.
        target: The name of the data set whose classes these are.
        multi_label: Whether an image may have any number of them.
    """

    def __init__(
        self, model: str, target: str | None = None, device: str | torch.device | None = None
    ) -> None:
        self.folder = Location.of(resolve_model(model)).required()
        spec = ModelSpec.read(self.folder)
        target = choose_target(self.folder, spec.probes, target)
        probe = Classifier.load(probe_file(self.folder, spec.probes.index(target)))
        labels = _read_labels(self.folder / LABELS_FILE, target, probe.classes)
        reading = spec.reading_of(target)
        self._set_up(str(self.folder), target, probe, labels, reading, device)
        self.reads_images = bool(spec.networks)
        if not probe.calibration:
            why = "It was made from class names, with no labels." if self._is_from_names else _REFIT
            message = f"{self.folder}: its probabilities are not calibrated. {why}"
            warnings.warn(message, stacklevel=3)

    def _set_up(
        self,
        name: str,
        target: str,
        probe: Classifier,
        labels: list[Any],
        reading: Reading,
        device: str | torch.device | None,
    ) -> None:
        self._name = name  # for messages
        self.target = target
        self.probe = probe
        self.multi_label = probe.multi_label
        self.reads_images = True
        self.reading = reading
        self.device = device
        if device is not None:
            from univ_ray.models.representation import choose_device

            self.device = choose_device(device)

        # The head's classes are sorted as text. scikit-learn's metrics expect 2 before 10.
        self._labels = labels
        are_names = self._labels == list(self.probe.classes)
        self._order = np.arange(len(self._labels)) if are_names else np.argsort(self._labels)
        self.classes: list[Any] = [self._labels[column] for column in self._order]
        self.classes_ = np.array(self.classes)

    def predict(self, images: Iterable[Any], unknown: bool = False) -> list[Any]:
        """Return each image's class or, if multi-label, a list of its classes.

        Where the classes are of unequal size, the prediction is the class that fits the image best,
        however rare that class is. It then need not be the one with the greatest `predict_proba`,
        which also counts how common each class is.

        With `unknown`, an image that is unlike all training images gets the label "unknown".
        """
        batches = self._extract(images)
        return [
            label for features in batches for label in self._choose(features, unknown, self._labels)
        ]

    def predict_proba(self, images: Iterable[Any]) -> np.ndarray:
        """Return probabilities, images x classes, in the order of `classes_`.

        With one label an image, each row sums to one. They are calibrated, unless the classifier
        was made from class names alone.
        """
        batches = [self.probe.probabilities(features) for features in self._extract(images)]
        empty = np.empty((0, len(self.classes)), np.float32)
        return np.concatenate([empty, *batches])[:, self._order]

    def score(
        self, images: Iterable[Any], y: Iterable[Any], sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy, from 0 to 1. A multi-label image counts if all its labels are right.

        `y` holds each image's label. If multi-label, it holds a list for each image, or is a matrix
        of 0 and 1 in the order of `classes_`.
        """
        expected = self._name_labels(y)
        predicted = self._name_labels(self.predict(images))
        if not expected or len(expected) != len(predicted):
            raise InputError(f"There are {len(predicted):,} images and {len(expected):,} labels.")
        given = set().union(*expected)
        if given and given.isdisjoint(self.probe.classes):
            raise InputError(
                f"None of the labels {some(sorted(given))} is a class. "
                f"The classes are {some(self.classes)}."
            )
        is_right = [mine == theirs for mine, theirs in zip(predicted, expected, strict=True)]
        weights = None if sample_weight is None else np.asarray(sample_weight)
        return float(np.average(is_right, weights=weights))

    def answer(
        self, features: np.ndarray, unknown: bool
    ) -> tuple[list[Any], np.ndarray, np.ndarray]:
        """Return what a served model answers: labels, their probabilities, and all probabilities.

        Labels are text here, and columns are in the order of `probe.classes`. For a multi-label
        image, the second result is the probability of its likeliest class.
        """
        probabilities = self.probe.probabilities(features)
        predicted = self.probe.margins(features).argmax(1)
        of_labels = probabilities[np.arange(len(features)), predicted]
        return self._choose(features, unknown, self.probe.classes), of_labels, probabilities

    def _choose(self, features: np.ndarray, unknown: bool, classes: list[Any]) -> list[Any]:
        """Return each row's prediction. `classes` has the label for each of the head's outputs."""
        labels = [list(itertools.compress(classes, row)) for row in self.probe.chosen(features)]
        if unknown:
            for row in np.flatnonzero(self.declined(features)):
                labels[row] = [UNKNOWN]
        return labels if self.multi_label else [label for (label,) in labels]

    def declined(self, features: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that are unlike all training images."""
        return self.check_can_decline().is_unknown(features)

    def check_can_decline(self) -> OutOfDistributionDetector:
        """Return its detector of off-topic images, or refuse if it has none."""
        if not self.probe.detector:
            is_zero_shot = self.probe.calibration or self._is_from_names
            why = "A zero-shot class has none." if is_zero_shot else _REFIT
            raise InputError(f"{self._name}: it keeps no training images to compare with. {why}")
        return self.probe.detector

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model with this one classifier into a new or empty folder.

        `load_classifier`, `univ-ray predict` and `univ-ray export` then take that folder.
        """
        where = Location.of(folder)
        if where.info().is_file or (where.is_dir() and where.children()):
            raise InputError(f"{where}: it exists and is not empty. Choose a new folder.")
        with scratch_folder(where) as path:
            scratch = Location.of(path)
            spec = self._write_networks(scratch)
            self.probe.save(probe_file(scratch))
            labels = dict(zip(self.probe.classes, self._labels, strict=True))
            write_labels(scratch / LABELS_FILE, self.target, labels)
            for file in scratch.children():
                file.share_with(where / file.name)
        # Last, since a folder without it is no model.
        only_this = {"probes": [self.target], "readings": {self.target: self.reading}}
        spec.model_copy(update=only_this).write(where)

    def __repr__(self) -> str:
        return f"ImageClassifier({self._name!r}, target={self.target!r})"

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn's scorers and displays that this is a classifier."""
        from sklearn.utils import ClassifierTags, Tags, TargetTags

        tags = ClassifierTags(multi_label=self.multi_label)
        return Tags("classifier", TargetTags(required=True), classifier_tags=tags)

    @cached_property
    def extractor(self) -> Extractor:
        """The networks, ready to compute the features that the head reads."""
        from univ_ray.models.extractor import Extractor
        from univ_ray.models.representation import choose_device

        return Extractor(self.open_model(), choose_device(self.device), self.reading.precision)

    @property
    def _is_from_names(self) -> bool:
        return NAMES_WEIGHT in self.probe.embedding

    def open_model(self) -> Representation:
        """Load the networks onto the CPU, as they were saved."""
        from univ_ray.models.representation import open_model

        return open_model(self.folder.uri, None, self.reading.pixel_scale)

    def _write_networks(self, folder: Location) -> ModelSpec:
        """Write all of the model but its classifiers and model.json, and return its description."""
        for file in self.folder.children():
            if MODEL_FILE.fullmatch(file.name) and not file.name.startswith(("probe-", "model.")):
                file.copy_to(folder / file.name)
        return ModelSpec.read(self.folder)

    def _extract(self, images: Iterable[Any]) -> Iterator[np.ndarray]:
        """Yield the images' features, a batch at a time."""
        if not self.reads_images:
            yield self._check_features(np.asarray(images, np.float32))
            return
        numbered = enumerate(iterate_images(images))
        while pixels := [self._read(*pair) for pair in itertools.islice(numbered, _IMAGES_AT_ONCE)]:
            yield self.extractor.embed([np.stack(view) for view in zip(*pixels, strict=True)])

    def _read(self, number: int, image: Any) -> list[np.ndarray]:
        preprocess = self.extractor.model.preprocess
        try:
            return preprocess.pixels(image)
        except (UnreadableImage, OSError) as error:
            raise unreadable(number, image, error) from None

    def _check_features(self, features: np.ndarray) -> np.ndarray:
        if features.shape[1:] != (width := self.probe.weights.shape[1],):
            raise InputError(f"{self._name}: it takes ready features, rows x {width:,}.")
        return features

    def _name_labels(self, y: Any) -> list[set[str]]:
        """Return the names of each row's classes, so that 3, 3.0 and "3" compare as equal."""
        if getattr(y, "ndim", 1) == 2:
            y = np.asarray(y)
            if y.shape[1] == len(self.classes):
                return [set(map(class_name, self.classes_[row == 1])) for row in y]
        rows = (row if np.iterable(row) and not isinstance(row, str) else [row] for row in y)
        return [set(map(class_name, row)) for row in rows]


def write_labels(file: Location, target: str, labels: Mapping[str, Label]) -> None:
    """Record a caller's label for each class name, unless the two are the same."""
    if any(name != label for name, label in labels.items()):
        file.parent.mkdir()
        file.write_json({"format": _LABELS_FORMAT, "targets": {target: labels}})


def _read_labels(file: Location, target: str, names: list[str]) -> list[Any]:
    """Return the label that stands for each class: what `write_labels` recorded, or its name."""
    content = file.read_json()
    if not isinstance(content, dict) or "targets" not in content:
        return list(names)
    check_format(content.get("format"), _LABELS_FORMAT, file)
    labels = content["targets"].get(target, {})
    is_usable = labels.keys() >= set(names) and len({type(labels[n]) is str for n in names}) == 1
    return [labels[name] for name in names] if is_usable else list(names)


def choose_target(folder: Location, targets: list[str], target: str | None) -> str:
    """Check the name of one of a model's targets. It may be left out if there is only one."""
    if not targets:
        raise InputError(
            f"{folder}: it has no probe. Score it with a linear probe.protocol, such as svm."
        )
    if target is None and len(targets) > 1:
        raise InputError(f"{folder}: it has probes for {some(targets, 20)}. Choose with --target.")
    if target and target not in targets:
        raise InputError(f"{folder}: it has no probe for {target!r}. {suggest(target, targets)}")
    return target or targets[0]
