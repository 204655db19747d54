import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from univ_ray.evaluation import metrics


def test_a_class_absent_from_the_test_split_is_left_out_of_the_mean():
    labels, scores = np.array([0, 0, 0, 2]), np.eye(3)[[0, 0, 1, 2]]
    assert metrics.accuracy(labels, scores) == 75
    assert metrics.mean_per_class_accuracy(labels, scores) == pytest.approx(100 * (2 / 3 + 1) / 2)


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_is_scikit_learns_with_ties(seed):
    rng = np.random.default_rng(seed)
    positive, scores = rng.random(60) < 0.3, rng.integers(0, 12, 60).astype(float)
    expected = 100 * average_precision_score(positive, scores)
    assert metrics.average_precision(positive, scores, False) == pytest.approx(expected)


def test_voc_2007_uses_eleven_points_and_leaves_out_difficult_examples():
    # Without the difficult one: hit, miss, miss, hit. Precision is 1 up to recall 0.5, then 0.5.
    truth = np.array([[-1, 1, 0, 0, 1], [0, 0, 0, 0, 0]]).T
    scores = np.array([[5, 4, 3, 2, 1]] * 2, dtype=float).T
    found = metrics.mean_average_precision(truth, scores, eleven_point=True)
    assert found == pytest.approx(100 * (6 + 5 * 0.5) / 11)
    assert metrics.mean_average_precision(truth, scores) == pytest.approx(75)


def test_retrieval_divides_by_the_hits_that_were_possible():
    relevant = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]], dtype=bool)
    expected = 100 * ((1 + 2 / 3) / 3 + (1 / 2) / 1) / 2
    assert metrics.retrieval_map(relevant, np.array([9, 1, 0])) == pytest.approx(expected)
