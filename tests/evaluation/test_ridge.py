"""The closed forms against fitting again, literally, without each fold."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from univ_ray.evaluation.ridge import CrossValidatedRidge

RNG = np.random.default_rng(0)
LABELS = np.array([0] * 14 + [1] * 9 + [2] * 6 + [3])  # The last class is in one fold alone.
POSITIVES = np.eye(4)[LABELS]
WEIGHTS = RNG.uniform(0.5, 2, len(LABELS))
TARGETS = RNG.normal(size=POSITIVES.shape) + POSITIVES
FOLDS = [np.flatnonzero(np.arange(len(LABELS)) % 4 == fold) for fold in range(4)]
PENALTY = 0.3


def ridge(rows, queries, labels, weights, targets):
    return Ridge(PENALTY, fit_intercept=False).fit(rows, targets, weights).predict(queries)


def within_classes(rows, labels, weights):
    """Return the class means, and the inverse of the penalised scatter about them."""
    means = np.stack([np.average(rows[labels == c], 0, weights[labels == c]) for c in set(labels)])
    deviations = rows - means[labels]
    scatter = (deviations.T * weights) @ deviations + PENALTY * np.eye(rows.shape[1])
    return means, np.linalg.inv(scatter)


def lda(rows, queries, labels, weights, targets):
    means, precision = within_classes(rows, labels, weights)
    scores = queries @ precision @ means.T - np.diag(means @ precision @ means.T) / 2
    return np.column_stack([scores, *[scores.min(1)] * (4 - len(means))])


def ridge_with_class_intercepts(rows, queries, labels, weights, targets):
    means, precision = within_classes(rows, labels, weights)
    slopes = precision @ ((rows - means[labels]).T * weights) @ targets
    intercepts = np.diag(within_classes(targets - rows @ slopes, labels, weights)[0])
    return queries @ slopes + np.append(intercepts, [intercepts.mean()] * (4 - len(means))) / 2


@pytest.mark.parametrize("width", [5, 60])
@pytest.mark.parametrize(
    ("fast", "slow"),
    [
        (lambda solver: solver.regress(TARGETS), ridge),
        (lambda solver: solver.discriminate(), lda),
        (lambda solver: solver.regress_within_classes(TARGETS), ridge_with_class_intercepts),
    ],
)
def test_one_inverse_gives_the_fit_and_every_refit_without_a_fold(fast, slow, width):
    features = np.eye(4, width)[LABELS] + np.random.default_rng(1).normal(size=(30, width))
    fresh = np.random.default_rng(2).normal(size=(7, width))
    fit = fast(CrossValidatedRidge(features @ features.T, PENALTY, POSITIVES, WEIGHTS, FOLDS))

    def refit(rows, queries):
        train, queries = (
            np.pad(x, [(0, 0), (0, 1)], constant_values=1) for x in (features, queries)
        )
        return slow(train[rows], queries, LABELS[rows], WEIGHTS[rows], TARGETS[rows])

    every_row = np.arange(30)
    assert np.allclose((fresh @ features.T + 1) @ fit.duals + fit.offsets, refit(every_row, fresh))
    for fold in FOLDS:
        assert np.allclose(fit.out_of_fold[fold], refit(np.delete(every_row, fold), features[fold]))
