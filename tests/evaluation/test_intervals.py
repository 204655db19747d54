import numpy as np
import pytest
from scipy import stats
from scipy.stats import binomtest

from univ_ray.evaluation.intervals import Evidence
from univ_ray.evaluation.metrics import Grouping, Predictions, measure, weighted_mean
from univ_ray.evaluation.universality import ScoreTable


def evidence(right):
    """`right` is seeds x methods x images, on one target."""
    truth = np.zeros(right.shape[2], int)
    found = [
        [Predictions(truth, 1 - own, 2, "single-label").measured("accuracy") for own in methods]
        for methods in right.astype(int)
    ]
    scores = np.array([[[one.scores["accuracy"]] for one in row] for row in found])
    resamples = np.array([[one.resamples for one in row] for row in found]).mean(0).T[:, :, None]
    return Evidence(ScoreTable(["a", "b"], ["t"], scores.mean(0), "a"), scores, resamples)


def test_with_one_seed_a_score_has_the_binomial_interval():
    right = np.tile(np.arange(1000) < 700, (1, 2, 1))
    expected = 100 * 1.96 * np.sqrt(0.7 * 0.3 / 1000)
    assert evidence(right).score_margins[0, 0] == pytest.approx(expected, rel=0.12)


def test_pairing_shows_a_gain_that_is_smaller_than_either_interval():
    found = evidence(np.arange(1000) < np.array([[[700], [715]]]))
    assert found.score_margins.min() > 1.5
    assert found.gap("b", "a")[0] == pytest.approx(5)
    assert not found.tied("b", "a")


def test_the_same_gain_on_unrelated_images_is_a_tie():
    order = np.random.default_rng(0).permutation(1000)
    assert evidence(np.array([[np.arange(1000) < 700, order < 715]])).tied("b", "a")


def test_seeds_add_students_interval():
    scores = np.array([[[50.0], [61]], [[50], [58]], [[50], [67]]])
    table = ScoreTable(["a", "b"], ["t"], scores.mean(0), "a")
    found = Evidence(table, scores, np.tile(table.values, (9, 1, 1)))
    low, high = stats.ttest_1samp([61, 58, 67], 0).confidence_interval()
    assert found.score_margins[1, 0] == pytest.approx((high - low) / 2)
    assert found.aggregate_margins["b"]["mnrg"] == pytest.approx(high - low)


def test_equal_methods_are_called_different_about_one_time_in_twenty():
    rng = np.random.default_rng(0)
    told_apart = [not evidence(rng.random((1, 2, 300)) < 0.6).tied("a", "b") for _ in range(100)]
    assert 1 <= sum(told_apart) <= 11


def test_repeating_each_image_in_a_group_does_not_narrow_the_interval():
    right = np.random.default_rng(0).random(100) < 0.7
    thrice, groups = np.repeat(right, 3), np.repeat(np.arange(100), 3)
    alone = measure(lambda counts: {"": weighted_mean(right, counts)}, 100)
    grouped = measure(lambda counts: {"": weighted_mean(thrice, counts)}, 300, Grouping(groups))
    assert grouped.resamples == alone.resamples


def test_leaked_rows_count_neither_in_the_score_nor_in_its_interval():
    right = np.random.default_rng(0).random(100) < 0.7
    clean = measure(lambda counts: {"": weighted_mean(right[50:], counts)}, 50)
    grouping = Grouping(np.arange(100), leaked=np.arange(100) < 50)
    assert measure(lambda counts: {"": weighted_mean(right, counts)}, 100, grouping) == clean


def test_a_perfect_score_on_few_images_has_a_margin():
    table = ScoreTable(["a"], ["t"], np.full((1, 1), 100.0), "a")
    evidence = Evidence(table, np.full((1, 1, 1), 100.0), np.full((200, 1, 1), 100.0), 20)
    low = binomtest(20, 20).proportion_ci(method="wilson").low
    assert evidence.score_margins.item() == pytest.approx(100 * (1 - low))


def test_two_test_patients_that_happen_to_agree_give_a_wide_interval():
    table = ScoreTable(["a"], ["t"], np.full((1, 1), 90.0), "a")
    resamples = np.tile([89.0, 90, 90, 91], 50).reshape(-1, 1, 1)
    two, many = (Evidence(table, np.full((1, 1, 1), 90.0), resamples, count) for count in (2, 50))
    assert two.score_margins.item() > 50
    assert many.score_margins.item() < 2
