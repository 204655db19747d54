from dataclasses import replace

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.protocols import evaluate
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.target import Target
from univ_ray.storage import Location

PROTOCOLS = ["svm", "logistic", "knn", "kshot", "retrieval", "u-ovr", "w-ovr", "mul", "rnk", "war"]


def target(task="single-label", noise=1.0):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 4
    features = (2 * np.eye(4, 10)[labels] + noise * rng.normal(size=(400, 10))).astype(np.float32)
    truth = labels if task == "single-label" else np.eye(4, dtype=np.int8)[labels]
    splits = np.repeat(["train", "val", "test"], [200, 80, 120])
    return Target(features, truth, splits, list("abcd"), task)


def score(outcome):
    return next(iter(outcome.measured.scores.values()))


@pytest.mark.parametrize("task", ["single-label", "multi-label"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_better_features_score_better(protocol, task):
    settings = ProbeSettings(protocol=protocol, draws=2)
    clean, noisy = (score(evaluate(target(task, noise), settings, 0)) for noise in (0.1, 30))
    assert clean == pytest.approx(100)
    assert noisy < 45


@pytest.mark.parametrize("protocol", ["svm", "logistic", "knn", "w-ovr", "war"])
def test_the_test_split_guides_no_choice(protocol):
    honest, settings = target(), ProbeSettings(protocol=protocol)
    test = honest.splits == "test"
    scrambled = replace(
        honest,
        truth=np.where(test, (honest.truth + 1) % 4, honest.truth),
        features=honest.features * np.where(test, 3, 1).astype(np.float32)[:, None],
    )
    first, second = evaluate(honest, settings, 0), evaluate(scrambled, settings, 0)
    assert first.details == second.details
    assert score(second) < 25 < score(first)
    if first.classifier:
        assert np.array_equal(first.classifier.weights, second.classifier.weights)


def test_nearest_neighbours_agree_with_scikit_learn():
    data = target()
    outcome, test = evaluate(data, ProbeSettings(protocol="knn"), 0), data.splits == "test"
    other = KNeighborsClassifier(
        outcome.details["neighbours"], metric="cosine", weights=lambda d: np.exp(-d / 0.07)
    ).fit(data.features[~test], data.truth[~test])
    assert score(outcome) == pytest.approx(100 * other.score(data.features[test], data.truth[test]))


def test_retrieval_agrees_with_a_literal_loop():
    data = target()
    test = data.splits == "test"
    unit = data.features / np.linalg.norm(data.features, axis=1, keepdims=True)
    precisions = []
    for query, label in zip(unit[test], data.truth[test], strict=True):
        hits = data.truth[~test][np.argsort(-unit[~test] @ query)[:7]] == label
        precisions.append(sum(hits[: k + 1].mean() for k in range(7) if hits[k]) / 7)
    outcome = evaluate(data, ProbeSettings(protocol="retrieval", retrieved=7), 0)
    assert outcome.measured.scores == {"map@7": pytest.approx(100 * np.mean(precisions))}


def test_more_shots_score_higher_and_draws_are_seeded():
    def shots(count, seed=0):
        return evaluate(target(), ProbeSettings(protocol="kshot", shots=count), seed)

    assert score(shots(1)) + 10 < score(shots(20))
    assert shots(1).details["std_over_draws"] > 0
    assert shots(1) == shots(1) != shots(1, seed=1)


def test_the_chosen_metric_comes_first():
    outcome = evaluate(target(), ProbeSettings(metric="mean_per_class_accuracy"), 0)
    assert list(outcome.measured.scores) == ["mean_per_class_accuracy", "accuracy"]


def test_a_class_without_training_rows_keeps_the_others_in_place(tmp_path):
    data = target(noise=0.1)
    data = replace(data, splits=np.where(data.truth == 1, "test", data.splits))
    evaluate(data, ProbeSettings(), 0).classifier.save(Location.of(tmp_path / "probe"))
    predicted = Classifier.load(Location.of(tmp_path / "probe")).margins(data.features).argmax(1)
    assert np.array_equal(predicted == data.truth, data.truth != 1)
