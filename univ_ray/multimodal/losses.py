"""Losses between n images and their c captions each: n x d and n x c x d, at unit length.

A pair is compared only with other images and their captions, never with its own image's.
"""

import torch
from torch.nn import functional

_HARDEST = 10


def ranking(
    images: torch.Tensor, texts: torch.Tensor, margin: float, reverse: float
) -> torch.Tensor:
    """Average hinges on Euclidean distances over each pair's hardest negatives."""
    distances = (2 - 2 * _similarities(images, texts)).clamp_min(1e-6).sqrt()
    positive, other_texts, other_images = _split_positives(distances, torch.inf)

    def hinges(others: torch.Tensor) -> torch.Tensor:
        nearest = others.topk(min(_HARDEST, len(images) - 1), largest=False).values
        return (margin + positive[..., None] - nearest).relu().mean()

    return hinges(other_texts) + reverse * hinges(other_images)


def infonce(
    images: torch.Tensor, texts: torch.Tensor, temperature: float, reverse: float
) -> torch.Tensor:
    logits = _similarities(images, texts) / temperature
    positive, other_texts, other_images = _split_positives(logits, -torch.inf)

    def cross_entropy(others: torch.Tensor) -> torch.Tensor:
        return functional.softplus(others.logsumexp(-1) - positive).mean()

    return cross_entropy(other_texts) + reverse * cross_entropy(other_images)


def namecons(logits: torch.Tensor, clusters: torch.Tensor) -> torch.Tensor:
    """Compute cross-entropy against equal shares of `clusters`, a list for each row of logits."""
    return -logits.log_softmax(-1).gather(-1, clusters).mean()


def emphasis(schedule: str, epoch: int, epochs: int) -> tuple[bool, bool]:
    """Tell whether an epoch trains on the pairs, and whether on the NAMECONs."""
    late, odd = epoch >= epochs // 2, bool(epoch % 2)
    return {
        "parallel": (True, True),
        "sequential": (not late, late),
        "sequential-parallel": (True, late),
        "alternating": (not odd, odd),
    }[schedule]


def _similarities(images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """Return n x n x c, where [i, j, k] compares image i with caption k of image j."""
    return torch.einsum("id,jcd->ijc", images, texts)


def _split_positives(values: torch.Tensor, masked: float) -> tuple[torch.Tensor, ...]:
    """Split `_similarities`-shaped values into each pair's positive and its two sets of negatives.

    The negatives are its image with the other images' captions, and its caption with the other
    images. `masked` takes the place of the entries that are no negatives.
    """
    same = torch.eye(len(values), dtype=torch.bool, device=values.device)
    others = values.masked_fill(same[:, :, None], masked)
    return values.diagonal().T, others.flatten(1)[:, None], others.permute(1, 2, 0)
