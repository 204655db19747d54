"""The head of a large target is held to scikit-learn, and its validation rows to their rules."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss

from univ_ray.evaluation import large_head
from univ_ray.evaluation.large_head import StreamedHead
from univ_ray.evaluation.stacking import log_losses
from univ_ray.evaluation.target import Target
from univ_ray.evaluation.validation import draw_validation


def skewed_target(rows, classes=5):
    """Each class has a spread of its own, so that LDA is not the best linear classifier."""
    rng = np.random.default_rng(0)
    labels = np.arange(rows) % classes
    noise = rng.normal(size=(rows, 8)) * rng.lognormal(size=(classes, 8))[labels]
    features = 2 * rng.normal(size=(classes, 8))[labels] + noise + 5
    features = (features / np.sqrt(features.var(0).sum())).astype(np.float32)
    splits = np.where(np.arange(rows) < 0.7 * rows, "train", "val")
    return Target(features, labels, splits, list(map(str, range(classes))), "single-label")


def head_of(target):
    validation = draw_validation(target.truth, target.splits, None, 5000, 3)
    return StreamedHead(target, validation, [], "accuracy")


def test_a_folds_members_are_ridge_and_lda_fitted_without_it(monkeypatch):
    monkeypatch.setattr(large_head, "_LDA_PENALTIES", (1e-6,))
    monkeypatch.setattr(large_head, "_BLOCK_ROWS", 100)
    head = head_of(target := skewed_target(600))
    train, test = target.of(~head.folds[0]), target.of(head.folds[0])
    members = head._fit_members(head.moments - head._sum_moments(head.folds[0]))
    ridge, lda = (head._as_classifier(m, ~head.folds[0]).margins(test.features) for m in members)
    expected = Ridge(large_head._RIDGE_PENALTY).fit(train.features, np.eye(5)[train.truth])
    assert np.allclose(ridge, expected.predict(test.features), atol=1e-4)
    expected = LinearDiscriminantAnalysis("lsqr", priors=np.full(5, 0.2))
    difference = lda - expected.fit(train.features, train.truth).decision_function(test.features)
    assert np.ptp(difference, axis=1).max() < 0.01


def test_the_descent_closes_most_of_the_gap_to_logistic_regression():
    head = head_of(target := skewed_target(10_000))
    train, held = target.of(~head.scored), head.held
    best = LogisticRegression(C=1e4, max_iter=1000).fit(train.features, train.truth)
    least = log_loss(held.truth, best.predict_proba(held.features))
    closed_form = log_losses(head.cross_validate()[0], held.truth).mean()
    descended = log_losses(head.fit().logits, held.truth).mean()
    assert descended - least < 0.25 * (closed_form - least)


@pytest.mark.parametrize(("val_share", "folds"), [(0.1, 1), (0.001, 3)])
def test_every_class_is_scored_and_no_fold_divides_a_group(val_share, folds):
    rng = np.random.default_rng(0)
    of_group = rng.permutation(np.repeat(np.arange(1000), 20 + 20_000 // np.arange(1, 1001)))
    is_val = rng.random(len(of_group)) < val_share
    is_val[np.unique(of_group, return_index=True)[1]] |= folds == 1
    groups = rng.permutation(np.arange(len(of_group)).repeat(2))
    labels, splits = of_group[groups], np.where(is_val[groups], "val", "train")
    validation = draw_validation(labels, splits, groups, 5000, 3)
    available = np.bincount(labels[splits == "val"]) if folds == 1 else np.bincount(labels)
    assert (np.bincount(labels[validation.scored]) >= available.clip(max=10)).all()
    assert len(validation.folds) == folds and validation.scored.sum() <= 10_000
    assert (np.sum(validation.folds, axis=0)[validation.scored] == 1).all()
    for fold in validation.folds:
        assert not np.isin(groups[fold], groups[~fold]).any()
        assert len(np.unique(labels[~fold])) == 1000
