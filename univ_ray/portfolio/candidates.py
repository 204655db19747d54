"""What `fit` can try, as plain values. The journal stores them, under these field names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class FineTuning:
    """One partial fine-tuning of a model: a training of its top blocks."""

    images: int  # of all sources together
    epochs: int
    learning_rate: float
    clusters: int = 0  # into which each source's classes are merged; 0 keeps its own labels
    replica: int = 0  # tells apart trainings that differ only in their seed


@dataclass(frozen=True)
class Member:
    """One network: a pretrained model, either frozen or interpolated with fine-tuned copies."""

    model: str
    tops: tuple[FineTuning, ...] = ()
    mix: float = 0  # the interpolation weight of the fine-tuned copies' mean
    layers: bool = False  # whether a frozen model gives multi-layer features
    mirror: bool = False  # whether those are averaged with the mirrored image's

    def __str__(self) -> str:
        if not self.tops:
            words = [self.model]
            if self.layers:
                words.append("every layer")
            if self.mirror:
                words.append("mirrored too")
            return ", ".join(words)
        first, *others = self.tops
        more = [f" and on {top.clusters} clusters" if top.clusters else " twice" for top in others]
        epochs = "1 epoch" if first.epochs == 1 else f"{first.epochs} epochs"
        return (
            f"{self.model}, top blocks fine-tuned{''.join(more)} ({first.images:,} images, "
            f"{epochs}, rate {first.learning_rate:.2g}), interpolated at {self.mix:.2g}"
        )


# Networks whose features are concatenated, with weights for their layers chosen on each target.
Candidate = tuple[Member, ...]
Step = list[Candidate]  # They are made side by side.


def is_fine_tuned(candidate: Candidate) -> bool:
    """Say whether it is one model with other weights, and so has that model's inference cost."""
    return len(candidate) == 1 and bool(candidate[0].tops)


def is_frozen(candidate: Candidate) -> bool:
    return not any(member.tops for member in candidate)


def is_plain(candidate: Candidate) -> bool:
    """Say whether it is one pretrained model, as it is."""
    return candidate == (Member(candidate[0].model),)


def list_models(candidates: Iterable[Candidate]) -> list[str]:
    return list(dict.fromkeys(member.model for candidate in candidates for member in candidate))


def describe(candidate: Candidate) -> str:
    return " + ".join(map(str, candidate))
