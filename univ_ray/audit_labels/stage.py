"""The stage that reviews a data set, from its features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from univ_ray.audit_labels import neighbourhood
from univ_ray.data.copies import components, equal_pairs
from univ_ray.data.samples import Task, truth_of
from univ_ray.data.shards import Shards, shuffle_samples
from univ_ray.evaluation.mistakes import SEVERAL
from univ_ray.evaluation.vectors import Vectors
from univ_ray.neighbours import nearest_others
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage

_NEIGHBOURS = 10


class Finding(NamedTuple):
    id: str
    kind: str  # label, duplicate or outlier
    suggested: str  # a label, or the id of the image that it repeats
    score: float
    given: str  # its label


class Review(Stage[list[Finding]]):
    kind = "review"
    format = 2
    uses_gpu = True

    def __init__(self, vectors: Vectors) -> None:
        data = vectors.data
        super().__init__(data.store, data.label, vectors.inputs, vectors.needs, len(data.samples))
        self.vectors = vectors

    def run(self, plan: Plan) -> list[Finding]:
        data = self.vectors.data
        table = shuffle_samples(data.samples, data.seed)
        hashes = table["picture"].to_numpy(), table["group"].to_numpy()
        labels = list(data.samples.classes), data.samples.task
        return run_remotely(plan, _review, self.vectors.shards, *labels, *hashes, plan.device)


def _review(
    shards: Shards,
    classes: list[str],
    task: Task,
    pictures: np.ndarray,
    groups: np.ndarray,
    device: str,
) -> list[Finding]:
    rows = shards.listing()
    order = np.argsort(rows["id"].to_numpy(), kind="stable")  # The first of copies is the original.
    places = np.argsort(order)
    features = np.empty((len(rows), shards.row_bytes // 4), np.float32)
    start = 0
    for piece in shards.pieces:  # Filled in place: joining them would take twice the memory.
        block = shards.read(piece)[1]
        features[places[start : start + len(block)]] = block
        start += len(block)
    rows = rows.take(order)
    stored = rows["row"].to_numpy()
    truth = truth_of(rows, len(classes), task)
    ids = rows["id"].to_pylist()
    findings = findings_in(features, truth, classes, ids, pictures[stored], groups[stored], device)
    return sorted(findings, key=lambda finding: -finding.score)


def findings_in(
    features: np.ndarray,
    truth: np.ndarray,
    classes: list[str],
    ids: list[str],
    pictures: np.ndarray,
    groups: np.ndarray,
    device: str = "cpu",
) -> Iterator[Finding]:
    """Yield the doubtful labels, the duplicates and the outliers among these rows.

    An image gets one finding. One that should be left out needs no new label.
    Rows with equal `pictures` are copies. `features` is normalised in place.
    """
    from univ_ray.audit_labels.labels import LabelCheck

    def label(row_truth: np.ndarray) -> str:
        indices = np.flatnonzero(row_truth == 1) if row_truth.ndim else [row_truth]
        return SEVERAL.join(classes[index] for index in indices)

    features /= np.sqrt(np.einsum("ij,ij->i", features, features))[:, None].clip(min=1e-30)
    cosines, near = nearest_others(features, _NEIGHBOURS)
    sets = neighbourhood.duplicate_sets(pictures, cosines, near)
    whole = components(len(ids), [equal_pairs(sets), equal_pairs(groups)])
    doubts = LabelCheck(features, truth, len(classes), whole, near, device).doubts()
    by_row = {}
    for row in np.flatnonzero(doubts.disputed).tolist():
        other = doubts.classes[row]
        if truth.ndim == 2:
            other = truth[row] ^ (np.arange(len(classes)) == other)
        by_row[row] = "label", label(other), float(doubts.scores[row])
    for row, score in neighbourhood.outliers(sets, cosines, near):
        by_row[row] = "outlier", "", score
    for row, first, score in neighbourhood.duplicates(sets, pictures):
        by_row[row] = "duplicate", ids[first], score
    for row, finding in by_row.items():
        yield Finding(ids[row], *finding, label(truth[row]))
