"""The fast updates against Akata's, written out a row and a class at a time."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import top_k_accuracy_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from univ_ray.linear import SGDLinear
from univ_ray.linear.descent import DEFAULT_STEPS, Moments, SGDRun, SGDSettings
from univ_ray.linear.objectives import RANKING_RULES, signs_of
from univ_ray.linear.quantizer import ProductQuantizer

OBJECTIVES = list(DEFAULT_STEPS)
DIGITS, DIGIT = load_digits(return_X_y=True)


def literal_updates(objective, scores, label, rng=None, rho=None, shares=None):
    classes, updates = len(scores), np.zeros(len(scores))
    wrong = [c for c in range(classes) if c != label]
    if objective.endswith("ovr"):
        for c in range(classes):
            sign = 1 if c == label else -1
            if 1 - sign * scores[c] > 0:
                updates[c] = sign
            if objective == "w-ovr":
                updates[c] *= rho / shares[c] if c == label else (1 - rho) / (1 - shares[c])
        return updates

    def violates(c):
        return 1 - scores[label] + scores[c] > 0

    rival, weight = None, 1
    if objective == "mul":
        rival = max(wrong, key=lambda c: scores[c])
    elif objective == "rnk":
        rival = wrong[rng.integers(classes - 1)]
    else:
        for k in range(1, classes):
            rival = wrong[rng.integers(classes - 1)]
            weight = sum(1 / j for j in range(1, (classes - 1) // k + 1))
            if violates(rival):
                break
    if violates(rival):
        updates[label], updates[rival] = weight, -weight
    return updates


@pytest.mark.parametrize("objective", ["u-ovr", "w-ovr", "mul"])
@pytest.mark.parametrize(
    ("lam", "decay", "average"), [(0, False, False), (0.02, False, True), (0.02, True, False)]
)
def test_batches_of_one_follow_the_literal_update(objective, lam, decay, average):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 150, p=[0.1, 0.2, 0.3, 0.4])
    raw = 5 + 3 * (rng.normal(size=(4, 6))[labels] + rng.normal(size=(150, 6)))
    rows = raw - raw.mean(0)
    rows /= np.sqrt(np.mean(np.sum(rows**2, 1)))

    weights, biases = np.zeros((4, 6)), np.zeros(4) - (objective == "u-ovr")
    history = []
    for t, (x, label) in enumerate(zip(rows, labels, strict=True)):
        step = 1 / (lam * (t + 1 / (lam * 0.37))) if decay else 0.37
        shares = np.bincount(labels) / 150
        updates = literal_updates(objective, weights @ x + biases, label, rho=0.3, shares=shares)
        weights, biases = (
            (1 - step * lam) * weights + step * np.outer(updates, x),
            biases + step * updates,
        )
        history.append(rows @ weights.T + biases)
    t = np.arange(1, 151)
    expected = np.average(history, 0, t * (t + 1) * (t + 2)) if average else history[-1]

    features, truth = torch.tensor(raw).float(), torch.tensor(labels)
    moments = Moments.of(zip(features.split(64), truth.split(64), strict=True), 4)
    descent = SGDRun(SGDSettings(objective, lam, 0.3, decay, average), 0.37, moments)
    for x, label in zip(features.split(1), truth.split(1), strict=True):
        descent.update((x - moments.mean) / moments.scale, signs_of(label, 4))
    found = descent.classifier()
    assert np.allclose(features @ found[0].T + found[1], expected, atol=1e-4)


@pytest.mark.parametrize("objective", ["rnk", "war"])
@pytest.mark.parametrize("own", [-3, 0.9, 1.7, 5], ids=["all", "some", "one", "none violate"])
def test_the_drawn_updates_have_the_literal_distribution(objective, own):
    scores, count = np.array([0.8, -0.5, own, 0.1, -1.2, 0.3, -0.9]), 8000
    rng = np.random.default_rng(0)
    literal = np.array([literal_updates(objective, scores, 2, rng) for _ in range(count)])
    signs = signs_of(torch.full((count,), 2), 7)
    generator = torch.Generator().manual_seed(0)
    fast = RANKING_RULES[objective](torch.tensor(scores).float().repeat(count, 1), signs, generator)

    def shares(updates):
        kinds, counts = np.unique(np.round(updates.astype(float), 3), axis=0, return_counts=True)
        return dict(zip(map(tuple, kinds), counts / count, strict=True))

    assert shares(fast.numpy()) == pytest.approx(shares(literal), abs=0.02)


@pytest.mark.parametrize("objective", ["u-ovr", "mul"])
def test_a_block_adds_up_its_rows_updates(objective):
    rng = np.random.default_rng(0)
    rows, labels, start = rng.normal(size=(9, 5)), np.arange(9) % 3, rng.normal(size=(3, 5))
    moments = Moments.of([(torch.tensor(rows), torch.tensor(labels))], 3)
    descent = SGDRun(SGDSettings(objective, average=False), 0.5, moments)
    descent.weights.copy_(torch.tensor(start))
    descent.biases.zero_()
    descent.update(torch.tensor(rows).float(), signs_of(torch.tensor(labels), 3))
    updates = np.array(
        [literal_updates(objective, start @ x, y) for x, y in zip(rows, labels, strict=True)]
    )
    assert np.allclose(descent.weights, start + 0.5 * updates.T @ rows, atol=1e-5)
    assert np.allclose(descent.biases, 0.5 * updates.mean(0), atol=1e-6)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (255, 1e4), (1e-9, 0)])
def test_the_defaults_match_scikit_learn_at_any_scale(objective, scale, shift):
    features = DIGITS * scale + shift
    ours = SGDLinear(objective).fit(features[::2], DIGIT[::2]).score(features[1::2], DIGIT[1::2])
    theirs = SGDClassifier(random_state=0).fit(DIGITS[::2], DIGIT[::2])
    assert ours > theirs.score(DIGITS[1::2], DIGIT[1::2]) - 0.02


def test_early_stopping_keeps_the_best_epoch_and_step():
    held = np.arange(len(DIGIT)) % 3 == 0
    model = SGDLinear("u-ovr", step=[1e-5, 1, 1e3], epochs=200).fit(DIGITS, DIGIT, validation=held)
    assert model.step_ == 1
    assert len(model.validation_scores_) < 200
    assert model.score(DIGITS[held], DIGIT[held]) == max(model.validation_scores_)
    assert model.validation_scores_[model.n_iter_ - 1] == max(model.validation_scores_)


def test_a_refit_is_a_plain_fit_for_the_chosen_epochs():
    refitted = SGDLinear("mul", refit=True).fit(DIGITS, DIGIT)
    plain = SGDLinear("mul", patience=None, epochs=refitted.n_iter_).fit(DIGITS, DIGIT)
    assert np.array_equal(refitted.coef_, plain.coef_)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_multi_label_rows_are_ranked_and_ignored_ones_pull_nothing(objective):
    truth = np.stack([DIGIT < 3, DIGIT % 2 == 0, DIGIT == 7, DIGIT == 9], axis=1).astype(int)
    truth[:, 3] = -1
    model = SGDLinear(objective).fit(DIGITS, truth)
    assert not model.coef_[3].any()
    scores = model.decision_function(DIGITS)
    assert np.mean(scores[DIGIT == 7, 2] > scores[DIGIT == 7, 1]) > 0.95


def test_top_k_agrees_with_scikit_learn():
    model = SGDLinear("rnk", epochs=1).fit(DIGITS[:100], DIGIT[:100])
    expected = top_k_accuracy_score(DIGIT, model.decision_function(DIGITS), k=3)
    assert model.top_k_score(DIGITS, DIGIT, 3) == expected > model.score(DIGITS, DIGIT)


@pytest.mark.parametrize(
    "bad", [{"objective": "ovr"}, {"rho": 1}, {"decay": True}, {"step": 0}, {"lam": -1}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}="):
        SGDLinear(**bad).fit(DIGITS, DIGIT)


@parametrize_with_checks([SGDLinear(objective) for objective in OBJECTIVES])
def test_scikit_learns_conventions(estimator, check):
    check(estimator)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_gpu_learns_as_well(objective):
    assert SGDLinear(objective, device="cuda").fit(DIGITS, DIGIT).score(DIGITS, DIGIT) > 0.9


@pytest.mark.parametrize("rows", [100, 1500])
def test_a_code_names_the_nearest_centroid_of_each_run(rows):
    features = DIGITS[:rows, :62].astype(np.float32)
    quantizer = ProductQuantizer.fit(features, run=4)
    codes = quantizer.encode(features)
    assert (codes.shape, codes.dtype) == ((rows, 16), np.uint8)
    runs = np.pad(features, [(0, 0), (0, 2)]).reshape(rows, 16, 1, 4)
    least = np.square(runs - quantizer.centroids).sum(3).min(2).sum(1)
    assert np.allclose(np.square(quantizer.decode(codes) - features).sum(1), least, atol=0.05)
    assert least.mean() < 0.02 * features.var(0).sum()
