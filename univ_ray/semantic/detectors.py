"""Training concept detectors: a logistic regression for each, on its own choice of images."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.linear import LinearProbe
from univ_ray.semantic.settings import DetectorSettings

# A block's concepts draw their negatives from one pool, which bounds the rows in memory.
_POOL = 50_000


def examples(
    listing: pa.Table, concepts: Sequence[Sequence[int]], settings: DetectorSettings, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Choose rows, and label them for each concept (a set of classes): 1, 0, or -1 if unused."""
    rng = np.random.default_rng(seed)
    pool = rng.permutation(len(listing))[:_POOL]
    chosen = []
    for classes in concepts:
        members, unclear = (_rows_with(listing[name], classes) for name in ("labels", "ignored"))
        positives = rng.permutation(members)[: settings.positives]
        others = pool[~np.isin(pool, np.union1d(members, unclear))]
        chosen.append((positives, others[: settings.negatives * max(1, len(positives))]))
    rows = np.unique(np.concatenate([part for pair in chosen for part in pair]))
    truth = np.full((len(rows), len(concepts)), -1, np.int8)
    for column, (positives, negatives) in enumerate(chosen):
        truth[np.searchsorted(rows, positives), column] = 1
        truth[np.searchsorted(rows, negatives), column] = 0
    return rows, truth


def fit_detectors(
    features: np.ndarray,
    truth: np.ndarray,
    lam: float | None,
    device: str = "cpu",
    groups: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit the detectors. Return their weights (concepts x features), biases and penalty."""
    count = truth.shape[1]
    # A lone column is doubled, since the probe would take it for class indices.
    probe = LinearProbe(lam, "logistic", device).fit(
        features, np.tile(truth, 1 + (count == 1)), groups=groups
    )
    return probe.coef_[:count], probe.intercept_[:count], probe.lam_


def _rows_with(column: pa.ChunkedArray, classes: Sequence[int]) -> np.ndarray:
    lists = column.combine_chunks()
    has = np.isin(lists.flatten().to_numpy(), classes)
    return np.unique(pc.list_parent_indices(lists).to_numpy()[has])
