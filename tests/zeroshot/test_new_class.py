"""A new row for a trained head, and the weights of two zero-shot scores."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.evaluation.target import Target
from univ_ray.zeroshot.methods import fit_score_weights
from univ_ray.zeroshot.new_class import ClassAdder, _remove_shared


def test_what_is_removed_is_a_ridge_regression_of_the_scores():
    rng = np.random.default_rng(0)
    rows, direction = 3 + rng.normal(size=(12, 20)), rng.normal(size=20)
    weights, centre, left_out = _remove_shared(direction, rows, 0.3)
    ridge = Ridge(0.3 * rows.var(0).sum())
    np.testing.assert_allclose(weights, direction - ridge.fit(rows, rows @ direction).coef_)
    assert np.mean((rows - centre) @ weights) == pytest.approx(0)
    for index, row in enumerate(rows):
        others = np.delete(rows, index, 0)
        fitted = ridge.fit(others, others @ direction).predict([row])[0]
        assert left_out[index] == pytest.approx(row @ direction - fitted)


@pytest.mark.parametrize("margin_scale", [0.01, 100])
def test_a_new_class_competes_fairly_at_any_scale(margin_scale):
    """The features share a large mean, and the head weighs them unequally and drops some."""
    rng = np.random.default_rng(0)
    centres, factors = rng.normal(size=(9, 60)), np.repeat([4.0, 1.0, 0.0], 20)

    def draw(labels):
        signal = centres[labels] + 0.7 * rng.normal(size=(len(labels), 60))
        return (5 + signal) / factors.clip(min=1)

    labels = np.arange(160) % 8
    weighted = (draw(labels) * factors)[:, :40].astype(np.float32)
    ridge = Ridge(100).fit(weighted, margin_scale * np.eye(8)[labels])
    train = Target(weighted, labels, np.full(160, "train"), list("abcdefgh"), "single-label")
    detector = OutOfDistributionDetector.fit(train, np.ones(160, bool))
    head = Classifier(ridge.coef_, ridge.intercept_, train.classes, False, "", detector=detector)
    head = head.fold_in_weights(factors)
    adder, truth = ClassAdder(head), np.arange(900) % 9
    test = draw(truth)
    for row in (adder.from_name(centres[8] * factors), adder.from_images(draw(np.full(5, 8)))):
        assert not row.weights[40:].any()
        right = np.c_[head.margins(test), test @ row.weights + row.bias].argmax(1) == truth
        assert right[truth == 8].mean() > 0.85
        assert right[truth < 8].mean() > 0.97


def test_a_useless_score_gets_next_to_no_weight_whatever_its_scale():
    rng = np.random.default_rng(0)
    truth = np.arange(600) % 4
    useful = 0.01 * (2 * np.eye(4)[truth] + rng.normal(size=(600, 4)))
    useless = 50 * rng.normal(size=(600, 4))
    weights = fit_score_weights(np.stack([useless, useful]), truth)
    assert 0.01 * weights[1] == pytest.approx(2, rel=0.15)  # the true log odds
    assert 50 * weights[0] < 0.15
