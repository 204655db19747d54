"""A classifier from class names alone: predicting, saving, exporting and serving it."""

import shutil

import numpy as np
import pytest
import tifffile
import torch
import transformers as hf
from PIL import Image

import univ_ray
from tests.helpers import class_folders, encoded, picture, read_csv, small_model, write
from univ_ray.data.class_names import MAX_CLASSES, read_classes
from univ_ray.evaluation.from_names import ClassifierFromNames

CLASSES = ["red", "green", "blue"]
IMAGES = [picture(f"new {colour}", colour) for colour in CLASSES]


def probabilities_in(printed):
    rows = read_csv(printed.out)
    return {(row["id"], row["label"]): float(row["probability"]) for row in rows}


def test_probabilities_are_the_librarys_own_softmax(model):
    classifier = ClassifierFromNames(model, read_classes(CLASSES), prompts=["{}"])
    classifier.reading = classifier.reading.model_copy(update={"precision": "fp32"})
    is_clip = "clip" in hf.AutoConfig.from_pretrained(model).model_type
    rules = {"padding": "max_length", "max_length": 12, "return_attention_mask": is_clip}
    tokens = hf.AutoTokenizer.from_pretrained(model)(CLASSES, return_tensors="pt", **rules)
    images = [*IMAGES, picture("between", "yellow"), picture("neither", "grey")]
    pixels = hf.AutoImageProcessor.from_pretrained(model)(images, return_tensors="pt")
    with torch.no_grad():
        logits = hf.AutoModel.from_pretrained(model)(**tokens, **pixels).logits_per_image
    np.testing.assert_allclose(classifier.predict_proba(images), logits.softmax(1), atol=0.02)


def test_a_folder_is_labelled_and_the_saved_model_needs_no_text_tower(model, run, tmp_path):
    photos, copy = class_folders(tmp_path / "photos", CLASSES, 3), tmp_path / "copy"
    shutil.copytree(model, copy)
    given = ["predict", "--model", copy, "--classes", "Red, green,blue", photos]
    first = run(*given, "--save", tmp_path / "saved")
    best = [row for row in read_csv(first.out) if row["rank"] == "1"]
    assert [row["label"].lower() for row in best] == [row["id"].split("/")[0] for row in best]
    assert (len(best), list(best[0])) == (9, ["id", "rank", "label", "probability"])
    assert "no score" in first.err
    assert "corrected" not in first.err
    run(*given, "--save", tmp_path / "saved")  # Its own unchanged files are replaced.

    shutil.rmtree(copy)
    again = run("predict", "--model", tmp_path / "saved", photos)
    assert probabilities_in(again) == pytest.approx(probabilities_in(first), abs=1e-5)
    assert "not calibrated. It was made from class names" in again.err


def test_bands_are_chosen_and_the_rows_go_to_a_file(clip, run, tmp_path):
    bands = 16 * np.asarray(picture("scan", "red"), np.uint16)[:, :, [2, 2, 2, 1, 0]]
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    given = ["predict", "--model", clip, "--classes", ",".join(CLASSES), tmp_path / "a.tif"]
    assert "bands=" in run(*given, status=2).err
    for setting, label in (("bands=[5,4,3]", "red"), ("bands=[3,4,5]", "blue")):
        run(*given, setting, "--out", tmp_path / "p.csv")
        assert read_csv(tmp_path / "p.csv")[0]["label"] == label


def test_it_sees_the_whole_image(clip, tmp_path):
    cropping = shutil.copytree(clip, tmp_path / "cropping")
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "crop_size": 32}
    hf.CLIPImageProcessor(size={"shortest_edge": 32}, **settings).save_pretrained(cropping)
    wide = Image.new("RGB", (320, 32), (200, 40, 40))
    wide.paste((40, 40, 200), (144, 0, 176, 32))  # The central crop is all blue.
    assert univ_ray.load_classifier(cropping, classes=CLASSES).predict([wide]) == ["red"]


def test_python_saves_it_into_a_new_folder_only(clip, tmp_path):
    file = write(tmp_path / "classes.csv", "name,description\nA,red\nB,green\nC,blue\n")
    classifier = univ_ray.load_classifier(clip, classes=file)
    assert classifier.score(IMAGES, ["A", "B", "C"]) == 1
    classifier.save(tmp_path / "first")
    with pytest.warns(UserWarning, match="not calibrated"):
        univ_ray.load_classifier(tmp_path / "first").save(tmp_path / "second")
    with pytest.warns(UserWarning, match="not calibrated"):
        reopened = univ_ray.load_classifier(tmp_path / "second")
    np.testing.assert_array_equal(reopened.predict_proba(IMAGES), classifier.predict_proba(IMAGES))
    with pytest.raises(univ_ray.InputError, match="not empty"):
        classifier.save(tmp_path)


