"""The stacked head, on Gaussian classes whose best classifier is known."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, softmax

from univ_ray.errors import InputError
from univ_ray.evaluation import head as head_module
from univ_ray.evaluation.estimate import OutOfFold, allow_for_cross_validation, selection_optimism
from univ_ray.evaluation.folds import draw_folds
from univ_ray.evaluation.head import fit_head, weigh_names
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.metrics import PER_CLASS, Predictions
from univ_ray.evaluation.stacking import PRIOR_STRENGTH, fit_stacking_weights
from univ_ray.evaluation.target import Target

CLASSES, WIDTH = 8, 40
MEANS = 2.8 * np.eye(CLASSES, WIDTH, dtype=np.float32)
ONE_PART = LayerGroups([[WIDTH]])


def draw(sizes, seed=0):
    labels = np.repeat(np.arange(CLASSES), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
    features = (MEANS[labels] + noise + 3).astype(np.float32)
    splits = np.full(len(labels), "train")
    return Target(features, labels, splits, list("abcdefgh"), "single-label")


FRESH = draw(250, seed=99)


def fresh_score(head, fresh=FRESH):
    return fresh.score(head.classifier.margins(fresh.features), "accuracy")


@pytest.mark.parametrize("multi_label", [False, True])
def test_stacking_weights_minimise_the_penalised_loss(multi_label):
    rng = np.random.default_rng(0)
    labels, row_weights = rng.integers(4, size=60), rng.integers(3, size=60)
    positives = np.eye(4)[labels]
    scores = rng.normal(size=(3, 60, 4)) + np.array([2, 1, 0])[:, None, None] * (positives - 0.5)
    y_true = np.where(rng.random((60, 4)) < 0.1, -1, positives) if multi_label else labels
    prior = np.array([0.3, 0.5, 0.4])

    def objective(weights):
        logits = sum(weight * member for weight, member in zip(weights, scores, strict=True))
        if multi_label:
            likelihoods = np.where(y_true < 0, 1, expit(logits * (2 * y_true - 1))).prod(1)
        else:
            likelihoods = softmax(logits, 1)[np.arange(60), labels]
        entropy = np.sum(weights * np.log(weights / prior) - weights)
        return PRIOR_STRENGTH * entropy - row_weights @ np.log(likelihoods)

    wanted = minimize(objective, prior, bounds=[(1e-9, None)] * 3).x
    assert fit_stacking_weights(scores, y_true, row_weights, prior) == pytest.approx(
        wanted, abs=0.01
    )


def test_the_names_agreement_is_in_deviations_over_every_shuffle():
    means = np.random.default_rng(0).normal(size=(5, 5)) + 2 * np.eye(5)
    sums = [means[range(5), order].sum() for order in itertools.permutations(range(5))]
    agreement = (sums[0] - np.mean(sums)) / np.std(sums)
    assert weigh_names(means, np.eye(5)) == pytest.approx(0.2 * (agreement - 0.5) ** 2)


@pytest.mark.parametrize("shots", [1, 2, 5])
def test_good_names_help_from_one_label_a_class_and_shuffled_ones_cost_nothing(shots):
    target = draw(shots)
    alone, named, shuffled = (
        fit_head(target, ONE_PART, names, "accuracy")
        for names in ([], [MEANS], [np.roll(MEANS, 1, axis=0)])
    )
    by_names = FRESH.score(FRESH.features @ MEANS.T, "accuracy")
    assert fresh_score(named) > max(fresh_score(alone) + 8, by_names - 6)
    assert shuffled.name_share == 0
    assert fresh_score(shuffled) == pytest.approx(fresh_score(alone), abs=0.1)
    assert named.folds.is_one_shot == (shots == 1)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_one_matrix_is_the_weighted_sum_of_its_members(multi_label, monkeypatch):
    """A row that weighs nothing is left out, so the head gives its out-of-fold logits."""
    target = draw([12, 12, 8, 8, 6, 6, 5, 5])
    if multi_label:
        target = replace(target, truth=target.positives(slice(None)), task="multi-label")
    folds = draw_folds(target.truth, None)
    row_weights = np.where(folds.masks[0], 1e-9, 1)
    monkeypatch.setattr(head_module, "weigh_rows", lambda *_: row_weights)
    layers = LayerGroups([[10, 6, 6, 6, 6], [6]])
    head = fit_head(target, layers, [MEANS], "accuracy", cross_fit=False)
    difference = (head.classifier.margins(target.features) - head.logits)[folds.masks[0]]
    if not multi_label:  # A softmax ignores what is added to every class.
        difference -= difference.mean(1, keepdims=True)
    assert head.name_share > 0.2
    assert np.abs(difference).max() < 0.01


def test_the_weight_goes_to_the_layers_that_tell_the_classes_apart():
    # As in a network's layers, no single column stands for a class.
    rotation = np.linalg.qr(np.random.default_rng(2).normal(size=(WIDTH, WIDTH)))[0]

    def with_noise(target):
        noise = 100 * np.random.default_rng(1).normal(size=(len(target.truth), 3 * WIDTH))
        features = np.hstack([noise, target.features @ rotation], dtype=np.float32)
        return replace(target, features=features)

    head = fit_head(with_noise(draw(20)), LayerGroups([[WIDTH] * 4]), [], "accuracy")
    assert head.group_shares[-1] > 0.75
    plain = fit_head(draw(20), ONE_PART, [], "accuracy")
    assert fresh_score(head, with_noise(FRESH)) > fresh_score(plain) - 2


def test_one_label_a_class_uses_no_inner_layer():
    target = draw(1)
    wide = replace(target, features=np.hstack([target.features, target.features[::-1]]))
    weights = fit_head(wide, LayerGroups([[WIDTH, WIDTH]]), [], "accuracy").classifier.weights
    assert not weights[:, WIDTH:].any()
    plain = fit_head(target, ONE_PART, [], "accuracy").classifier.weights
    assert np.allclose(weights[:, :WIDTH], plain, atol=1e-4)


def test_rare_classes_are_found_under_a_per_class_metric():
    target = draw([100] * 4 + [6] * 4)
    balanced, plain = (fit_head(target, ONE_PART, [], name) for name in (PER_CLASS, "accuracy"))
    assert fresh_score(balanced) > max(70, fresh_score(plain) + 3)


def test_copies_in_a_group_do_not_flatter_the_score():
    noise = replace(draw(8), truth=np.random.default_rng(0).permutation(draw(8).truth))
    tripled = replace(noise.of(np.arange(192) % 64), groups=np.arange(192) % 64)
    assert tripled.score(fit_head(tripled, ONE_PART, [], "accuracy").logits, "accuracy") < 25
    with pytest.raises(InputError, match="one group"):
        draw_folds(noise.truth, np.zeros(64))


def test_rows_that_a_network_trained_on_are_learnt_from_but_neither_scored_nor_weigh_it():
    target = draw(30)
    trained_on = np.arange(240) % 3 > 0
    memorised = np.random.default_rng(0).normal(size=(240, WIDTH))
    memorised += 5 * MEANS[target.truth] * trained_on[:, None]
    features = np.hstack([target.features, memorised], dtype=np.float32)
    tuned = replace(target, features=features, trained_on=trained_on)
    head = fit_head(tuned, LayerGroups([[WIDTH], [WIDTH]]), [], "accuracy")
    assert np.array_equal(head.scored, ~trained_on)
    assert head.group_shares[0] > 0.8


def test_the_best_of_many_useless_candidates_is_corrected_to_chance():
    rng, ids = np.random.default_rng(0), np.arange(100)
    raw, corrected = [], []
    for _ in range(12):
        labels = rng.integers(2, size=100)
        rivals = [OutOfFold(ids, np.eye(2)[rng.integers(2, size=100)]) for _ in range(20)]
        rivals.sort(key=lambda rival: np.mean(rival.logits.argmax(1) != labels))
        raw.append(100 * np.mean(rivals[0].logits.argmax(1) == labels))
        options = labels, None, "single-label", "accuracy"
        corrected.append(raw[-1] - selection_optimism(rivals[0], rivals[1:], *options))
    assert np.mean(raw) > 57
    assert np.mean(corrected) == pytest.approx(50, abs=2.5)
    clearly_best = OutOfFold(ids, np.eye(2)[labels])
    assert selection_optimism(clearly_best, rivals, *options) == 0


def test_a_perfect_score_keeps_an_interval_and_equal_methods_differ_by_nothing():
    perfect = Predictions.of(np.arange(40) % 2, np.eye(2)[np.arange(40) % 2], "single-label")
    first, second = (
        allow_for_cross_validation(perfect.measured("accuracy"), optimism, 0.03, np.ones(40))
        for optimism in (0, 1)
    )
    assert 1.96 * np.std(first.resamples) == pytest.approx(9.8, abs=0.1)  # Wilson: 8.8
    assert np.allclose(np.subtract(first.resamples, second.resamples), 1, atol=1e-3)
    assert second.score == 99
