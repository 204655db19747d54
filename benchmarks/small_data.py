"""`LinearProbe` against scikit-learn's default `LogisticRegression`, on many small draws."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import pyarrow.parquet as pq
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import univ_ray
from benchmarks.measure import shared_data, timed
from univ_ray.data.layouts import read_samples
from univ_ray.data.reading import read_views
from univ_ray.data.samples import single_labels
from univ_ray.linear import LinearProbe

Labelled = tuple[np.ndarray, np.ndarray]

ROWS = (100, 245, 400, 600)
LOSSES: tuple[Literal["squared_hinge", "logistic"], ...] = ("squared_hinge", "logistic")
MARGIN = 3  # points of accuracy
_MOST_CLASSES = 30  # so that the smallest draw has three rows of each
_MOST_TEST_ROWS = 3000


def stored(name: str) -> Labelled:
    table = pq.read_table(shared_data(f"features/{name}.parquet"))
    return np.stack(table["features"].to_numpy()).astype(np.float32), table["label"].to_numpy()


def eurosat() -> Labelled:
    samples = read_samples(str(shared_data("eurosat")))
    model, _ = univ_ray.load("timm/resnet18.a1_in1k@32")
    rows, images, _ = read_views(samples.root, samples.table, model.views)
    return model.embed(images), single_labels(rows)


SETS: dict[str, Callable[[], Labelled]] = {
    "eurosat": eurosat,
    "cub200": partial(stored, "cub200"),
    "awa": partial(stored, "awa"),
    "digits": partial(load_digits, return_X_y=True),
}


def draw(data: Labelled, rows: int, seed: int) -> tuple[Labelled, Labelled]:
    """Draw some classes, `rows` training rows of them, and test rows from the rest."""
    features, labels = data
    rng = np.random.default_rng([seed, rows])
    pool = np.flatnonzero(np.isin(labels, rng.permutation(np.unique(labels))[:_MOST_CLASSES]))
    train, test = train_test_split(
        pool, train_size=rows, stratify=labels[pool], random_state=rng.integers(2**31)
    )
    test = test[:_MOST_TEST_ROWS]
    return (features[train], labels[train]), (features[test], labels[test])


def compare(data: Labelled, seeds: range) -> dict[str, list[tuple[float, float]]]:
    """Return, for each loss and draw, the probe's lead in points and the seconds of its fit."""
    results: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for seed in seeds:
        for rows in ROWS:
            train, test = draw(data, rows, seed)
            baseline = LogisticRegression(max_iter=10_000).fit(*train).score(*test)
            for loss in LOSSES:
                seconds, probe = timed(LinearProbe(loss=loss).fit, *train)
                results[loss].append((100 * (probe.score(*test) - baseline), seconds))
    return results


def report(name: str, loss: str, results: list[tuple[float, float]]) -> None:
    leads, seconds = np.transpose(results)
    print(
        f"{name}, {loss}: mean {leads.mean():+.2f}, worst {leads.min():+.2f}, "
        f"{(leads < -MARGIN).sum()} of {len(leads)} trail by more than {MARGIN}; "
        f"{seconds.mean():.2f} s a fit",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3, help="draws of each set at each size")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    together: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for name, read in SETS.items():
        for loss, results in compare(read(), seeds).items():
            report(name, loss, results)
            together[loss] += results
    for loss, results in together.items():
        report("all", loss, results)


if __name__ == "__main__":
    main()
