"""What the estimators do with scarce data, groups, a caller's torch modes, and divergence."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits

from univ_ray.linear import LinearProbe, SGDLinear, probe
from univ_ray.zeroshot import LabelEmbedding

DIGITS, DIGIT = (part[:200] for part in load_digits(return_X_y=True))
VECTORS = np.random.default_rng(0).normal(size=(10, 8))


def fitted(model):
    vectors = [VECTORS] if isinstance(model, LabelEmbedding) else []
    return clone(model).fit(DIGITS, DIGIT, *vectors)


@pytest.mark.parametrize("loss", ["squared_hinge", "logistic"])
def test_scarce_data_is_scored_on_every_row(loss):
    labels = DIGIT[:101]
    model = LinearProbe(loss=loss).fit(DIGITS[:101], labels)
    hits = 101 * np.array(list(model.validation_scores_.values()))
    assert np.allclose(hits, hits.round())
    assert 0.85 < model.validation_scores_[model.lam_] < 1


def test_large_sets_are_not_cross_validated():
    assert probe.cross_validates(245, 10)
    assert not probe.cross_validates(5000, 10)
    assert not probe.cross_validates(2000, 1000)


@pytest.mark.parametrize("kind", ["folds", "split", "sgd"])
def test_a_group_is_never_on_both_sides(kind, monkeypatch):
    """Only a row's twins tell its class, so any score far above chance is a leak."""
    monkeypatch.setattr(probe, "cross_validates", lambda *_: kind == "folds")
    groups = np.arange(200).repeat(4)
    features = np.random.default_rng(0).normal(size=(200, 300))[groups]

    def best(groups_given):
        model = SGDLinear() if kind == "sgd" else LinearProbe()
        scores = model.fit(features, groups % 4, groups=groups_given).validation_scores_
        return max(scores if kind == "sgd" else scores.values())

    assert best(groups) < 0.6 < best(None)


@pytest.mark.parametrize("count", [1, 2, 3, 200])
@pytest.mark.parametrize("multi_label", [False, True])
def test_few_groups_lone_rows_and_ignored_labels_are_coped_with(count, multi_label):
    truth = np.append(DIGIT[:-1], 10)
    if multi_label:
        truth = np.eye(11, dtype=int)[truth]
        truth[:50, 0] = -1
    groups = [f"camera {row % count}" for row in range(200)]
    model = LinearProbe().fit(DIGITS, truth, groups=groups)
    assert np.isfinite(model.coef_).all()
    assert (model.lam_ in model.validation_scores_) == (count > 1)


@pytest.mark.parametrize("model", [LinearProbe(), SGDLinear()], ids=repr)
def test_groups_of_another_length_are_refused(model):
    with pytest.raises(ValueError, match="each of the 200 rows"):
        model.fit(DIGITS, DIGIT, groups=[1, 2])


@pytest.mark.parametrize(
    "model",
    [LinearProbe(), SGDLinear(epochs=2), LabelEmbedding(epochs=2), LabelEmbedding("ridge")],
    ids=repr,
)
def test_a_callers_torch_modes_change_nothing(model):
    with torch.autocast("cpu"), torch.no_grad():
        inside = fitted(model)
        assert torch.is_autocast_enabled("cpu")
    assert np.array_equal(inside.coef_, fitted(model).coef_)


@pytest.mark.parametrize(
    "model",
    [
        SGDLinear("war", step=3e38),
        SGDLinear("war", step=3e38, patience=None),
        SGDLinear(step=np.inf),
        LabelEmbedding(step=1e39),
        LabelEmbedding(step=10, mu=0, epochs=30),
        LabelEmbedding("mul", step=10, mu=0, epochs=30),
    ],
    ids=repr,
)
def test_divergence_is_named(model):
    with pytest.raises(ValueError, match=r"diverged with step=.*smaller step"):
        fitted(model)


def test_a_diverged_step_loses_to_the_others():
    model = fitted(SGDLinear("war", step=[3e38, np.inf, 0.2]))
    assert model.step_ == 0.2
    assert np.isfinite(model.coef_).all()
