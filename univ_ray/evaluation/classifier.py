"""A fitted probe as it is stored: weights, class names and a format version in one file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from univ_ray.errors import InputError, check_format
from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.migrate import upgrade_probe
from univ_ray.storage import Location

PROBE_FORMAT = 3
_USUAL_INVERSE_TEMPERATURE = 4.0  # of an SVM's margins


@dataclass(frozen=True)
class Classifier:
    weights: np.ndarray  # classes x features
    biases: np.ndarray
    classes: list[str]
    multi_label: bool
    loss: str
    # What it takes to add a class, by name: arrays and JSON values.
    embedding: Mapping[str, Any] = field(default_factory=dict)
    calibration: Calibration | None = None
    detector: OutOfDistributionDetector | None = None

    def margins(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights.T + self.biases

    @property
    def calibrated(self) -> Calibration:
        """Its calibration, or else a guess."""
        scale = 1.0 if self.loss == "logistic" else _USUAL_INVERSE_TEMPERATURE
        thresholds = [0.5] * len(self.classes) if self.multi_label else None
        return self.calibration or Calibration(scale, thresholds=thresholds)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return self.calibrated.probabilities(self.margins(features))

    def chosen(self, features: np.ndarray) -> np.ndarray:
        return self.calibrated.chosen(self.margins(features))

    def among(self, kept: np.ndarray) -> Classifier:
        """Keep only the classes that the mask selects."""
        names = [name for name, keep in zip(self.classes, kept, strict=True) if keep]
        return replace(self, weights=self.weights[kept], biases=self.biases[kept], classes=names)

    def fold_in_weights(self, factors: np.ndarray) -> Classifier:
        """Convert a classifier of `features * factors` into one of the plain features.

        It was fitted without the columns whose factor is zero.
        """
        weights = np.zeros((len(self.classes), len(factors)), np.float32)
        weights[:, factors > 0] = self.weights * factors[factors > 0]
        detector = self.detector
        if detector:
            signs = np.zeros(len(factors), np.float32)
            signs[factors > 0] = detector.signs * factors[factors > 0]
            detector = replace(detector, signs=signs)
        return replace(self, weights=weights, detector=detector)

    def save(self, file: Location) -> None:
        about = {name: getattr(self, name) for name in ("classes", "multi_label", "loss")}
        arrays = {name: v for name, v in self.embedding.items() if isinstance(v, np.ndarray)}
        plain = {name: value for name, value in self.embedding.items() if name not in arrays}
        about |= {"embedding": plain, "calibration": self.calibration and asdict(self.calibration)}
        text = json.dumps({"format": PROBE_FORMAT, **about}).encode()
        tensors = {"weights": self.weights, "biases": self.biases}
        tensors |= {f"embedding.{name}": array for name, array in arrays.items()}
        if self.detector:
            tensors |= {f"detector.{name}": v for name, v in vars(self.detector).items()}
        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
        file.write_bytes(safetensors.numpy.save(tensors | {"about": np.frombuffer(text, np.uint8)}))

    @classmethod
    def load(cls, file: Location) -> Classifier:
        try:
            tensors = safetensors.numpy.load(file.required().read_bytes())
            about = json.loads(tensors["about"].tobytes())
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{file}: damaged ({error}). Run the job again.") from None
        check_format(about["format"], PROBE_FORMAT, file)
        about, tensors = upgrade_probe(about, tensors)
        del about["format"]

        def under(prefix: str) -> dict[str, np.ndarray]:
            names = (name for name in tensors if name.startswith(prefix))
            return {name.removeprefix(prefix): tensors[name] for name in names}

        about["embedding"] = about.get("embedding", {}) | under("embedding.")
        if about.get("calibration"):
            about["calibration"] = Calibration(**about["calibration"])
        if examples := under("detector."):
            about["detector"] = OutOfDistributionDetector(**examples)
        return cls(tensors["weights"], tensors["biases"], **about)
