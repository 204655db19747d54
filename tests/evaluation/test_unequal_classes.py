"""With 95 good parts to 5 bad ones, calling every part good must not look like success."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from univ_ray.evaluation.calibration import calibration_error, reliability
from univ_ray.evaluation.protocols import evaluate
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.target import Target


def parts(train, test, seed=0):
    """The bad ones lie 2.5 deviations away, so the best possible mean recall is 89%."""
    rng = np.random.default_rng(seed)
    truth = (np.arange(train + test) % 20 == 0).astype(int)
    features = rng.normal(size=(len(truth), 8)).astype(np.float32)
    features[:, 0] += 2.5 * truth
    splits = np.where(np.arange(len(truth)) < train, "train", "test")
    splits[: train // 4] = "val"
    return Target(features, truth, splits, ["good", "bad"], "single-label")


@pytest.mark.parametrize("protocol", ["svm", "logistic", "knn", "mul"])
def test_decisions_find_the_rare_class(protocol):
    settings = ProbeSettings(protocol=protocol, metric="mean_per_class_accuracy")
    assert evaluate(parts(1200, 4000), settings, 0).measured.score > 82


def test_probabilities_stay_calibrated_and_the_score_is_that_of_the_decisions():
    target = parts(600, 8000)
    outcome = evaluate(target, ProbeSettings(metric="mean_per_class_accuracy"), 0)
    test = target.of(target.splits == "test")
    decided = outcome.classifier.chosen(test.features).argmax(1)
    assert outcome.measured.score == pytest.approx(
        100 * balanced_accuracy_score(test.truth, decided)
    )
    assert np.mean(decided[test.truth == 1]) > 0.8
    bad = outcome.classifier.probabilities(test.features)[:, 1]
    assert bad.mean() == pytest.approx(0.05, abs=0.015)
    assert calibration_error(reliability(bad, test.truth == 1)) < 0.015
