"""Universality: one figure for how a method does on many targets, against a reference."""

from dataclasses import dataclass

import numpy as np

from univ_ray.errors import InputError, some, suggest

AGGREGATES = ("avg", "rg", "borda", "vdc", "anrg", "mnrg")


@dataclass(frozen=True)
class ScoreTable:
    methods: list[str]
    targets: list[str]
    values: np.ndarray  # methods x targets, in percent
    reference: str

    def __post_init__(self) -> None:
        if self.reference not in self.methods:
            remedy = suggest(self.reference, self.methods)
            raise InputError(f"The reference {self.reference!r} is not among the methods. {remedy}")

    @property
    def base(self) -> np.ndarray:
        return self.values[self.methods.index(self.reference)]

    def gains(self) -> np.ndarray:
        """Return the percentage of the reference's error that a method removes; NaN if none."""
        room = 100 - self.base
        return 100 * (self.values - self.base) / np.where(room > 0, room, np.nan)

    def universality(self) -> dict[str, dict[str, float]]:
        """Return each method's aggregates, by name."""
        pairs = zip(self.methods, self.aggregates().tolist(), strict=True)
        return {method: dict(zip(AGGREGATES, row, strict=True)) for method, row in pairs}

    def aggregates(self) -> np.ndarray:
        """Compute methods x AGGREGATES, by the formulas in docs/methods.md."""
        values, base = self.values, self.base
        gains = self.gains()[:, base < 100] if (base < 100).any() else values - base
        beaten = (values[:, None] > values[None]).sum(1)
        tied = (values[:, None] == values[None]).sum(1)
        errors = 100 - values
        worst = 2 * (100 - base)
        # Where the reference is perfect, the limit as its error vanishes: it earns half, as always.
        earned = np.where(worst > 0, 1 - errors / np.where(worst > 0, worst, 1), (errors == 0) / 2)
        columns = (
            values.mean(1),
            (values - base).mean(1),
            (beaten + (tied + 1) / 2).sum(1),
            (1000 * earned.clip(min=0) ** 2).sum(1),
            gains.mean(1),
            np.median(gains, axis=1),
        )
        return np.stack(columns, axis=1)

    def notes(self) -> list[str]:
        perfect = [name for name, base in zip(self.targets, self.base, strict=True) if base >= 100]
        if len(perfect) == len(self.targets):
            return ["The reference is perfect on every target, so aNRG and mNRG are plain gains."]
        if perfect:
            return [f"aNRG and mNRG leave out {some(perfect)}, where the reference is perfect."]
        return []
