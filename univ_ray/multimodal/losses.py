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
    own, of_texts, of_images = _own_and_others(distances, torch.inf)

    def hinges(others: torch.Tensor) -> torch.Tensor:
        nearest = others.topk(min(_HARDEST, len(images) - 1), largest=False).values
        return (margin + own[..., None] - nearest).relu().mean()

    return hinges(of_texts) + reverse * hinges(of_images)


def infonce(
    images: torch.Tensor, texts: torch.Tensor, temperature: float, reverse: float
) -> torch.Tensor:
    logits = _similarities(images, texts) / temperature
    own, of_texts, of_images = _own_and_others(logits, -torch.inf)

    def surprise(others: torch.Tensor) -> torch.Tensor:
        return functional.softplus(others.logsumexp(-1) - own).mean()

    return surprise(of_texts) + reverse * surprise(of_images)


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
    """Image x the caption's image x caption."""
    return torch.einsum("id,jcd->ijc", images, texts)


def _own_and_others(values: torch.Tensor, never: float) -> tuple[torch.Tensor, ...]:
    """For each pair, n x c: its value; its image's with other captions; its caption's likewise."""
    same = torch.eye(len(values), dtype=torch.bool, device=values.device)
    others = values.masked_fill(same[:, :, None], never)
    return values.diagonal().T, others.flatten(1)[:, None], others.permute(1, 2, 0)
