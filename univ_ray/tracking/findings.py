"""What a comparison found, as plain values for the report, the terminal and MLflow."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from univ_ray import __version__
from univ_ray.data.samples import Skipped
from univ_ray.evaluation.universality import ScoreTable

AGGREGATE_TITLES = {
    "mnrg": "mNRG",
    "anrg": "aNRG",
    "avg": "Avg",
    "rg": "RG",
    "borda": "Borda",
    "vdc": "VDC",
}
_LIBRARIES = ("torch", "torchvision", "timm", "ray", "mlflow", "pyarrow", "scikit-learn", "pillow")


@dataclass(frozen=True)
class DataFacts:
    name: str
    role: str
    classes: int
    splits: dict[str, int]
    skipped: list[Skipped]
    notes: list[str]


@dataclass(frozen=True)
class NetworkFacts:
    name: str
    classes: int
    width: int
    epochs: int
    seconds: float
    curve: list[dict[str, float]]

    @property
    def top1(self) -> float:
        return self.curve[-1]["val_top1"]


@dataclass(frozen=True)
class MethodFacts:
    name: str
    about: str
    networks: int
    width: int
    parameters: int
    training_seconds: float
    # By target: `test` (metrics, the one that counts first) and `details`.
    results: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Findings:
    job: str
    protocol: str
    table: ScoreTable
    metrics: dict[str, str]  # by target
    methods: list[MethodFacts]
    networks: list[NetworkFacts]
    data: list[DataFacts]
    settings: dict[str, Any]

    @property
    def ranked(self) -> list[MethodFacts]:
        aggregates = self.table.universality()
        return sorted(self.methods, key=lambda method: -aggregates[method.name]["mnrg"])

    @property
    def headline(self) -> str:
        best, reference = self.ranked[0].name, self.table.reference
        found = self.table.universality()[best]
        if len(self.methods) == 1:
            return f"{best} scores {found['avg']:.1f}% on average"
        if found["mnrg"] <= 0:
            return f"No method transfers better than {reference}"
        return (
            f"{best} transfers best: on the median target it removes "
            f"{found['mnrg']:.1f}% of the error of {reference}"
        )


def versions() -> dict[str, str]:
    own = {"univ-ray": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in _LIBRARIES}


def aggregate_text(name: str, value: float) -> str:
    return format(
        value, {"mnrg": "+.1f", "anrg": "+.1f", "rg": "+.1f", "vdc": ".0f"}.get(name, ".1f")
    )


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
