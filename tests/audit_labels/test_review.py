import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import univ_ray
from tests.helpers import class_folders, labels_by_id, read_csv, small_model, write
from univ_ray import neighbours
from univ_ray.audit_labels.job import ReviewSettings, review
from univ_ray.audit_labels.stage import findings_in
from univ_ray.cli import main
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.corrections import LOST_CLASS
from univ_ray.data.settings import DataSettings
from univ_ray.errors import InputError

RNG = np.random.default_rng(0)
FINDINGS = "id,kind,suggested,score,given,data"
NAMES = list("abcdef")


def reviewed(features, truth):
    rows = np.arange(len(truth))
    found = findings_in(features.astype(np.float32), truth, NAMES, list(map(str, rows)), rows, rows)
    return sorted(found, key=lambda one: -one.score)


def test_changed_labels_come_first_with_the_true_one_suggested():
    labels = np.arange(900) % 6
    features = 4 * np.eye(6, 24)[labels] + RNG.normal(size=(900, 24))
    features[7] = features[1] + 0.01
    given = np.where(np.arange(900) >= 855, (labels + 2) % 6, labels)
    found = reviewed(features, given)
    first = [one for one in found if one.kind == "label"][:45]
    assert (
        np.mean([int(one.id) >= 855 and one.suggested == NAMES[int(one.id) % 6] for one in first])
        > 0.9
    )
    assert [(one.id, one.suggested) for one in found if one.kind == "duplicate"] == [("7", "1")]


@pytest.mark.parametrize("changed", [0, 12])
def test_the_scores_add_up_to_the_errors_among_the_findings(changed):
    """The classes overlap, so that the probe confidently disagrees with some right labels."""
    expected = actual = 0
    for seed in range(8):
        rng, labels = np.random.default_rng(seed), np.arange(180) % 6
        features = 3 * np.eye(6, 24)[labels] + rng.normal(size=(180, 24))
        given = np.where(np.arange(180) < changed, (labels + rng.integers(1, 6, 180)) % 6, labels)
        findings = reviewed(features, given)
        assert len({finding.id for finding in findings}) == len(findings)
        doubtful = [finding for finding in findings if finding.kind == "label"]
        expected += sum(finding.score for finding in doubtful) / 8
        actual += sum(int(finding.id) < changed for finding in doubtful) / 8
    assert actual >= changed / 2
    assert expected == pytest.approx(actual, abs=2)


def test_a_missing_label_among_several_is_found():
    truth = (RNG.random((600, 6)) < 0.3).astype(np.int8)
    truth[0] = [1, 1, 0, 0, 0, 0]
    features = 10 * (truth - 0.5) @ np.eye(6, 24) + RNG.normal(size=(600, 24))
    truth[0, 1] = 0
    (first, *_) = (one for one in reviewed(features, truth) if one.kind == "label")
    assert (first.id, first.given, first.suggested) == ("0", "a", "a;b")


def test_the_index_for_many_rows_finds_nearly_the_exact_neighbours():
    centres = RNG.normal(size=(200, 160))
    points = (centres[np.arange(4000) % 200] + 0.5 * RNG.normal(size=(4000, 160))).astype(
        np.float32
    )
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    literal = np.sort(points @ points.T, axis=1)[:, -2:-7:-1]
    assert np.allclose(neighbours.nearest_others(points, 5)[0], literal, atol=1e-5)
    cosines, near = neighbours.nearest_others(points, 5, exact_up_to=100)
    assert np.allclose(cosines, np.einsum("id,ikd->ik", points, points[near]), atol=1e-5)
    assert np.mean(literal - cosines) < 0.01


def test_review_correct_and_run_again(ray_session, tmp_path):
    data = class_folders(tmp_path / "data", ["red", "green", "blue"], 40, noise=20)
    (data / "red/3.png").rename(data / "blue/<b>red.png")
    shutil.copy(data / "green/0.png", data / "green/copy.png")
    write(data / "green/grey.png", Image.new("RGB", (20, 20), "white"))
    before = {file: file.read_bytes() for file in data.rglob("*.png")}
    model, out = small_model(tmp_path / "model"), tmp_path / "out"
    assert main(["review", str(data), "--model", str(model), "--out", str(out)]) == 0
    rows = read_csv(out / "findings.csv")
    found = {(row["id"], row["kind"], row["suggested"]) for row in rows}
    assert found >= {
        ("blue/<b>red.png", "label", "red"),
        ("green/copy.png", "duplicate", "green/0.png"),
        ("green/grey.png", "outlier", ""),
    }
    assert len(rows) < 10
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    page = (out / "report.html").read_text("utf-8")
    assert "&lt;b&gt;red" in page and "data:image/jpeg" in page

    settings = {"cache": out / "stages", "corrections": out / "findings.csv"}
    with pytest.raises(InputError, match="none of its suggestions is accepted"):
        univ_ray.run("transfer", models=model, targets=data, out=tmp_path / "job", **settings)
    again = ["review", str(data), "--model", str(model), "--out", str(out)]
    assert main([*again, f"corrections={out / 'findings.csv'}"]) == 2
    assert review(str(data), ReviewSettings(out=out), str(model))["id"].tolist() == [
        row["id"] for row in rows
    ]
    edited = (out / "findings.csv").read_text().replace(",\n", ",yes\n")
    write(out / "findings.csv", edited)
    assert main(again) == 2
    assert (out / "findings.csv").read_text() == edited

    found = univ_ray.run("transfer", models=model, targets=data, out=tmp_path / "job", **settings)
    assert found["model"]["data"] == 100
    used = pq.read_table(tmp_path / "job/splits.parquet")["id"].to_pylist()
    assert "blue/<b>red.png" in used and "green/copy.png" not in used
    assert before == {file: file.read_bytes() for file in data.rglob("*.png")}


