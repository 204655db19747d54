"""`fit`, `embed` and `review` from Python, and the classifier that `fit` returns."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import univ_ray
from tests.helpers import encoded, picture, small_model, stages, write
from univ_ray import InputError
from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.spec import ModelSpec, probe_file
from univ_ray.storage import Location

NUMBERS = {"red": 2, "green": 10, "blue": 1}  # As text, they sort in another order.


def draw(key, count):
    names = list(NUMBERS) * count
    images = [picture((key, row), name) for row, name in enumerate(names)]
    return images, np.array([NUMBERS[name] for name in names])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("api") / "net")


@pytest.fixture(scope="module")
def fitted(model):
    images, labels = draw("train", 20)
    settings = {"minutes": 0.01, "out": model.parent / "out", "models": model, "precision": "fp32"}
    result = univ_ray.fit(images, labels, **settings)
    return SimpleNamespace(result=result, data=(images, labels), settings=settings)


def test_fit_returns_a_classifier_that_scikit_learn_can_score(fitted):
    result, (images, labels) = fitted.result, draw("test", 10)
    assert result.scores == result.all_scores["fitted"] and result.scores["data"] > 80
    assert (result.path / "report.html").exists()
    for classifier in (result.classifier, univ_ray.load_classifier(result.path, device="cpu")):
        assert classifier.classes_.tolist() == classifier.classes == [1, 2, 10]
        predicted, probabilities = classifier.predict(images), classifier.predict_proba(images)
        assert predicted == classifier.classes_[probabilities.argmax(1)].tolist()
        assert classifier.score(images, labels) == metrics.accuracy_score(labels, predicted) > 0.8
        assert metrics.get_scorer("roc_auc_ovr")(classifier, images, labels) > 0.9


def test_score_weighs_rows_and_refuses_other_labels(fitted):
    classifier, (images, _) = fitted.result.classifier, draw("test", 1)
    labels = [*classifier.predict(images[:2]), 7]
    assert classifier.score(images, torch.tensor(labels), [1, 1, 2]) == 0.5
    with pytest.raises(InputError, match="None of the labels"):
        classifier.score(images, list(NUMBERS))
    with pytest.raises(InputError, match="3 images and 2 labels"):
        classifier.score(images, labels[:2])
    with pytest.raises(InputError, match="not available"):
        univ_ray.load_classifier(fitted.result.path, device="cuda:99")


def test_a_rerun_on_the_same_pixels_reuses_every_stage(fitted):
    (images, labels), before = fitted.data, stages(fitted.result.path)
    again = univ_ray.fit((np.stack(images), labels), **fitted.settings)
    assert (stages(again.path), again.scores) == (before, fitted.result.scores)


def test_an_output_folder_names_the_model_in_its_summary(fitted, tmp_path):
    shutil.copytree(fitted.result.classifier.folder.path, tmp_path / "models/other")
    write(tmp_path / "summary.json", json.dumps({"model": "models/other"}))
    assert univ_ray.load_classifier(tmp_path).folder.name == "other"
    assert univ_ray.load(tmp_path)[0].width == univ_ray.load(fitted.result.path)[0].width
    write(tmp_path / "summary.json", json.dumps({"model": "models/gone"}))
    with pytest.raises(InputError, match="models/gone, which is missing"):
        univ_ray.load_classifier(tmp_path)


def test_a_mistyped_setting_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'minutes'"):
        univ_ray.fit(*draw("train", 2), out=tmp_path / "out", minute=1)
    assert not (tmp_path / "out").exists()


def test_embed_gives_row_i_for_image_i_in_every_form(model, tmp_path):
    images, _ = draw("embed", 4)
    module, preprocess = univ_ray.load(model)
    with torch.no_grad():
        expected = module(torch.stack(list(map(preprocess, images)))).numpy()
    files = [write(tmp_path / f"{row:02}.png", image) for row, image in enumerate(images)]
    tensor = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    order = [11, 3, 3, 0]
    for given, rows in [
        *((form, slice(None)) for form in (images, map(encoded, images), tensor, tmp_path)),
        ([files[row] for row in order], order),
        (pd.DataFrame({"path": files}).iloc[order], order),
    ]:
        features = univ_ray.embed(given, model=model, precision="fp32")
        np.testing.assert_allclose(features, expected[rows], atol=1e-4)


def test_embed_gives_sixteen_bit_images_one_scale(model):
    images = [np.asarray(image) for image in draw("deep", 2)[0]]
    expected = univ_ray.embed(images, model=model, precision="fp32")
    deep = [image.astype(np.uint16) * 16 for image in images]
    for settings in ({}, {"pixel_max": 255 * 16}):
        features = univ_ray.embed(deep, model=model, precision="fp32", **settings)
        assert np.abs(features - expected).max() < 0.02 * np.abs(expected).max()


def classifier_of_features(folder, calibration):
    """Its margins are its features."""
    multi_label, where = bool(calibration.thresholds), Location.of(folder)
    head = np.eye(2, dtype=np.float32), np.zeros(2, np.float32), ["common", "rare"]
    Classifier(*head, multi_label, "logistic", calibration=calibration).save(probe_file(where))
    ModelSpec(networks=[], probes=["data"]).write(where)
    return univ_ray.load_classifier(folder)


def test_a_served_probability_is_that_of_the_predicted_label(tmp_path):
    classifier = classifier_of_features(tmp_path, Calibration(1.0, np.log([0.9, 0.1]).tolist()))
    labels, of_labels, probabilities = classifier.answer(np.array([[0, 1]]), unknown=False)
    assert labels == ["rare"]
    assert of_labels[0] == probabilities[0, 1] == pytest.approx(np.e / (9 + np.e))


def test_a_multi_label_score_is_scikit_learns(tmp_path):
    classifier = classifier_of_features(tmp_path, Calibration(1.0, thresholds=[0.5, 0.5]))
    features, y = (
        np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]),
        np.array([[1, 1], [1, 1], [0, 0], [1, 0]]),
    )
    lists = [classifier.classes_[row == 1] for row in y]
    expected = metrics.accuracy_score(y, features > 0)
    assert classifier.score(features, y) == classifier.score(features, lists) == expected == 0.75


def test_embed_never_drops_a_row(model, tmp_path):
    good = write(tmp_path / "good.png", picture(0))
    for bad in (b"?", write(tmp_path / "bad.png", b"?"), tmp_path / "gone.png", None):
        with pytest.raises(InputError, match="image 1"):
            univ_ray.embed([good, bad], model=model)


@pytest.mark.parametrize("as_paths", [False, True])
def test_review_names_the_callers_rows(as_paths, model, tmp_path):
    images, labels = draw("review", 20)
    labels[7], images[40] = NUMBERS["red"], images[13]
    if as_paths:
        images = [write(tmp_path / f"photos/{row}.png", image) for row, image in enumerate(images)]
    findings = univ_ray.review(images, labels, model=model, out=tmp_path / "out")
    wrong = findings[findings.kind == "label"].iloc[0]
    assert (wrong.row, wrong.given, wrong.suggested) == (7, NUMBERS["red"], NUMBERS["green"])
    copies = findings[findings.kind == "duplicate"]
    assert {13, 40} in [set(pair) for pair in zip(copies.row, copies.duplicate_of, strict=True)]
