"""With default settings, a job's headline is the score that new images would get."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import univ_ray
from tests.helpers import WEAVES, download, picture, read_csv, small_model, weave_folders, write
from univ_ray.cli import main
from univ_ray.data.leaks import TRAINING_IMAGES_FILE, read_training_images
from univ_ray.storage import Location


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a model, and that model as `fit` tuned it on all of `source`."""
    folder = tmp_path_factory.mktemp("tuned")
    for number, file in enumerate(sorted(weave_folders(folder / "all", WEAVES, 150).glob("*/*"))):
        part = ("source", "target", "new")[number % 3]
        write(folder / part / file.parent.name / file.name, file.read_bytes())
    top = {"share": 0.95, "epochs": 12, "learning_rate": 0.002}
    settings = {"models": download(folder / "model"), "minutes": 600, "trials": 0, "top": top}
    data = {"sources": folder / "source", "targets": folder / "target"}
    univ_ray.run("fit", **data, out=folder / "fit", **settings)
    return folder


def test_a_saved_model_records_its_training_images_in_a_few_bytes_each(tuned):
    model, images = tuned / "fit/models/single", len(list(tuned.glob("source/*/*")))
    assert len(read_training_images(Location.of(model))) == images
    assert (model / TRAINING_IMAGES_FILE).stat().st_size < 32 * images + 256


def test_no_method_is_scored_on_the_images_that_a_saved_model_was_tuned_on(tuned, tmp_path):
    moved = shutil.copytree(tuned / "fit/models/single", tmp_path / "moved")
    for part in ("source", "new"):
        for file in tuned.glob(f"{part}/*/*"):  # Saved again, so that no bytes are equal.
            name = f"{file.parent.name}/{part}{file.stem}.bmp"
            (tmp_path / "both" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.open(file).save(tmp_path / "both" / name)
    models = [tuned / "model", moved]
    univ_ray.run("transfer", models=models, targets=tmp_path / "both", out=tmp_path / "out")
    rows = pq.read_table(tmp_path / "out/predictions.parquet").to_pylist()
    ids = [{row["id"] for row in rows if row["method"] == name} for name in ("model", "moved")]
    assert ids[0] == ids[1]
    assert {name.split("/")[1][:3] for name in ids[0]} == {"new"}
    with pytest.raises(univ_ray.InputError, match="was trained on all of its test images"):
        univ_ray.run("transfer", models=moved, targets=tuned / "source", out=tmp_path / "none")


def test_unequal_classes_are_scored_per_class_and_the_worst_recall_is_shown(tmp_path, capsys):
    for name, colour, count in (("good", "green", 95), ("bad", "cyan", 12)):
        for number in range(count):
            write(tmp_path / f"parts/{name}/{number}.png", picture(f"{name}{number}", colour))
    job = ["transfer", "--model", small_model(tmp_path / "model"), "--target", tmp_path / "parts"]
    assert main([*map(str, job), "--out", str(tmp_path / "out")]) == 0
    assert "parts: the worst recall of model is" in capsys.readouterr().out
    (row,) = read_csv((tmp_path / "out/scores.csv").read_text())
    assert row["metric"] == "mean_per_class_accuracy"


def test_a_job_and_its_saved_model_see_the_ends_of_a_wide_image(tmp_path):
    for number in range(40):
        pixels = np.array(picture(number, "grey", side=24).resize((96, 24)))
        pixels[:, -16:] = pixels[:, -16:] // (1 + 4 * (number % 2))
        write(tmp_path / f"strips/{'ab'[number % 2]}/{number}.png", Image.fromarray(pixels))
    model, out = "bow:words=8:size=32", tmp_path / "out"
    univ_ray.run("transfer", models=model, targets=tmp_path / "strips", out=out)
    (saved,) = (out / "models").iterdir()
    stained = tmp_path / "strips/b/1.png"
    seen, own_view = (
        univ_ray.load(name)[1](stained) for name in (saved, f"{model}:on={stained.parents[1]}")
    )
    assert seen[:, :, -4:].mean() < 0.2
    assert own_view[:, :, -4:].mean() > 0.4
