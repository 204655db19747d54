"""Thresholding, centring and shortening class vectors, as fitted on the seen classes alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

_ABSENT = {"binary": 0.0, "signed": -1.0}


@dataclass(frozen=True)
class Coding:
    values: str  # continuous, binary or signed
    threshold: np.ndarray  # above it, an attribute is present
    centre: np.ndarray
    axes: np.ndarray | None  # attributes x dimensions, where the embedding is shortened
    normalize: bool

    @classmethod
    def fit(
        cls,
        seen: np.ndarray,
        values: str = "continuous",
        centre: bool = True,
        normalize: bool = True,
        dimensions: int | None = None,
        shorten: str = "svd",
        seed: int = 0,
    ) -> Coding:
        yes_or_no = np.isin(seen, (0, 1)).all(0) & seen.any(0)
        threshold = np.where(yes_or_no, 0.5, 0.5 if yes_or_no.all() else seen[:, ~yes_or_no].mean())
        plain = cls(values, threshold, np.zeros(seen.shape[1], np.float32), None, False)
        coded = plain(seen)
        axes = None
        middle = coded.mean(0) * centre
        if dimensions and shorten == "svd":
            axes = np.linalg.svd(coded - middle, full_matrices=False).Vh[:dimensions].T
        elif dimensions:
            kept = np.random.default_rng(seed).permutation(len(middle))[:dimensions]
            axes = (np.arange(len(middle))[:, None] == kept).astype(np.float32)
        return replace(plain, centre=middle, axes=axes, normalize=normalize)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        if self.values in _ABSENT:
            vectors = np.where(vectors > self.threshold, 1.0, _ABSENT[self.values])
        coded = (vectors - self.centre).astype(np.float32)
        if self.axes is not None:
            coded = coded @ self.axes
        if self.normalize:
            coded = coded / np.linalg.norm(coded, axis=1, keepdims=True).clip(min=1e-30)
        return coded
