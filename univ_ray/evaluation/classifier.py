"""A fitted probe as it is stored: weights, class names and a format version in one file."""

from __future__ import annotations

import json
from dataclasses import dataclass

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

    def margins(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights.T + self.biases

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Probabilities from a logistic probe; margins from an SVM, where above zero means yes."""
        margins = self.margins(features)
        if self.loss != "logistic":
            return margins
        return expit(margins) if self.multi_label else softmax(margins, axis=1)

    def save(self, file: Location) -> None:
        about = {"classes": self.classes, "multi_label": self.multi_label, "loss": self.loss}
        text = json.dumps({"format": PROBE_FORMAT, **about}).encode()
        tensors = {"weights": self.weights, "biases": self.biases}
        file.write_bytes(safetensors.numpy.save(tensors | {"about": np.frombuffer(text, np.uint8)}))

    @classmethod
    def load(cls, file: Location) -> Classifier:
        try:
            tensors = safetensors.numpy.load(file.required().read_bytes())
            about = json.loads(tensors["about"].tobytes())
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{file}: damaged ({error}). Run the job again.") from None
        check_format(about.pop("format"), PROBE_FORMAT, file)
        return cls(tensors["weights"], tensors["biases"], **about)
