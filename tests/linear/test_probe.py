import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from univ_ray.evaluation.calibration import calibration_error, reliability
from univ_ray.linear import LinearProbe


def blobs(rows=600, width=40, classes=6, seed=0):
    """Overlapping classes in correlated, non-negative features, as a network's are."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    latent = rng.normal(size=(classes, 12))[labels] + 1.3 * rng.normal(size=(rows, 12))
    features = latent @ rng.normal(size=(12, width)) + rng.normal(size=(rows, width))
    return features.clip(min=0), labels


def exact_svc(cost):
    """A large intercept_scaling lifts liblinear's penalty from the intercept."""
    return LinearSVC(C=cost, intercept_scaling=1000, dual=False, tol=1e-10, max_iter=100_000)


@pytest.mark.parametrize("lam", [1e-1, 1e-3])
@pytest.mark.parametrize("rows", [600, 30], ids=["tall", "wide"])
def test_it_solves_the_problem_that_linear_svc_solves(lam, rows):
    features, labels = blobs(rows)
    probe = LinearProbe(lam).fit(features, labels)
    expected = exact_svc(probe.cost_).fit(features, labels).decision_function(features)
    assert np.abs(probe.decision_function(features) - expected).max() < 0.02


def test_the_logistic_loss_is_logistic_regression():
    features, labels = blobs()
    probe = LinearProbe(1e-3, loss="logistic").fit(features, labels)
    expected = LogisticRegression(C=probe.cost_, tol=1e-9, max_iter=10_000).fit(features, labels)
    assert np.abs(probe.coef_ - expected.coef_).max() < 0.01 * np.abs(expected.coef_).max()


@pytest.mark.parametrize("loss", ["squared_hinge", "logistic"])
def test_an_ignored_row_counts_for_the_other_classes_only(loss):
    features, labels = blobs()
    truth = np.stack([labels < 2, labels % 2 == 0], axis=1).astype(int)
    truth[:200, 0] = -1
    probe = LinearProbe(1e-3, loss).fit(features, truth)
    for column, rows in enumerate([slice(200, None), slice(None)]):
        logistic = LogisticRegression(C=probe.cost_, tol=1e-9, max_iter=10_000)
        other = logistic if loss == "logistic" else exact_svc(probe.cost_)
        expected = other.fit(features[rows], truth[rows, column]).decision_function(features)
        assert np.abs(probe.decision_function(features)[:, column] - expected).max() < 0.03


@pytest.mark.parametrize(("scale", "shift"), [(255, 0), (1e-6, 0), (1e20, 0), (1, 1000)])
def test_the_scale_of_the_features_does_not_matter(scale, shift):
    features, labels = blobs()
    plain = LinearProbe().fit(features, labels)
    scaled = LinearProbe().fit(features * scale + shift, labels)
    assert scaled.lam_ == plain.lam_
    assert np.mean(scaled.predict(features * scale + shift) == plain.predict(features)) > 0.995