def test_a_name_that_attracts_every_image_is_corrected_aloud(clip, run, tmp_path, monkeypatch):
    from univ_ray.models.text_tower import TextTower

    photos = class_folders(tmp_path / "photos", CLASSES, 25)
    unbiased = univ_ray.load_classifier(clip, classes=CLASSES)
    files = sorted(photos.glob("green/*"))
    greens = np.concatenate(list(unbiased._extract(files)))
    weights = unbiased.probe.weights.copy()
    # Move `red` towards the green images, until it takes half of them.
    lead = np.median(greens @ (weights[1] - weights[0]) / (greens @ greens.mean(0)))
    weights[0] += lead * greens.mean(0)
    monkeypatch.setattr(TextTower, "embed_classes", lambda *_: weights)

    def predict(*flags):
        given = ["--model", clip, "--classes", ",".join(CLASSES), "--top-k", 1, photos]
        printed = run("predict", *given, *flags)
        right = [row["id"].startswith(row["label"]) for row in read_csv(printed.out)]
        return np.mean(right), "bias was corrected" in printed.err

    assert predict("--no-correction") == (pytest.approx(5 / 6, abs=0.04), False)
    assert predict("--save", tmp_path / "saved") == (pytest.approx(1, abs=0.04), True)
    with pytest.warns(UserWarning, match="not calibrated"):
        assert univ_ray.load_classifier(tmp_path / "saved").score(files, ["green"] * 25) > 0.9
    in_python = univ_ray.load_classifier(clip, classes=CLASSES)
    assert not in_python.correct_bias(files[:14])  # fewer than five for each class
    assert in_python.correct_bias(sorted(photos.glob("*/*")))


def test_bad_input_is_refused_with_its_cause(clip, run, tmp_path):
    photos = class_folders(tmp_path / "photos", ["red"], 1)
    mine = write(tmp_path / "mine/model.json", "my own")
    many = write(tmp_path / "many.txt", "\n".join(f"kind{n}" for n in range(MAX_CLASSES + 1)))
    named = ["--model", clip, "--classes"]
    cases = {
        "no text tower": ["--model", "torchvision/resnet18", "--classes", "red,blue"],
        "add-classes": ["--model", small_model(tmp_path / "small"), "--classes", "red,blue"],
        "name 2 is empty": [*named, "red,,blue"],
        "name 1 is empty": [*named, ""],
        "repeats": [*named, "red,Red"],
        "limit of 25,000": [*named, many],
        "fitted on images": [*named, "red,blue", "--unknown"],
        "not replaced": [*named, "red,blue", "--save", mine.parent],
        "among the data": [*named, "red,blue", "--save", photos / "model"],
        "or --classes": [],
    }
    for cause, words in cases.items():
        printed = run("predict", *words, photos, status=2)
        assert (cause in printed.err, printed.out) == (True, ""), printed.err
    assert mine.read_text() == "my own"


@pytest.fixture
def saved(clip, tmp_path):
    classifier = univ_ray.load_classifier(clip, classes=CLASSES)
    classifier.save(tmp_path / "saved")
    return tmp_path / "saved", classifier


def test_it_is_exported_to_onnx_with_its_labels(saved, run, tmp_path):
    import onnxruntime

    folder, classifier = saved
    run("export", "--model", folder, "--input", "batch", "--out", tmp_path / "names.onnx")
    images = [*IMAGES, picture("between", "yellow")]
    pixels = np.stack(images)
    session = onnxruntime.InferenceSession(tmp_path / "names.onnx")
    labels, probabilities = session.run(["labels", "probabilities"], {"images": pixels})
    assert list(labels[:3]) == CLASSES
    np.testing.assert_allclose(probabilities, classifier.predict_proba(images), atol=0.03)


@pytest.mark.filterwarnings("ignore:.*not calibrated")
def test_it_is_served_by_mlflow(saved, run, tmp_path):
    import mlflow.pyfunc
    import pandas as pd

    folder, classifier = saved
    run("export", "--model", folder, "--format", "mlflow", "--out", tmp_path / "served")
    shutil.rmtree(folder)
    served = mlflow.pyfunc.load_model(tmp_path / "served")
    answers = served.predict(pd.DataFrame({"image": list(map(encoded, IMAGES))}))
    assert list(answers["label"]) == CLASSES
    expected = classifier.predict_proba(IMAGES)
    np.testing.assert_allclose(list(answers["probabilities"]), expected, atol=0.03)  # bf16
