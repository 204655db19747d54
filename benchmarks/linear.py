"""`SGDLinear` and `LinearProbe` against scikit-learn, on the same rows."""

from __future__ import annotations

import resource
import sys
import warnings
from statistics import median

import numpy as np
import psutil
import pyarrow.parquet as pq
from sklearn.base import BaseEstimator
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from benchmarks.measure import in_new_process, shared_data, timed
from univ_ray.data.layouts import read_samples
from univ_ray.data.reading import read_views
from univ_ray.data.samples import single_labels
from univ_ray.linear import LinearProbe, SGDLinear
from univ_ray.models.representation import open_model

COSTS = [0.01, 0.1, 1, 10, 100, 1000]
WIDER = "fisher:words=4:stripes=0"


def birds() -> tuple[np.ndarray, np.ndarray]:
    table = pq.read_table(shared_data("features/cub200.parquet"))
    return np.stack(table["features"].to_numpy()).astype(np.float32), table["label"].to_numpy()


def flowers() -> tuple[np.ndarray, np.ndarray]:
    samples = read_samples(str(shared_data("flowers102")))
    model = open_model(WIDER, samples)
    rows, images, _ = read_views(samples.root, samples.table, model.views)
    return model.embed(images), single_labels(rows)


def usual_seconds(estimator: BaseEstimator, features: np.ndarray, labels: np.ndarray) -> float:
    """Take the median of as many fits as ten seconds hold: a short one alone is mostly noise."""
    times: list[float] = []
    while sum(times) < 10:
        times.append(timed(estimator.fit, features, labels)[0])
    return median(times)


def compare(name: str, features: np.ndarray, labels: np.ndarray) -> None:
    # Unit length is what scikit-learn's defaults expect, and where liblinear is fastest.
    train, test, known, truth = train_test_split(
        normalize(features), labels, test_size=0.3, stratify=labels, random_state=0
    )
    print(f"{name}: {len(train):,} x {train.shape[1]:,}, {len(set(labels))} classes")
    pairs = {
        "OVR SGD": (SGDLinear(), SGDClassifier(n_jobs=2, random_state=0)),
        "probe": (LinearProbe(), GridSearchCV(LinearSVC(), {"C": COSTS}, cv=3, n_jobs=2)),
    }
    for title, (ours, theirs) in pairs.items():
        ours.fit(train[::4], known[::4])  # so that neither side pays for loading its libraries
        SGDClassifier(n_jobs=2, max_iter=1).fit(train[::4], known[::4])
        fast, slow = (usual_seconds(estimator, train, known) for estimator in (ours, theirs))
        print(
            f"  {title}: {fast:.2f} s, {ours.score(test, truth):.1%}; scikit-learn {slow:.2f} s, "
            f"{theirs.score(test, truth):.1%}; {slow / fast:.1f}x",
            flush=True,
        )


def added_memory(loss: str, rows: int = 50_000, width: int = 256, classes: int = 1000) -> float:
    """Measure the megabytes by which the probe's selection raises a process's peak."""
    rng = np.random.default_rng(0)
    labels = np.arange(rows) % classes
    features = rng.standard_normal((classes, width), np.float32)[labels]
    for block in np.split(features, 50):
        block += 3 * rng.standard_normal(block.shape, np.float32)
    LinearProbe(loss=loss).fit(features[:200], labels[:200] % 2)  # type: ignore[arg-type]
    before = psutil.Process().memory_info().rss
    LinearProbe(loss=loss).fit(features, labels)  # type: ignore[arg-type]
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


SETS = {"cub200": birds, "flowers102": flowers}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or [*SETS, "squared_hinge", "logistic"]:
        if name in SETS:
            compare(name, *SETS[name]())
        else:
            added = in_new_process("benchmarks.linear", f"added_memory({name!r})", {})
            print(f"{name} on 50,000 x 256, 1,000 classes: {added:.0f} MB more", flush=True)
