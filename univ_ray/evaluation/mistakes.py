"""A classifier's prediction for each test image, and the summary of where it is wrong."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from univ_ray.evaluation.calibration import Calibration, reliability
from univ_ray.evaluation.metrics import average_precision

Batch = tuple[Sequence[str], np.ndarray, np.ndarray]  # ids, margins and truth

SEVERAL = ";"  # between an image's classes
_CONFUSIONS, _ERRORS = 10, 12


class ClassScore(NamedTuple):
    name: str
    images: int
    score: float  # its accuracy or, if multi-label, its average precision; in percent

    @property
    def right(self) -> int:
        """How many of its images were classified correctly, if each image has one label."""
        return round(self.score * self.images / 100)


class Confusion(NamedTuple):
    label: str
    predicted: str
    images: int


class Error(NamedTuple):
    id: str
    label: str
    predicted: str
    probability: float  # of the wrong decision


@dataclass(frozen=True)
class Mistakes:
    classes: list[ClassScore]  # the worst first
    confusions: list[Confusion]
    errors: list[Error]  # the most confident first
    reliability: list[tuple[float, float, int]]  # of the likeliest class


def tabulate_predictions(
    batches: Iterable[Batch], classes: Sequence[str], calibration: Calibration
) -> tuple[pa.Table, Mistakes]:
    """Return a row for each test image, and the mistakes among them."""
    names = np.array(classes, object)
    tables, kept = [], []
    sizes, hits = np.zeros((2, len(classes)), int)
    confusions: Counter[tuple[str, str]] = Counter()
    for ids, margins, truth in batches:
        present = truth == 1 if truth.ndim == 2 else truth[:, None] == np.arange(len(classes))
        chosen, chances = calibration.chosen(margins), calibration.probabilities(margins)
        wrong = (chosen != present) & (truth >= 0 if truth.ndim == 2 else True)
        sizes += present.sum(0)
        hits += (present & chosen).sum(0)
        for row in np.flatnonzero(wrong.any(1)):
            missed, added = names[wrong[row] & present[row]], names[wrong[row] & chosen[row]]
            confusions.update(itertools.product(missed, added))
        confidence = np.where(chosen, chances, (1 - chances) * (truth.ndim == 2))
        columns = {
            "id": pa.array(ids, pa.string()),
            "label": [SEVERAL.join(names[row]) for row in present],
            "predicted": [SEVERAL.join(names[row]) for row in chosen],
            "probability": chances[np.arange(len(truth)), margins.argmax(1)].astype(np.float32),
            "correct": ~wrong.any(1),
            "first_is_right": present[np.arange(len(truth)), margins.argmax(1)],
            "confidence": (confidence * wrong).max(1),
        }
        tables.append(pa.table(columns))
        if truth.ndim == 2:
            kept.append((margins, truth))

    table = pa.concat_tables(tables)
    scores = _precisions(*map(np.concatenate, zip(*kept, strict=True))) if kept else None
    scores = 100 * hits / sizes.clip(min=1) if scores is None else scores
    order = [index for index in np.argsort(scores, kind="stable") if sizes[index]]
    errors = table.filter(~table["correct"].to_numpy()).sort_by([("confidence", "descending")])
    shown = errors[:_ERRORS].select(["id", "label", "predicted", "confidence"]).to_pylist()
    return table.drop_columns(["first_is_right", "confidence"]), Mistakes(
        [ClassScore(classes[index], int(sizes[index]), float(scores[index])) for index in order],
        [Confusion(*pair, count) for pair, count in confusions.most_common(_CONFUSIONS)],
        [Error(*row.values()) for row in shown],
        reliability(table["probability"].to_numpy(), table["first_is_right"].to_numpy()),
    )


def _precisions(margins: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.array(
        [
            average_precision(labels == 1, scores, False, (labels >= 0)[None])[0]
            if 1 in labels
            else 0
            for scores, labels in zip(margins.T, truth.T, strict=True)
        ]
    )
