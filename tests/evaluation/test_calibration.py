from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score, confusion_matrix, f1_score

from univ_ray.evaluation.calibration import Calibration, calibration_error, reliability
from univ_ray.evaluation.mistakes import tabulate_predictions
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.evaluation.target import Target

RNG = np.random.default_rng(0)
MARGINS = RNG.normal(size=(4000, 5)).astype(np.float32)
LABELS = (softmax(3 * MARGINS, axis=1).cumsum(1) < RNG.random((4000, 1))).sum(1).clip(max=4)
PRESENT = (expit(3 * MARGINS - 2) > RNG.random((4000, 5))).astype(np.int8)
IDS, NAMES = list(map(str, range(4000))), list("abcde")


def test_the_scale_that_made_the_labels_is_found_again():
    assert Calibration.fit(MARGINS / 100, LABELS).inverse_temperature == pytest.approx(
        300, rel=0.06
    )
    found = Calibration.fit(MARGINS, PRESENT)
    assert (found.inverse_temperature, found.offset) == pytest.approx((3, -2), rel=0.06)
    chances = found.probabilities(MARGINS)
    best = max(f1_score(PRESENT, chances > t, average="macro") for t in np.linspace(0.1, 0.9, 17))
    assert f1_score(PRESENT, found.chosen(MARGINS), average="macro") > best - 0.005


def test_a_few_right_answers_do_not_prove_certainty():
    margins = np.eye(2, dtype=np.float32)[[0, 1] * 5]
    chances = Calibration.fit(margins, np.array([0, 1] * 5)).probabilities(margins)
    assert chances.max() == pytest.approx(10 / 11, abs=0.01)


def test_the_calibration_error_weighs_each_tenth_by_its_images():
    bins = reliability(np.array([0.95, 0.95, 1.0, 0.52]), np.array([True, True, True, False]))
    assert calibration_error(bins) == pytest.approx((0.1 + 0.52) / 4)


def test_mistakes_agree_with_scikit_learn():
    halves = [(IDS[rows], MARGINS[rows], LABELS[rows]) for rows in (slice(900), slice(900, None))]
    table, mistakes = tabulate_predictions(halves, NAMES, Calibration(3))
    matrix = confusion_matrix(LABELS, MARGINS.argmax(1))
    recalls = 100 * matrix.diagonal() / matrix.sum(1)
    assert [one.name for one in mistakes.classes] == [NAMES[i] for i in np.argsort(recalls)]
    assert [one.score for one in mistakes.classes] == pytest.approx(np.sort(recalls))
    assert mistakes.confusions[0].images == (matrix - np.diag(matrix.diagonal())).max()
    wrong = table.filter(~table["correct"].to_numpy())
    assert mistakes.errors[0].probability == pytest.approx(max(wrong["probability"].to_pylist()))

    _, mistakes = tabulate_predictions(
        [(IDS, MARGINS, PRESENT)], NAMES, Calibration(3, -2, [0.5] * 5)
    )
    precisions = 100 * average_precision_score(PRESENT, MARGINS, average=None)
    assert [one.score for one in mistakes.classes] == pytest.approx(np.sort(precisions))


@pytest.mark.parametrize("width", [64, 3000])
def test_new_rows_of_known_classes_are_kept_and_others_declined(width):
    centres = RNG.normal(size=(20, width))

    def rows(first):
        return (centres[first + np.arange(1000) % 10] + RNG.normal(size=(1000, width))).astype("f")

    known = np.repeat(rows(0)[:500], 2, axis=0)  # A copy must not count as a neighbour.
    train = Target(known, np.zeros(1000, int), np.full(1000, "train"), ["a"], "single-label")
    train = replace(train, groups=np.arange(1000) // 2)
    fitted = OutOfDistributionDetector.fit(train, np.ones(1000, bool))
    assert 0.01 < fitted.is_unknown(rows(0)).mean() < 0.08
    assert fitted.is_unknown(rows(10)).mean() > 0.9
