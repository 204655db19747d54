"""A fitted probe as it is stored: weights, class names and a format version in one file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError
from scipy.special import expit, softmax

from univ_ray.errors import InputError, check_format
from univ_ray.storage import Location

PROBE_FORMAT = 1


@dataclass(frozen=True)
class Classifier:
    weights: np.ndarray  # classes x features
    biases: np.ndarray
    classes: list[str]
    multi_label: bool
    loss: str
    # What it takes to add a class, by name: arrays and JSON values.
    embedding: Mapping[str, Any] = field(default_factory=dict)

    def margins(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights.T + self.biases

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Give a logistic probe's probabilities, or an SVM's margins: above zero means yes."""
        margins = self.margins(features)
        if self.loss != "logistic":
            return margins
        return expit(margins) if self.multi_label else softmax(margins, axis=1)

    def among(self, kept: np.ndarray) -> Classifier:
        """Keep only the classes that the mask selects."""
        names = [name for name, keep in zip(self.classes, kept, strict=True) if keep]
        return replace(self, weights=self.weights[kept], biases=self.biases[kept], classes=names)

    def unscaled(self, factors: np.ndarray) -> Classifier:
        """Adapt it to whole vectors, if it was fitted on them times `factors`, less the zeros."""
        weights = np.zeros((len(self.classes), len(factors)), np.float32)
        weights[:, factors > 0] = self.weights * factors[factors > 0]
        return replace(self, weights=weights)

    def save(self, file: Location) -> None:
        about = {"classes": self.classes, "multi_label": self.multi_label, "loss": self.loss}
        arrays = {name: v for name, v in self.embedding.items() if isinstance(v, np.ndarray)}
        plain = {name: value for name, value in self.embedding.items() if name not in arrays}
        text = json.dumps({"format": PROBE_FORMAT, **about, "embedding": plain}).encode()
        tensors = {"weights": self.weights, "biases": self.biases}
        tensors |= {f"embedding.{name}": array for name, array in arrays.items()}
        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
        file.write_bytes(safetensors.numpy.save(tensors | {"about": np.frombuffer(text, np.uint8)}))

    @classmethod
    def load(cls, file: Location) -> Classifier:
        try:
            tensors = safetensors.numpy.load(file.required().read_bytes())
            about = json.loads(tensors["about"].tobytes())
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{file}: damaged ({error}). Run the job again.") from None
        check_format(about.pop("format"), PROBE_FORMAT, file)
        arrays = {name.partition(".")[2]: array for name, array in tensors.items() if "." in name}
        about["embedding"] = about.get("embedding", {}) | arrays
        return cls(tensors["weights"], tensors["biases"], **about)
