"""Product quantisation: a byte for each run of a few dimensions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_CENTROIDS = 256
_ITERATIONS = 10


@dataclass(frozen=True)
class ProductQuantizer:
    centroids: np.ndarray  # runs x 256 x dimensions in a run
    width: int  # of the features; the last run is padded with zeros

    @classmethod
    def fit(cls, features: np.ndarray, run: int, seed: int = 0) -> ProductQuantizer:
        import faiss  # Here only: on macOS its OpenMP runtime can clash with torch's.

        points = _padded(features, run)
        runs = points.shape[1] // run
        if len(points) <= _CENTROIDS:  # Each row can be a centroid of its own.
            every = np.resize(points, (_CENTROIDS, runs, run))
            return cls(np.ascontiguousarray(every.swapaxes(0, 1)), features.shape[1])
        quantizer = faiss.ProductQuantizer(points.shape[1], runs, 8)
        quantizer.cp.seed, quantizer.cp.niter = seed % 2**31, _ITERATIONS
        quantizer.cp.min_points_per_centroid = 1
        quantizer.train(points)
        centroids = faiss.vector_to_array(quantizer.centroids).reshape(runs, _CENTROIDS, run)
        return cls(centroids, features.shape[1])

    def encode(self, features: np.ndarray) -> np.ndarray:
        import faiss

        runs, _, run = self.centroids.shape
        quantizer = faiss.ProductQuantizer(runs * run, runs, 8)
        faiss.copy_array_to_vector(self.centroids.ravel(), quantizer.centroids)
        return quantizer.compute_codes(_padded(features, run))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        runs, _, run = self.centroids.shape
        rows = self.centroids.reshape(-1, run).take(codes + _CENTROIDS * np.arange(runs), axis=0)
        return rows.reshape(len(codes), -1)[:, : self.width]


def _padded(features: np.ndarray, run: int) -> np.ndarray:
    padding = -features.shape[1] % run
    return np.ascontiguousarray(np.pad(features, [(0, 0), (0, padding)]), np.float32)
