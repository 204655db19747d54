"""NAMECONs: clusters of one modality's features, which serve as classes without names."""

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.preprocessing import normalize

from univ_ray.multimodal.text import Rows, dense
from univ_ray.neighbours import kmeans

# faiss takes only dense rows, and on a whole vocabulary it would take longer than the training.
_SPARSE_WIDTH = 256


def nearest_clusters(rows: Rows, clusters: int, nearest: int, seed: int) -> np.ndarray:
    """Find each row's `nearest` clusters; sparse rows' along their principal directions."""
    seed %= 2**31
    if not isinstance(rows, np.ndarray) and rows.shape[1] > _SPARSE_WIDTH:
        rows = normalize(TruncatedSVD(_SPARSE_WIDTH, random_state=seed).fit_transform(rows))
    return kmeans(dense(rows), clusters, seed, nearest, niter=10)
