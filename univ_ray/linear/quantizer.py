"""Product quantisation: a byte for each run of a few dimensions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from univ_ray.neighbours import quantize, train_codebooks

_CENTROIDS = 256
_ITERATIONS = 10


@dataclass(frozen=True)
class ProductQuantizer:
    centroids: np.ndarray  # runs x 256 x dimensions in a run
    width: int  # of the features; the last run is padded with zeros

    @classmethod
    def fit(cls, features: np.ndarray, run: int, seed: int = 0) -> ProductQuantizer:
        points = _pad(features, run)
        runs = points.shape[1] // run
        if len(points) <= _CENTROIDS:  # Each row can be a centroid of its own.
            every = np.resize(points, (_CENTROIDS, runs, run))
            return cls(np.ascontiguousarray(every.swapaxes(0, 1)), features.shape[1])
        return cls(train_codebooks(points, runs, _ITERATIONS, seed), features.shape[1])

    def encode(self, features: np.ndarray) -> np.ndarray:
        return quantize(_pad(features, self.centroids.shape[2]), self.centroids)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        runs, _, run = self.centroids.shape
        rows = self.centroids.reshape(-1, run).take(codes + _CENTROIDS * np.arange(runs), axis=0)
        return rows.reshape(len(codes), -1)[:, : self.width]


def _pad(features: np.ndarray, run: int) -> np.ndarray:
    padding = -features.shape[1] % run
    return np.ascontiguousarray(np.pad(features, [(0, 0), (0, padding)]), np.float32)