def test_it_chooses_the_penalty_that_is_best_on_the_validation_rows():
    features, labels = blobs(300, 100)
    held = np.arange(300) >= 180
    probe = LinearProbe().fit(features, labels, validation=held)
    assert probe.validation_scores_[probe.lam_] == max(probe.validation_scores_.values())
    alone = LinearProbe(probe.lam_).fit(features[~held], labels[~held])
    score = alone.score(features[held], labels[held])
    assert probe.validation_scores_[probe.lam_] == pytest.approx(score, abs=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_features_that_are_always_zero_change_nothing(seed):
    features, labels = blobs(width=11, seed=seed)
    padded = np.zeros((len(features), 304))
    padded[:, np.random.default_rng(seed).permutation(304)[:11]] = features
    found, expected = (
        LinearProbe(1e-3).fit(rows, labels).decision_function(rows) for rows in (padded, features)
    )
    np.testing.assert_allclose(found, expected, atol=0.02)


@pytest.mark.parametrize("loss", ["squared_hinge", "logistic"])
def test_a_choice_per_class_serves_the_rare_classes(loss):
    def draw(rng, counts):
        labels = np.repeat(np.arange(4), counts)
        return 2 * np.eye(4, 60)[labels] + rng.standard_normal((len(labels), 60)), labels

    gains = []
    for rng in map(np.random.default_rng, range(4)):
        known, balanced = draw(rng, [200, 12, 12, 12]), draw(rng, [300] * 4)
        by_row, by_class = (LinearProbe(loss=loss, per_class=p).fit(*known) for p in (False, True))
        gains.append(by_class.score(*balanced) - by_row.score(*balanced))
    assert np.mean(gains) > 0.01


def test_a_signal_in_a_faint_direction_is_found():
    rng = np.random.default_rng(0)
    labels = np.arange(2000) % 2
    features = rng.normal(size=(2000, 10))
    features[:, 0] = 1e-2 * (labels + 0.1 * rng.normal(size=2000))
    assert (
        LinearProbe().fit(features[:1000], labels[:1000]).score(features[1000:], labels[1000:])
        > 0.99
    )


@pytest.mark.parametrize("loss", ["squared_hinge", "logistic"])
@pytest.mark.parametrize("block", [2**21, 1500], ids=["whole", "in blocks"])
def test_sample_weights_are_scikit_learns(loss, block, monkeypatch):
    monkeypatch.setattr("univ_ray.linear.solver._BLOCK", block)
    features, labels = blobs()
    weights = np.random.default_rng(0).integers(0, 4, len(labels)) * (1 + 5 * (labels == 0))
    probe = LinearProbe(1e-3, loss).fit(features, labels, sample_weight=weights)
    logistic = LogisticRegression(C=probe.cost_, tol=1e-9, max_iter=10_000)
    other = logistic if loss == "logistic" else exact_svc(probe.cost_)
    repeated = other.fit(features.repeat(weights, 0), labels.repeat(weights))
    weighted = clone(other).fit(features, labels, sample_weight=weights)
    method = "predict_proba" if loss == "logistic" else "decision_function"
    ours, *theirs = (getattr(model, method)(features) for model in (probe, repeated, weighted))
    assert np.abs(ours - np.array(theirs)).max() < 0.02


@pytest.mark.parametrize("rows", [300, 2400], ids=["folds", "split"])
def test_rows_without_weight_affect_neither_the_penalty_nor_the_calibration(rows):
    features, labels = blobs(rows + 3000)
    is_noise = np.random.default_rng(0).random(rows) < 0.5
    noisy = np.where(is_noise, np.roll(labels[:rows], 1), labels[:rows])
    probe = LinearProbe().fit(features[:rows], noisy, sample_weight=~is_noise)
    clean = LinearProbe().fit(features[:rows][~is_noise], noisy[~is_noise])
    test = features[rows:], labels[rows:]
    assert probe.score(*test) == pytest.approx(clean.score(*test), abs=0.03)
    assert probe.predict_proba(test[0]).max(1).mean() == pytest.approx(probe.score(*test), abs=0.06)


@pytest.mark.parametrize("loss", ["squared_hinge", "logistic"])
@pytest.mark.parametrize("rows", [300, 2400], ids=["folds", "split"])
def test_probabilities_are_calibrated(loss, rows):
    features, labels = blobs(rows + 3000)
    probe = LinearProbe(loss=loss).fit(features[:rows], labels[:rows])
    probabilities = probe.predict_proba(features[rows:])
    bins = reliability(probabilities.max(1), probe.predict(features[rows:]) == labels[rows:])
    assert calibration_error(bins) < 0.05


def test_a_few_separable_rows_do_not_prove_certainty():
    labels = np.arange(30) % 3
    features = np.eye(3)[labels] + 0.05 * np.random.default_rng(0).normal(size=(30, 3))
    assert 0.9 < LinearProbe().fit(features, labels).predict_proba(features).max(1).mean() < 0.99


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows fall into different folds, so "
    "they choose another penalty and temperature than weighted rows do."
}


@parametrize_with_checks([LinearProbe()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learns_conventions(estimator, check):
    check(estimator)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_gives_the_same_classifier():
    features, labels = blobs()
    cpu, gpu = (LinearProbe(1e-3, device=d).fit(features, labels) for d in ("cpu", "cuda"))
    assert np.abs(cpu.decision_function(features) - gpu.decision_function(features)).max() < 0.02


def test_accuracy_equals_linear_svcs_on_real_features(real_data):
    table = pq.read_table(real_data / "features/cub200.parquet")
    features = np.stack(table["features"].to_numpy()).astype(np.float32)
    labels = table["label"].to_numpy()
    train = np.arange(len(labels)) % 3 == 0
    probe = LinearProbe().fit(features[train], labels[train])
    svc = LinearSVC(C=probe.cost_, dual=False).fit(features[train], labels[train])
    ours, theirs = (model.score(features[~train], labels[~train]) for model in (probe, svc))
    assert ours > 0.5
    assert abs(ours - theirs) <= 0.003


@pytest.mark.parametrize("loss", ["squared_hinge", "logistic"])
@pytest.mark.parametrize("multi_label", [False, True])
def test_blocks_of_classes_or_rows_give_what_the_whole_does(loss, multi_label, monkeypatch):
    features, labels = blobs(classes=7)
    truth = np.eye(7, dtype=int)[labels] if multi_label else labels
    whole = LinearProbe(1e-3, loss).fit(features, truth).decision_function(features)
    monkeypatch.setattr("univ_ray.linear.solver._BLOCK", 1500)
    blocked = LinearProbe(1e-3, loss).fit(features, truth).decision_function(features)
    assert np.abs(blocked - whole).max() < 0.02
