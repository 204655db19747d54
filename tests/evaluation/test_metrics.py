import numpy as np
import pytest
from sklearn.metrics import average_precision_score, top_k_accuracy_score

from univ_ray.evaluation import metrics
from univ_ray.evaluation.metrics import Predictions


def test_a_class_absent_from_the_test_split_is_left_out_of_the_mean():
    answers = Predictions.of(np.array([0, 0, 0, 2]), np.eye(3)[[0, 0, 1, 2]], "single-label")
    assert answers.score("accuracy") == 75
    assert answers.score("mean_per_class_accuracy") == pytest.approx(100 * (2 / 3 + 1) / 2)


def test_top_5_is_scikit_learns():
    rng = np.random.default_rng(0)
    labels, scores = np.arange(200) % 12, rng.random((200, 12))
    found = Predictions.of(labels, scores, "single-label").measured("accuracy").scores
    assert found["top5_accuracy"] == pytest.approx(100 * top_k_accuracy_score(labels, scores, k=5))


@pytest.mark.parametrize("score", [0.0, np.nan])
def test_a_classifier_that_says_nothing_is_not_always_right(score):
    answers = Predictions.of(np.arange(4), np.full((4, 4), score), "single-label")
    assert answers.score("accuracy") <= 25


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_is_scikit_learns_with_ties_and_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    positive, scores = rng.random(60) < 0.3, rng.integers(0, 12, 60).astype(float)
    counts = np.stack([np.ones(60, int), rng.integers(0, 3, 60)])
    expected = [100 * average_precision_score(positive.repeat(n), scores.repeat(n)) for n in counts]
    assert metrics.average_precision(positive, scores, False, counts) == pytest.approx(expected)


def test_voc_2007_uses_eleven_points_and_leaves_out_difficult_examples():
    # Without the difficult one: hit, miss, miss, hit. Precision is 1 up to recall 0.5, then 0.5.
    truth = np.array([[-1, 1, 0, 0, 1], [0, 0, 0, 0, 0]]).T
    scores = np.array([[5, 4, 3, 2, 1]] * 2, dtype=float).T
    assert Predictions.of(truth, scores, "voc2007").score("") == pytest.approx(
        100 * (6 + 5 / 2) / 11
    )
    assert Predictions.of(truth, scores, "multi-label").score("") == pytest.approx(75)


def test_retrieval_divides_by_the_hits_that_were_possible():
    relevant = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]], dtype=bool)
    found = metrics.retrieval_precisions(relevant, np.array([9, 1, 0]))
    assert found == pytest.approx([(1 + 2 / 3) / 3, 1 / 2])


@pytest.mark.parametrize("metric", ["accuracy", metrics.PER_CLASS])
def test_a_given_label_whose_class_the_corrections_emptied_counts_as_an_error(metric):
    answers = Predictions.of(np.array([0, 1, -1]), np.eye(2)[[0, 1, 1]], "single-label")
    assert answers.score(metric) == pytest.approx(200 / 3)
