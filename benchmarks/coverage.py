"""How often the 95% interval of a cross-validated score covers the score on fresh images.

    python -m benchmarks.coverage FOLDER

Each draw takes some labels of each class, fits several candidates, keeps the one of least loss,
and estimates its score as `fit` does. The images that were not drawn give the true score.
FOLDER keeps the features.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measure import shared_data
from benchmarks.ordinary import Sample, draw_shots, fit, print_row
from univ_ray.evaluation.estimate import OutOfFold, allow_for_cross_validation, selection_optimism
from univ_ray.evaluation.head import weigh_rows
from univ_ray.evaluation.metrics import PER_CLASS, Predictions
from univ_ray.evaluation.stacking import log_losses

SEEDS = range(100, 140)
Z = 1.96


@dataclass(frozen=True)
class Candidate:
    features: np.ndarray
    parts: list[list[int]]
    names: np.ndarray | None = None


def split_columns(features: np.ndarray, count: int) -> list[Candidate]:
    """Make candidates of equal merit, which is where choosing flatters most."""
    return [Candidate(part, [[part.shape[1]]]) for part in np.array_split(features, count, 1)]


def read_parquet(name: str, classes: int) -> tuple[np.ndarray, np.ndarray]:
    table = pq.read_table(shared_data(f"features/{name}.parquet"), columns=["features", "label"])
    features = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    labels = np.unique(table["label"].to_numpy(), return_inverse=True)[1]
    return features[labels < classes].astype(np.float32), labels[labels < classes]


def list_cases(cache: Path) -> Iterator[tuple[str, np.ndarray, list[Candidate], list]]:
    """Yield each case's name, its labels, its candidates, and the labels a class to try."""
    for name, shots in (("scenes", [2, 10]), ("eurosat", [1, 2, 5, 10])):
        sample = Sample.draw(name)
        features, parts = sample.extract("siglip", False, cache)
        named = Candidate(features, [parts], sample.embed_names())
        yield (
            f"{name}, SigLIP 2 and names",
            sample.labels,
            [named, *split_columns(features, 2)],
            shots,
        )
    sample = Sample.draw("tiles")
    (siglip, siglip_parts), (dino, dino_parts) = (
        sample.extract(model, True, cache) for model in ("siglip", "dino")
    )
    layered = [
        Candidate(siglip, [siglip_parts], sample.embed_names()),
        Candidate(dino, [dino_parts]),
    ]
    yield "tiles, two models' layers", sample.labels, layered, [10]
    features, labels = read_parquet("cub200", 20)
    yield "20 birds, DINOv2", labels, split_columns(features, 4), [5]
    features, labels = read_parquet("awa", 10)
    yield (
        "10 animals, histograms",
        labels,
        split_columns(features, 4),
        [5, 10, 40, [60, 20, 10, 5, 3] * 2],
    )


def estimate(labels: np.ndarray, candidates: list[Candidate], rows: np.ndarray) -> list[float]:
    """Return the fresh score; our estimate and its margin; and the plain ones."""
    y_true = labels[rows]
    heads = [fit(c.features[rows], y_true, c.parts, c.names, True, PER_CLASS) for c in candidates]
    row_weights = weigh_rows(y_true, PER_CLASS)  # With equal classes, it is the accuracy.
    best = int(np.argmin([log_losses(head.logits, y_true) @ row_weights for head in heads]))
    rivals = [OutOfFold(np.arange(len(rows)), head.logits) for head in heads]
    chosen = rivals.pop(best)
    optimism = selection_optimism(chosen, rivals, y_true, None, "single-label", PER_CLASS)
    plain = Predictions.of(y_true, chosen.logits, "single-label").measured(PER_CLASS)
    ours = allow_for_cross_validation(plain, optimism, heads[best].folds.shortfall, row_weights)

    fresh = np.setdiff1d(np.arange(len(labels)), rows)
    margins = heads[best].classifier.margins(candidates[best].features[fresh])
    truth = Predictions.of(labels[fresh], margins, "single-label").score(PER_CLASS)
    return [truth, *(v for m in (ours, plain) for v in (m.score, Z * np.std(m.resamples, ddof=1)))]


if __name__ == "__main__":
    print_row("case", "labels a class", "fresh", "estimate", "width", "covered", "plainly")
    for case, labels, candidates, sizes in list_cases(Path(sys.argv[1])):
        for shots in sizes:
            every_row = np.ones(len(labels), bool)
            draws = (draw_shots(labels, every_row, shots, seed) for seed in SEEDS)
            results = np.transpose([estimate(labels, candidates, rows) for rows in draws])
            truth, score, margin, plain_score, plain_margin = results
            covered = np.sum(np.abs(score - truth) <= margin)
            plainly = np.sum(np.abs(plain_score - truth) <= plain_margin)
            print_row(case, shots, truth.mean(), score.mean(), 2 * margin.mean(), covered, plainly)
