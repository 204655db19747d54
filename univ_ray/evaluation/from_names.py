"""A classifier from class names alone, by a CLIP- or SigLIP-style model. Nothing is trained."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from univ_ray.data.class_names import PROMPTS, NamedClass
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.image_classifier import NAMES_WEIGHT, ImageClassifier
from univ_ray.linear.class_bias import choose_sample, estimate_class_bias
from univ_ray.models.spec import ModelSpec, Reading
from univ_ray.models.text_space import open_text_space
from univ_ray.models.text_tower import TextTower, show_progress
from univ_ray.storage import Location

if TYPE_CHECKING:
    import torch

    from univ_ray.models.representation import Representation

TARGET = "names"


class ClassifierFromNames(ImageClassifier):
    """An `ImageClassifier` whose weights are the embeddings of its classes' names.

    It has seen no label, so it has no score, and `predict_proba` is the model's own softmax, which
    is not calibrated. Once saved, it is an ordinary model and needs no text tower.
    """

    def __init__(
        self,
        model: str,
        classes: Sequence[NamedClass],
        device: str | torch.device | None = None,
        pixel_scale: PixelScale | None = None,
        prompts: Sequence[str] = PROMPTS,
    ) -> None:
        from univ_ray.models.representation import choose_device

        self._tower = TextTower(model, choose_device(device))
        with show_progress("embedding the names") as on_progress:
            weights = self._tower.embed_classes(classes, prompts, on_progress)
        self._tower.release()
        labels = [named.label for named in classes]
        biases = np.zeros(len(labels), np.float32)
        probe = Classifier(weights, biases, labels, False, "logistic", {NAMES_WEIGHT: 1.0})
        reading = Reading(precision="auto", pixel_scale=pixel_scale)
        self._set_up(model, TARGET, probe, labels, reading, device)

    def correct_bias(self, images: Iterable[Any]) -> bool:
        """Use unlabelled images to correct for names that attract or repel every image.

        It takes five images for each class, and changes nothing unless similar images then agree
        clearly more often. Returns whether it changed the classifier.
        """
        batches = list(self._extract(images))
        return bool(batches) and self.correct_bias_by_features(np.concatenate(batches))

    def correct_bias_by_features(self, features: np.ndarray) -> bool:
        """Do what `correct_bias` does, from the images' features."""
        sample = features[choose_sample(len(features), len(self.classes))]
        bias = estimate_class_bias(sample @ self.probe.weights.T, sample)
        if bias.any():
            self.probe = replace(self.probe, biases=bias.astype(np.float32))
        return bool(bias.any())

    def open_model(self) -> Representation:
        return open_text_space(self._tower, self.reading.pixel_scale)

    def _write_networks(self, folder: Location) -> ModelSpec:
        (network,) = self.open_model().networks  # The extractor's is changed for inference.
        network.save_weights(folder)
        return ModelSpec(
            networks=[network.spec], normalize=False, pixel_scale=self.reading.pixel_scale
        )
