"""Correcting a zero-shot classifier's bias gains where it can, and otherwise does nothing."""

import numpy as np
import pytest
from scipy.special import softmax

from univ_ray.linear.class_bias import equalize_shares, estimate_class_bias

CLASSES = 10


def draw(counts, bias=0.0, seed=0):
    """Draw clusters of features, and their logits with a random bias of this size."""
    rng = np.random.default_rng(seed)
    centres = np.eye(CLASSES, 32)
    labels = np.repeat(np.arange(len(counts)), counts)
    features = centres[labels] + 0.2 * rng.normal(size=(len(labels), 32))
    return 10 * features @ centres.T + bias * rng.normal(size=CLASSES), features, labels


def accuracy(logits, labels):
    return np.mean(logits.argmax(1) == labels)


def test_equalized_classes_have_equal_shares():
    logits = draw([30] * CLASSES, bias=3)[0]
    shares = softmax(logits + equalize_shares(logits), axis=1).mean(0)
    np.testing.assert_allclose(shares, 1 / CLASSES, atol=0.002)
    assert np.isfinite(equalize_shares(1000 * logits)).all()


@pytest.mark.parametrize("each", [30, 400])
def test_a_bias_is_removed_from_equal_classes(each):
    logits, features, labels = draw([each] * CLASSES, bias=4, seed=1)
    assert accuracy(logits, labels) < 0.9
    assert accuracy(logits + estimate_class_bias(logits, features), labels) > 0.98


@pytest.mark.parametrize("bias", [0, 2])
@pytest.mark.parametrize(
    "counts",
    [[300], [150, 150], [100] * 3, [50] * 8, [900] + [10] * 9, [400 // 2**i for i in range(9)]],
)
def test_absent_and_unequal_classes_are_left_alone(counts, bias):
    for seed in range(3):
        logits, features, labels = draw(counts, bias, seed)
        assert accuracy(logits + equalize_shares(logits), labels) < accuracy(logits, labels)
        assert not estimate_class_bias(logits, features).any()


def test_copies_of_one_class_do_not_hide_that_it_would_be_split():
    for seed in range(10):
        logits, features, labels = draw([30] + [8] * 9, bias=4, seed=seed)
        rows = np.r_[np.tile(np.arange(30), 9), np.arange(len(labels))]
        logits, labels = logits[rows], labels[rows]
        corrected = logits + estimate_class_bias(logits, features[rows])
        assert accuracy(corrected, labels) >= accuracy(logits, labels)


def test_few_or_identical_images_give_no_correction():
    logits, features, _ = draw([4] * CLASSES, bias=4)
    assert not estimate_class_bias(logits, features).any()
    assert not estimate_class_bias(logits[[0] * 100], features[[0] * 100]).any()