@pytest.fixture
def corrected(tmp_path):
    def read(text, *others):
        catalogue = Catalogue(settings=DataSettings(corrections=write(tmp_path / "c.csv", text)))
        found = [
            catalogue.listing(str(class_folders(tmp_path / name, ["red", "blue", "pink"], 1)))
            for name in ("data", *others)
        ]
        catalogue.check()
        return found[0]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "id,label,exclude\nred/0.png,blue,\npink/0.png,,yes",
        "Fixes\n\nPath;Action;Label\nred\\0.png;;Blue\npink/0.png;Exclude;\n;;\n",
        "id,kind,suggested,data\nred/0.png,label,blue,data\npink/0.png,duplicate,red/0.png,data",
    ],
)
def test_corrections_as_people_write_them(corrected, text):
    samples = corrected(text)
    assert labels_by_id(samples) == {"blue/0.png": ["blue"], "red/0.png": ["blue"]}
    assert (samples.classes, samples.skipped[0].path) == (("blue",), "pink/0.png")


@pytest.mark.parametrize(
    ("text", "others", "cause"),
    [
        ("id,label\nred/9.png,blue", [], "line 2: no data set has the image"),
        ("id,label\nred/0.png,bleu", [], "Did you mean 'blue'"),
        ("id,label\nred/0.png,", [], "no label"),
        ("id,label\nred/0.png,blue\nred/0.png,pink", [], "two corrections"),
        ("id,action\nred/0.png,perhaps", [], "no action"),
        ("id,label\nred/0.png,blue", ["more"], "in both data and more"),
        ("red/0.png\nblue/0.png", [], "needs a header"),
        (f"{FINDINGS},accept\nred/0.png,label,blue,0.9,red,data,", [], "none of its suggestions"),
        (f"{FINDINGS},accept\nred/0.png,label,blue,0.9,red,data,no", [], "none of its suggestions"),
        (f"{FINDINGS}\nred/0.png,label,blue,0.9,red,data", [], "add that column"),
        (f"{FINDINGS},accept\nred/0.png,label,blue,0.9,red,data,maybe", [], "line 2: `accept`"),
    ],
)
def test_doubtful_corrections_are_refused(corrected, text, others, cause):
    with pytest.raises(InputError, match=cause):
        corrected(text, *others)


def test_only_accepted_suggestions_apply_and_the_given_labels_are_kept(corrected):
    rows = "red/0.png,label,blue,0.9,red,data,Yes\npink/0.png,outlier,,0.5,pink,data,"
    samples = corrected(f"{FINDINGS},accept\n{rows}")
    assert samples.classes == ("blue", "pink")
    assert samples.table.select(["id", "labels", "given_labels"]).to_pydict() == {
        "id": ["blue/0.png", "pink/0.png", "red/0.png"],
        "labels": [[0], [1], [0]],
        "given_labels": [[0], [1], [LOST_CLASS]],
    }
    assert samples.table["given_labels"].type == samples.table["labels"].type
    assert samples.notes[-1] == "Corrections relabel 1 of its images, and exclude 0."


def test_corrections_that_change_no_label_add_no_column(corrected):
    samples = corrected("id,label,exclude\nred/0.png,red,\npink/0.png,,yes")
    assert "given_labels" not in samples.table.column_names
    assert samples.notes[-1] == "Corrections relabel 0 of its images, and exclude 1."


def test_corrected_test_images_are_counted(tmp_path):
    for split in ("train", "test"):
        class_folders(tmp_path / "data" / split, ["red", "blue"], 2)
    text = "id,label,exclude\ntest/red/0.png,blue,\ntest/red/1.png,,x\ntrain/red/0.png,,x"
    catalogue = Catalogue(settings=DataSettings(corrections=write(tmp_path / "c.csv", text)))
    note = catalogue.listing(str(tmp_path / "data")).notes[-1]
    assert note.endswith("and exclude 2. Of its test images, they relabel 1 and exclude 1.")
