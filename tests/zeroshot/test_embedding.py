import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize

from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.samples import single_labels
from univ_ray.storage import Location
from univ_ray.zeroshot import LabelEmbedding, embedding
from univ_ray.zeroshot.attributes import read_attributes, read_class_list
from univ_ray.zeroshot.coding import Coding

RNG = np.random.default_rng(0)
VECTORS = RNG.random((24, 8))
LABELS = np.arange(720) % 24
FEATURES = VECTORS[LABELS] @ RNG.normal(size=(8, 20)) + 0.4 * RNG.normal(size=(720, 20))
SEEN = LABELS < 18


def fitted(objective="war", features=FEATURES, vectors=VECTORS, **options):
    return LabelEmbedding(objective, epochs=10, **options).fit(
        features[SEEN], LABELS[SEEN], vectors
    )


@pytest.mark.parametrize("objective", ["war", "mul", "rnk", "ridge", "dap"])
def test_unseen_classes_are_recognised_at_any_scale(objective):
    found = fitted(objective).predict(FEATURES[~SEEN], VECTORS[18:])
    assert np.mean(found == LABELS[~SEEN] - 18) > (0.5 if objective == "dap" else 0.8)
    scaled = fitted(objective, 255 * FEATURES + 9, 100 * VECTORS)
    assert np.mean(scaled.predict(255 * FEATURES[~SEEN] + 9, 100 * VECTORS[18:]) == found) > 0.95


def test_vectors_of_classes_without_images_play_no_part():
    assert np.array_equal(fitted().coef_, fitted(vectors=VECTORS[:18]).coef_)
    assert clone(fitted(mu=1)).get_params()["mu"] == 1


def test_sgd_takes_the_slides_steps(monkeypatch):
    monkeypatch.setattr(embedding, "_BATCH", 1)
    rows, truth, prior = FEATURES[:12] / 9, LABELS[:12] % 4, normalize(VECTORS[:4] - 0.5)
    drawn = torch.multinomial(
        torch.full([12], 1 / 3).double(), 24, True, generator=torch.Generator().manual_seed(0)
    )
    weights, classes = np.zeros((20, 8)), prior.copy()
    averages = [weights, classes]
    for t, index in enumerate(drawn.tolist(), start=1):
        x, own = rows[index], truth[index]
        losses = 1 + x @ weights @ (classes - classes[own]).T
        losses[own] = 0
        rival, embedded = losses.argmax(), x @ weights
        weights = weights + 0.3 * (rival != own) * np.outer(x, classes[own] - classes[rival])
        classes = (1 - 0.3 * 0.5) * classes + 0.3 * 0.5 * prior
        classes[own] += 0.3 * embedded
        classes[rival] -= 0.3 * embedded
        averages = [
            a + 4 / (3 + t) * (b - a) for a, b in zip(averages, (weights, classes), strict=True)
        ]
    tensors = torch.tensor(rows).float(), torch.tensor(truth), torch.tensor(prior).float()
    found = LabelEmbedding("mul", step=0.3, mu=0.5, epochs=2)._descend(*tensors, seed=0)
    for ours, literal in zip(found, averages, strict=True):
        assert ours.numpy() == pytest.approx(literal, abs=1e-4)


def test_ridge_is_scikit_learns():
    model, rows = fitted("ridge", lam=0.01), FEATURES[SEEN]
    other = Ridge(0.01 * len(rows) * rows.var(0).sum())
    other.fit(rows, normalize(VECTORS[:18] - VECTORS[:18].mean(0))[LABELS[SEEN]])
    assert model.coef_ == pytest.approx(other.coef_, abs=1e-4)


def test_dap_multiplies_posteriors_over_priors():
    present, rows = VECTORS[:18].mean() < VECTORS, FEATURES[SEEN]
    cost, products = 1 / (0.01 * len(rows) * rows.var(0).sum()), 1
    for column in present.T:
        chances = LogisticRegression(C=cost).fit(rows, column[LABELS[SEEN]]).predict_proba(FEATURES)
        prior = column[:18].mean()
        products = products * (chances / [1 - prior, prior])[:, column.astype(int)]
    scores = fitted("dap", lam=0.01).decision_function(FEATURES, VECTORS)
    assert np.ptp(scores - np.log(products), axis=1).max() < 0.05


def test_the_prior_holds_learnt_embeddings_back():
    def drift(mu):
        model = fitted(mu=mu)
        return np.linalg.norm(model.embed_classes(VECTORS) - model.coding_(VECTORS), axis=1)

    assert drift(0)[:18].mean() > 5 * drift(10)[:18].mean() > 0
    assert not drift(0)[18:].any()


def test_svd_keeps_what_sampling_loses():
    vectors = VECTORS[:, :2] @ RNG.normal(size=(2, 30))

    def likeness(**options):
        coded = Coding.fit(vectors, **options)(vectors)
        return coded @ coded.T

    assert likeness(dimensions=2) == pytest.approx(likeness(), abs=1e-4)
    assert np.abs(likeness(dimensions=2, shorten="sample") - likeness()).max() > 0.1


def test_labels_that_are_not_row_numbers_are_refused():
    for labels in (LABELS + 1, LABELS - 1, LABELS.astype(str)):
        with pytest.raises(ValueError, match="row numbers"):
            LabelEmbedding().fit(FEATURES, labels, VECTORS)


@pytest.mark.parametrize(("name", "least"), [("awa", 0.37), ("cub200", 0.74)])
def test_the_defaults_on_real_data(real_data, name, least):
    file = real_data / f"features/{name}.parquet"
    samples, features = (
        read_feature_files(str(file)),
        np.stack(pq.read_table(file)["features"].to_numpy()),
    )
    folder, labels = Location.of(real_data / name), single_labels(samples.table)
    vectors = read_attributes(folder).of(samples.classes)
    unseen = np.sort(read_class_list(folder / "testclasses.txt", samples.classes))
    test = np.isin(labels, unseen)
    model = LabelEmbedding().fit(features[~test], labels[~test], vectors)
    assert (
        model.score(features[test], np.searchsorted(unseen, labels[test]), vectors[unseen]) > least
    )


def test_yes_and_no_survive_beside_large_numbers():
    vectors = np.array([[300, 1], [20, 0], [40, 1.0]])
    coded = Coding.fit(vectors, "binary", centre=False, normalize=False)(vectors)
    assert coded.tolist() == [[1, 1], [0, 0], [0, 1]]


def test_training_images_tell_classes_with_equal_vectors_apart():
    vectors = VECTORS[[0, 0, *range(2, 24)]]
    rows = LABELS < 2
    assert fitted(vectors=vectors, mu=0).score(FEATURES[rows], LABELS[rows], vectors[:2]) > 0.9
