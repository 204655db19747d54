"""Telling off-topic images by their distance to the nearest training image (Sun et al., 2022)."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from univ_ray.evaluation.target import Target

UNKNOWN = "unknown"  # the label of a declined image
_DECLINED = 0.035  # of the held-out images; the promise is 5%, and they are only a sample
_MOST_EXAMPLES = 4096
_MOST_WIDTH = 1024
_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class OutOfDistributionDetector:
    """Training images' directions in eight bits, and the least cosine of an on-topic image.

    Wide features are first hashed to fewer dimensions: each is multiplied by its entry in `signs`
    and added to one of them, which keeps the angles. A feature whose entry is zero is left out.
    """

    signs: np.ndarray
    examples: np.ndarray
    threshold: np.ndarray
    # Some rows unhashed, times `signs`, against which `add-classes` scales a new class.
    sample: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float16))

    @classmethod
    def fit(cls, train: Target, held_out: np.ndarray) -> OutOfDistributionDetector:
        """Keep a sample of the rows as examples.

        The threshold comes from each `held_out` row's nearest example outside its own group.
        """
        features = train.features
        groups = np.arange(len(features)) if train.groups is None else train.groups
        rng = np.random.default_rng(0)
        signs = rng.choice(np.array([-1, 1], np.float32), features.shape[1])
        kept = rng.permutation(len(features))[:_MOST_EXAMPLES]
        queries = rng.permutation(np.flatnonzero(held_out))[:_MOST_EXAMPLES]
        signed = features[kept] * signs
        detector = cls(signs, _to_examples(signed), np.zeros(1), _to_half(signed[:_SAMPLE_ROWS]))
        cosines = detector.cosines(features[queries])
        cosines[groups[queries, None] == groups[kept]] = -1
        threshold = np.quantile(cosines.max(1), [_DECLINED], method="lower")
        return replace(detector, threshold=threshold)

    def add_examples(self, features: np.ndarray) -> OutOfDistributionDetector:
        """Return a detector that knows these rows too, with the same threshold."""
        used = self.signs != 0
        signed = features[:, used] * self.signs[used]
        examples = np.vstack([self.examples, _to_examples(signed)])
        sample = np.vstack([self.sample, _to_half(signed[:_SAMPLE_ROWS])])
        return replace(self, examples=examples, sample=sample)

    def cosines(self, features: np.ndarray) -> np.ndarray:
        used = self.signs != 0
        hashed = _hash_features(features[:, used] * self.signs[used])
        return _unit(hashed) @ _unit(self.examples.astype(np.float32)).T

    def is_unknown(self, features: np.ndarray) -> np.ndarray:
        return self.cosines(features).max(1) < self.threshold


def _to_examples(signed: np.ndarray) -> np.ndarray:
    directions = _hash_features(signed)
    peaks = np.abs(directions).max(1, keepdims=True).clip(min=1e-30)
    return (127 * directions / peaks).round().astype(np.int8)


def _to_half(rows: np.ndarray) -> np.ndarray:
    largest = float(np.finfo(np.float16).max)
    return rows.clip(-largest, largest).astype(np.float16)


def _hash_features(features: np.ndarray) -> np.ndarray:
    if features.shape[1] <= _MOST_WIDTH:
        return features
    padded = np.pad(features, [(0, 0), (0, -features.shape[1] % _MOST_WIDTH)])
    return padded.reshape(len(features), -1, _MOST_WIDTH).sum(1)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
