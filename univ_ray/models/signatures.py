"""From concept scores to a signature. Scores are not negative, and their last axis is concepts."""

import torch
from torch import nn

from univ_ray.models.spec import SignatureSpec

_SCORES_AT_ONCE = 2**22


def top_k(scores: torch.Tensor, count: int) -> torch.Tensor:
    values, indices = scores.topk(min(count, scores.shape[-1]), sorted=False)
    return torch.zeros_like(scores).scatter(-1, indices, values)


def cbs(scores: torch.Tensor, alpha: float) -> torch.Tensor:
    """Zero what is below alpha * max * C / H, where H is the scores' entropy in bits.

    The best concept is always kept: as H nears zero, that threshold would erase a sure one.
    """
    shares = scores / scores.sum(-1, keepdim=True).clamp_min(1e-30)
    entropy = -(shares * shares.clamp_min(1e-30).log2()).sum(-1, keepdim=True)
    share_of_max = (alpha * scores.shape[-1] / entropy.clamp_min(1e-30)).clamp(max=1)
    return scores * (scores >= share_of_max * scores.amax(-1, keepdim=True))


class Signature(nn.Module):
    """Maps features, n x d or n x regions x d, to n x concepts. A region of NaNs is no region."""

    pairs: torch.Tensor
    kept: torch.Tensor
    subordinate: torch.Tensor

    def __init__(self, spec: SignatureSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.bank = nn.Linear(width, len(spec.names))
        pairs = [(above, concept) for above, below in spec.descendants.items() for concept in below]
        edges = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
        self.register_buffer("pairs", edges, persistent=False)
        for name, wanted in (("kept", spec.kept_levels), ("subordinate", ["subordinate"])):
            mask = torch.tensor([level in wanted for level in spec.levels])
            self.register_buffer(name, mask, persistent=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        # Thresholds on rounded scores would keep other concepts.
        with torch.autocast(features.device.type, enabled=False):
            signatures = self.sparsify(self.scores(features.float().nan_to_num()))
        if features.ndim == 3:
            signatures = signatures * ~features[:, :, :1].isnan()
            signatures = signatures.amax(1) if self.spec.pooling == "max" else signatures.sum(1)
        return signatures if self.spec.power == 1 else signatures**self.spec.power

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        logits = self.bank(features)
        split = self.spec.exclusive
        if not split:
            return logits.sigmoid()
        return torch.cat([logits[..., :split].softmax(-1), logits[..., split:].sigmoid()], -1)

    def sparsify(self, scores: torch.Tensor) -> torch.Tensor:
        spec = self.spec
        if spec.rule == "dense":
            return scores
        if spec.rule == "cbs":
            return cbs(scores, spec.alpha)
        count = spec.count or len(spec.names)
        if spec.rule == "topk":
            return top_k(scores, count)
        above, below = self.pairs
        lower = scores[..., below]
        inferred = scores.scatter_reduce(
            -1, above.expand_as(lower), lower, "amax", include_self=False
        )
        chosen = top_k(scores * self.subordinate, count)
        return torch.where(self.subordinate, chosen, inferred) * self.kept

    def rows_at_once(self, regions: int) -> int:
        """Count the rows of a batch, so that memory does not grow with images x concepts."""
        return max(1, _SCORES_AT_ONCE // (regions * max(len(self.spec.names), self.pairs.shape[1])))
