"""Calibration and off-topic images, on DINOv2's features of real data sets."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measure import run_job
from benchmarks.target_samples import TARGETS, cut
from univ_ray.data.layouts import read_samples
from univ_ray.evaluation.calibration import calibration_error, reliability
from univ_ray.evaluation.image_classifier import ImageClassifier
from univ_ray.jobs.local_features import image_features
from univ_ray.models.spec import Reading

MODEL = "facebook/dinov2-small@98"
TRAINING = 600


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shipped(Path(scratch))
