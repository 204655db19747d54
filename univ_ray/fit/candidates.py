"""What `fit` can try, as plain values."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """One tuned copy of the reference's top."""

    images: int  # of all sources together
    epochs: int
    learning_rate: float
    clusters: int = 0  # into which each source's classes are merged; 0 keeps its own labels
    replica: int = 0  # tells copies apart that differ only in their seed


@dataclass(frozen=True)
class Member:
    """One network: a pretrained model as it is, mixed with tuned tops, or read out."""

    model: str
    tops: tuple[Tuning, ...] = ()
    mix: float = 0
    layers: bool = False
    mirror: bool = False

    def __str__(self) -> str:
        if not self.tops:
            return self.model + ", every layer" * self.layers + ", mirrored too" * self.mirror
        first, *others = self.tops
        more = [f" and on {top.clusters} clusters" if top.clusters else " twice" for top in others]
        epochs = f"{first.epochs} epoch{'s' * (first.epochs > 1)}"
        return (
            f"{self.model}, its top tuned{''.join(more)} ({first.images:,} images, "
            f"{epochs}, rate {first.learning_rate:.2g}), mixed at {self.mix:.2g}"
        )


Candidate = tuple[Member, ...]  # Their parts are weighed for each target.


def is_tuned(candidate: Candidate) -> bool:
    """Say whether it is the reference with other weights, and so costs the same to run."""
    return len(candidate) == 1 and bool(candidate[0].tops)


def named(candidate: Candidate) -> str:
    return " + ".join(map(str, candidate))
