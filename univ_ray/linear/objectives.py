"""The five hinge objectives, each as its negative gradient with respect to a batch's scores.

A rule maps scores and signs, both rows x classes, to a matrix G of that shape: the SGD step adds
`step * G[i, c] * x[i]` to the weights of class c. A sign is +1 for a row's class, -1 for a wrong
class, and 0 where the row does not count.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Rule = Callable[[Tensor, Tensor, torch.Generator], Tensor]


def one_vs_rest(scores: Tensor, signs: Tensor, _: torch.Generator) -> Tensor:
    return (signs * scores).lt_(1).mul_(signs)


def weighted_one_vs_rest(rho: float, positives: Tensor, negatives: Tensor) -> Rule:
    """Build a rule in which a class's positives weigh `rho` together, and its negatives the rest.

    `positives` and `negatives` are each class's shares of the rows.
    """
    tiny = torch.finfo(positives.dtype).tiny
    up, down = rho / positives.clamp(min=tiny), (1 - rho) / negatives.clamp(min=tiny)

    def rule(scores: Tensor, signs: Tensor, rng: torch.Generator) -> Tensor:
        negative_gradients = one_vs_rest(scores, signs, rng)
        return (
            negative_gradients.clamp(min=0)
            .mul_(up)
            .addcmul_(negative_gradients.clamp_(max=0), down)
        )

    return rule


def multiclass(scores: Tensor, signs: Tensor, rng: torch.Generator) -> Tensor:
    """Raise the true class, and lower the one that violates most (Crammer and Singer)."""
    true, losses = _triplet_losses(scores, signs, rng)
    worst, rival = losses.max(1, keepdim=True)
    return _pair(scores, true, rival, worst > 0)


def ranking(scores: Tensor, signs: Tensor, rng: torch.Generator) -> Tensor:
    """Raise the true class, and lower one wrong class, drawn at random (Joachims)."""
    true, losses = _triplet_losses(scores, signs, rng)
    rival, _ = _draw(signs < 0, rng)
    return _pair(scores, true, rival, losses.gather(1, rival) > 0)


def weighted_ranking(scores: Tensor, signs: Tensor, rng: torch.Generator) -> Tensor:
    """WARP (Weston et al.): draw wrong classes until one violates. Fewer draws weigh more.

    With all scores at hand no loop is needed: the number of draws is geometric, and the class
    that ends them is any violator alike.
    """
    true, losses = _triplet_losses(scores, signs, rng)
    rival, violators = _draw(losses > 0, rng)
    wrong = (signs < 0).sum(1, keepdim=True)
    chance = (violators / wrong.clamp(min=1)).clamp_(min=1e-20)
    draws = (_uniform(scores, rng).neg_().log1p_() / chance.neg_().log1p_()).floor_().add_(1)
    rank = (wrong / draws).floor_()  # zero, and so no update, where the draws run out
    harmonic = torch.special.digamma(rank + 1) - torch.special.digamma(rank.new_ones(1))
    return _pair(scores, true, rival, harmonic * (violators > 0))


RANKING_RULES: dict[str, Rule] = {"mul": multiclass, "rnk": ranking, "war": weighted_ranking}


def signs_of(labels: Tensor, classes: int | range) -> Tensor:
    """Turn class indices, or a multi-label matrix of 1, 0 and -1 ("does not count"), into signs."""
    chosen = range(classes) if isinstance(classes, int) else classes
    if labels.ndim == 2:
        labels = labels[:, chosen.start : chosen.stop]
        return (labels == 1).float() - (labels == 0).float()
    signs = torch.full((len(labels), len(chosen)), -1.0, device=labels.device)
    columns = labels[:, None] - chosen.start
    inside = columns.clamp(0, len(chosen) - 1)
    return signs.scatter_(1, inside, torch.where(columns == inside, 1.0, -1.0))


def _triplet_losses(scores: Tensor, signs: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return one true class for each row, and each wrong class's hinge loss against it."""
    true, count = _draw(signs > 0, rng)
    margin = (1 - scores.gather(1, true)).masked_fill_(count == 0, -1e30)
    return true, (scores + margin).mul_(signs.neg().clamp_(min=0))


def _draw(mask: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw one masked column of each row, uniformly. Return it and their count, as rows x 1."""
    running = mask.cumsum(1, dtype=torch.int32)
    count = running[:, -1:]
    place = torch.minimum((_uniform(mask, rng) * count).int() + 1, count)
    return torch.searchsorted(running, place), count


def _uniform(rows: Tensor, rng: torch.Generator) -> Tensor:
    return torch.rand(len(rows), 1, generator=rng, device=rows.device)


def _pair(scores: Tensor, true: Tensor, rival: Tensor, weight: Tensor) -> Tensor:
    weight = weight.to(scores.dtype)
    return torch.zeros_like(scores).scatter_add_(1, true, weight).scatter_add_(1, rival, -weight)
