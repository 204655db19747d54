"""NAMECONs: clusters of one modality's features, which serve as classes without names."""

from __future__ import annotations

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.preprocessing import normalize

from univ_ray.multimodal.text import Rows, dense

# faiss takes only dense rows, and on a whole vocabulary it would take longer than the training.
_SPARSE_WIDTH = 256


def nearest_clusters(rows: Rows, clusters: int, nearest: int, seed: int) -> np.ndarray:
    """Rows x `nearest`. Sparse rows are clustered along their principal directions."""
    import faiss  # Here only: on macOS its OpenMP runtime can clash with torch's.

    seed %= 2**31
    if not isinstance(rows, np.ndarray) and rows.shape[1] > _SPARSE_WIDTH:
        rows = normalize(TruncatedSVD(_SPARSE_WIDTH, random_state=seed).fit_transform(rows))
    points = np.ascontiguousarray(dense(rows), np.float32)
    kmeans = faiss.Kmeans(points.shape[1], clusters, niter=10, seed=seed, min_points_per_centroid=1)
    kmeans.train(points)
    return kmeans.index.search(points, nearest)[1]
