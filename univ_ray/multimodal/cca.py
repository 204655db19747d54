"""Regularised canonical correlation analysis, as two linear branches."""

import numpy as np
import torch

from univ_ray.models.heads import Branch
from univ_ray.multimodal.space import Space
from univ_ray.multimodal.text import Rows, TextFeatures, dense

# Directions count by a power of their correlation (Gong et al., 2014).
_POWER = 2


def cca(
    images: np.ndarray,
    texts: Rows,
    owners: np.ndarray,
    features: TextFeatures,
    ridge: float,
    width: int,
) -> Space:
    """Find the space in which images and captions correlate most.

    `owners` is each caption's row in `images`. `ridge` is in units of the mean variance.
    """
    counts = np.bincount(owners, minlength=len(images)).astype(np.float32)
    means = counts @ images / len(owners), np.asarray(texts.mean(0), np.float32).ravel()
    centred = images - means[0]
    covariances = (
        (centred.T * counts) @ centred / len(owners),
        dense(texts.T @ texts) / len(owners) - np.outer(means[1], means[1]),
    )
    left, right = (_whitening(torch.tensor(covariance), ridge) for covariance in covariances)
    cross = torch.tensor(texts.T @ centred[owners]).T / len(owners)
    u, correlations, v = torch.linalg.svd(left.T @ cross @ right, full_matrices=False)
    branches = []
    for directions, mean in zip((left @ u, right @ v.T), means, strict=True):
        weights = (directions * correlations**_POWER)[:, :width].T
        branch = Branch(len(mean), width=len(weights))
        branch.rest.load_state_dict({"weight": weights, "bias": -weights @ torch.tensor(mean)})
        branches.append(branch)
    return Space(branches[0], branches[1], features)


def _whitening(covariance: torch.Tensor, ridge: float) -> torch.Tensor:
    identity = torch.eye(len(covariance))
    lower = torch.linalg.cholesky(covariance + ridge * covariance.diagonal().mean() * identity)
    return torch.linalg.solve_triangular(lower, identity, upper=False).T
