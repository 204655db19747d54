"""Calibration, off-topic images and `review`, on DINOv2's features of real data sets.

It compares `review` with cleanlab, if that is installed.
"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from benchmarks.fit_data import TARGETS, cut
from benchmarks.measure import run_job, shared_data, timed
from univ_ray.audit_labels.stage import findings_in
from univ_ray.data.layouts import read_samples
from univ_ray.data.samples import single_labels
from univ_ray.evaluation.calibration import calibration_error, reliability
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.jobs.local_features import image_features
from univ_ray.models.spec import Reading

MODEL = "facebook/dinov2-small@98"
TRAINING, CHANGED = 600, 0.05


def features_of(path: Path) -> dict[str, np.ndarray]:
    parts = image_features(MODEL, Reading(precision="auto"))(read_samples(str(path)))
    return {name: row for ids, rows, _ in parts for name, row in zip(ids, rows, strict=True)}


def shipped(folder: Path) -> None:
    """Train on 600 images of each target, and test on 900 others."""
    targets = [cut(name, folder, TRAINING + 900, tested=900) for name in TARGETS]
    run_job("transfer", "--model", MODEL, "--target", *targets, "--out", folder / "out")
    answers = pq.read_table(folder / "out/predictions.parquet").to_pandas()
    tested = {}
    for path in targets:
        every = features_of(path)
        tested[path.stem] = np.stack(
            [every[name] for name in answers[answers.target == path.stem].id]
        )
    for name, rows in answers.groupby("target"):
        classifier = ImageClassifier(str(folder / "out/models" / MODEL), name)
        declined = {other: classifier.declined(own).mean() for other, own in tested.items()}
        bins = reliability(rows.probability.to_numpy(), rows.correct.to_numpy())
        error = (
            "" if classifier.multi_label else f"calibration error {calibration_error(bins):.3f},"
        )
        others = " ".join(
            f"{other} {share:.0%}" for other, share in declined.items() if other != name
        )
        print(f"{name}: {error} keeps {1 - declined[name]:.1%}, declines {others}", flush=True)


def reviewed(name: str) -> None:
    samples = read_samples(str(shared_data(name)))
    ids, every = samples.table["id"].to_pylist(), features_of(shared_data(name))
    features = np.stack([every[one] for one in ids])
    truth, classes = single_labels(samples.table), list(samples.classes)
    rows = np.arange(len(ids))
    for seed in range(3):
        rng = np.random.default_rng(seed)
        changed = rng.permutation(rows)[: round(CHANGED * len(rows))]
        given = truth.copy()
        given[changed] = (truth[changed] + rng.integers(1, len(classes), len(changed))) % len(
            classes
        )
        found = findings_in(features.copy(), given, classes, list(map(str, rows)), rows, rows)
        first = sorted((one for one in found if one.kind == "label"), key=lambda one: -one.score)
        ranks = {"review": np.array([int(one.id) for one in first])}
        if importlib.util.find_spec("cleanlab"):
            ranks |= cleanlab_ranks(features, given)
        shares = {k: np.isin(changed, own[: len(changed)]).mean() for k, own in ranks.items()}
        print(
            name, seed, *(f"{method} {share:.1%}" for method, share in shares.items()), flush=True
        )


def cleanlab_ranks(features: np.ndarray, given: np.ndarray) -> dict[str, np.ndarray]:
    from cleanlab.rank import get_label_quality_scores

    ranks = {}
    for cost in (1, 10):
        probe = LogisticRegression(C=cost, max_iter=1000)
        chances = cross_val_predict(probe, normalize(features), given, cv=5, method="predict_proba")
        ranks[f"cleanlab, C={cost}:"] = np.argsort(get_label_quality_scores(given, chances))
    return ranks


def at_scale(count: int = 1_000_000, classes: int = 100, width: int = 384) -> None:
    rng = np.random.default_rng(0)
    truth = rng.integers(classes, size=count)
    features = rng.standard_normal((count, width), np.float32)
    features += 0.5 * rng.standard_normal((classes, width), np.float32)[truth]
    rows = np.arange(count)
    names = list(map(str, range(classes))), list(map(str, rows))
    seconds, _ = timed(list, findings_in(features, truth, *names, rows, rows))
    print(f"review of {count:,} x {width} random features: {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shipped(Path(scratch))
    reviewed("scene15")
    reviewed("eurosat")
    at_scale()
