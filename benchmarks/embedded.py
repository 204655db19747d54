"""Reading what `univ-ray embed` wrote for a folder of class folders."""

from pathlib import PurePosixPath

import numpy as np
import pyarrow.parquet as pq


def read_embedded(file: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return unit-length features, their class indices, and the classes' names."""
    table = pq.read_table(file)
    features = np.stack(table["features"].to_numpy()).astype(np.float32)
    folders = [PurePosixPath(path).parent.name for path in table["id"].to_pylist()]
    classes, labels = np.unique(folders, return_inverse=True)
    return features / np.linalg.norm(features, axis=1, keepdims=True), labels, classes.tolist()


def draw_shots(labels: np.ndarray, shots: int, seed: int = 0) -> np.ndarray:
    """Mask so many rows of each class."""
    rng, chosen = np.random.default_rng(seed), np.zeros(len(labels), bool)
    for label in np.unique(labels):
        chosen[rng.permutation(np.flatnonzero(labels == label))[:shots]] = True
    return chosen
