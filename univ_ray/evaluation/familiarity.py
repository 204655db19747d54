"""Telling off-topic images by their distance to the nearest training image (Sun et al., 2022)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

_DECLINED = 0.035  # of the held-out images; the promise is 5%, and they are only a sample
_MOST_EXAMPLES = 4096
_MOST_WIDTH = 1024


@dataclass(frozen=True)
class Familiarity:
    """Training images' directions in eight bits, and the least cosine of a familiar image."""

    signs: np.ndarray  # random, so that adding up runs of features keeps the angles
    examples: np.ndarray
    threshold: np.ndarray

    @classmethod
    def fit(
        cls, features: np.ndarray, factors: np.ndarray | None, groups: np.ndarray, held: np.ndarray
    ) -> Familiarity:
        """Keep a sample of the rows. The `held` ones set the threshold, by other groups' rows."""
        rng = np.random.default_rng(0)
        signs = rng.choice(np.array([-1, 1], np.float32), features.shape[1])
        signs = signs if factors is None else signs * factors
        kept = rng.permutation(len(features))[:_MOST_EXAMPLES]
        asked = rng.permutation(np.flatnonzero(held))[:_MOST_EXAMPLES]
        directions = _folded(features[kept] * signs)
        peaks = np.abs(directions).max(1, keepdims=True).clip(min=1e-30)
        unset = cls(signs, (127 * directions / peaks).round().astype(np.int8), np.zeros(1))
        cosines = unset.cosines(features[asked])
        cosines[groups[asked, None] == groups[kept]] = -1
        threshold = np.quantile(cosines.max(1), [_DECLINED], method="lower")
        return replace(unset, threshold=threshold)

    def cosines(self, features: np.ndarray) -> np.ndarray:
        return _unit(_folded(features * self.signs)) @ _unit(self.examples.astype(np.float32)).T

    def is_unknown(self, features: np.ndarray) -> np.ndarray:
        return self.cosines(features).max(1) < self.threshold


def _folded(features: np.ndarray) -> np.ndarray:
    if features.shape[1] <= _MOST_WIDTH:
        return features
    padded = np.pad(features, [(0, 0), (0, -features.shape[1] % _MOST_WIDTH)])
    return padded.reshape(len(features), -1, _MOST_WIDTH).sum(1)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
