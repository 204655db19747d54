"""NAMECONs: clusters of one modality's features, which serve as classes without names."""

from __future__ import annotations

import numpy as np

from univ_ray.multimodal.text import Rows, dense

_SAMPLE_BYTES, _ROWS_AT_ONCE = 2**29, 4096


def nearest_clusters(rows: Rows, clusters: int, nearest: int, seed: int) -> np.ndarray:
    """Rows x `nearest`. The centres come from a sample that fits in memory."""
    import faiss  # Here only: on macOS its OpenMP runtime can clash with torch's.

    count, width = rows.shape
    most = max(clusters, _SAMPLE_BYTES // (4 * width))
    sample = dense(rows[np.random.default_rng(seed).permutation(count)[:most]])
    kmeans = faiss.Kmeans(width, clusters, niter=10, seed=seed % 2**31, min_points_per_centroid=1)
    kmeans.train(sample)
    parts = (dense(rows[start : start + _ROWS_AT_ONCE]) for start in range(0, count, _ROWS_AT_ONCE))
    return np.concatenate([kmeans.index.search(part, nearest)[1] for part in parts])
