"""The head of a large target against tuned SVMs and logistic regression, on the same features."""

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measure import shared_data, timed
from univ_ray.evaluation.large_head import StreamedHead
from univ_ray.evaluation.protocols import fit_linear_probe
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.target import Target
from univ_ray.evaluation.validation import MOST_SCORED, draw_validation


def read_target(name: str) -> Target:
    table = pq.read_table(shared_data(f"features/{name}.parquet"))
    features = np.stack(table["features"].to_numpy()).astype(np.float32)
    features /= np.sqrt(features.var(0).sum())
    classes, labels = np.unique(table["label"].to_numpy(), return_inverse=True)
    rng = np.random.default_rng(0)
    splits = rng.choice(["train", "val", "test"], len(labels), p=[0.49, 0.21, 0.3])
    target = Target(features, labels, splits, classes.tolist(), "single-label")
    return target.of(rng.permutation(len(labels)))


def compare(name: str) -> None:
    target = read_target(name)
    train, test = target.of(target.splits != "test"), target.of(target.splits == "test")
    validation = draw_validation(train.truth, train.splits, None, MOST_SCORED, 5)
    seconds, head = timed(lambda: StreamedHead(train, validation, [], "accuracy").fit())
    results = {"the head, with its folds": (seconds, head.classifier)}
    for protocol in ("svm", "logistic"):
        settings = ProbeSettings.model_validate({"protocol": protocol, "metric": "accuracy"})
        seconds, (classifier, _) = timed(fit_linear_probe, train, settings, "cpu")
        results[protocol] = seconds, classifier
    for kind, (seconds, classifier) in results.items():
        score = test.score(classifier.margins(test.features), "accuracy")
        print(f"{name}, {len(train.truth):,} labels, {kind}: {score:.1f}% in {seconds:.1f} s")


if __name__ == "__main__":
    for name in ("cub200", "awa"):
        compare(name)
