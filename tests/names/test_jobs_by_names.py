"""Names in `zeroshot`, `add-classes`, `semantic`, `describe` and `search`."""

import numpy as np
import pytest
import tifffile

import univ_ray
from tests.helpers import COLOURS, class_folders, picture, read_csv, scores, small_model, write
from univ_ray.data.class_names import list_wordnet_nouns
from univ_ray.evaluation.image_classifier import LABELS_FILE, write_labels
from univ_ray.semantic.names import Vocabulary

pytestmark = [
    pytest.mark.usefixtures("no_ray"),
    pytest.mark.filterwarnings("ignore:.*not calibrated"),
]
OLD = ["red", "green", "blue", "cyan"]
IS_A = "any,warm\nany,cold\nwarm,red\nwarm,pink\nwarm,yellow\ncold,blue\ncold,green\ncold,cyan\n"


def predict_colours(model, colours, target=None, **options):
    images = [picture(f"later {colour}", colour) for colour in colours]
    return univ_ray.load_classifier(model, target).predict(images, **options)


def test_names_alone_need_no_seen_class_and_take_more(model, run, tmp_path):
    photos, out = class_folders(tmp_path / "photos", OLD[:3], 6), tmp_path / "out"
    run("zeroshot", "--model", model, "--target", photos, "--out", out)
    assert scores(out) == {("names", "photos"): 100}
    assert "not calibrated" in (out / "report.html").read_text("utf-8")
    assert univ_ray.load_classifier(out / "models/names").probe.calibration is None
    more = tmp_path / "more"
    run("add-classes", "--model", out / "models/names", "--classes", "pink", "--out", more)
    assert predict_colours(more, ["pink", "red"]) == ["pink", "red"]


def test_names_are_combined_with_attributes(clip, run, tmp_path, monkeypatch):
    """Eight classes, of which the text tower knows five. Their attributes are their colours."""
    unknown = {"navy": (0, 0, 90), "white": (240, 240, 240), "black": (10, 10, 10)}
    colours = {name: rgb for name, rgb in (COLOURS | unknown).items() if name != "pink"}
    monkeypatch.setattr("tests.helpers.COLOURS", COLOURS | unknown)
    photos, out = class_folders(tmp_path / "photos", colours, 8), tmp_path / "out"
    rows = [f"{name},{r},{g},{b}\n" for name, (r, g, b) in colours.items()]
    header, unseen = "class,r,g,b\n", "red\ncyan"
    files = [
        f"attributes={write(tmp_path / 'rgb.csv', ''.join([header, *rows]))}",
        f"unseen={write(tmp_path / 'unseen.txt', unseen)}",
    ]
    methods = "methods=[names,'ale+names:objective=ridge']"
    run("zeroshot", "--model", clip, "--target", photos, "--out", out, *files, methods)
    combined = "ale+names:objective=ridge"
    assert scores(out)["names", "photos"] == scores(out)[combined, "photos"] == 100
    assert scores(out)["names", "photos generalised"] > 0

    # A class that is added with a known class's attributes and words gets that class's row.
    again, more = write(tmp_path / "again.csv", "class,r,g,b\nRed,200,40,40\n"), tmp_path / "more"
    run("add-classes", "--model", out / "models" / combined, "--attributes", again, "--out", more)
    head = univ_ray.load_classifier(more, "photos").probe
    known = head.classes.index("red")
    np.testing.assert_allclose(head.weights[-1], head.weights[known], rtol=1e-3, atol=1e-4)
    assert head.biases[-1] == pytest.approx(head.biases[known], abs=1e-3)


def test_names_are_refused_without_a_text_tower(run, tmp_path):
    given = ["--model", small_model(tmp_path / "small"), "--out", tmp_path / "out"]
    photos = class_folders(tmp_path / "photos", OLD, 6)
    for job, setting in (("zeroshot", "methods=names"), ("semantic", "concepts=red,blue")):
        assert "no text tower" in run(job, *given, "--target", photos, setting, status=2).err
    assert (
        "cannot read text"
        in run("search", *given[:2], "--collection", photos, "--text", "red", status=2).err
    )


def test_a_fitted_model_takes_a_class_by_name_or_by_images(clip, run, tmp_path):
    photos, out = class_folders(tmp_path / "photos", OLD, 15), tmp_path / "out"
    run("fit", "--model", clip, "--target", photos, "--minutes", 1, "--out", out)
    examples = class_folders(tmp_path / "examples", ["yellow"], 4)
    run("add-classes", "--model", out, "--images", "sun", examples, "--out", tmp_path / "shown")
    assert predict_colours(tmp_path / "shown", [*OLD, "yellow"]) == [*OLD, "sun"]
    shown = univ_ray.load_classifier(tmp_path / "shown")
    assert shown.predict(sorted(examples.glob("*/*")), unknown=True) == ["sun"] * 4
    old = univ_ray.load_classifier(out).probe
    np.testing.assert_array_equal(shown.probe.weights[:-1], old.weights)
    assert "output  labels" in run("export", "--model", out, "--out", tmp_path / "fit.onnx").out
    again = ["--model", out, "--images", "red", examples, "--out", tmp_path / "twice"]
    assert "twice" in run("add-classes", *again, status=2).err

    # As if a Python caller had given numbers.
    write_labels(shown.folder / LABELS_FILE, "photos", {c: n for n, c in enumerate(shown.classes)})
    pink = class_folders(tmp_path / "pink", ["pink"], 4)
    run("add-classes", "--model", shown.folder, "--images", "9", pink, "--out", tmp_path / "nine")
    assert univ_ray.load_classifier(tmp_path / "nine").classes == [0, 1, 2, 3, 4, 9]


def test_a_name_reaches_the_text_tower_among_several_networks(model, run, tmp_path):
    photos, out = class_folders(tmp_path / "photos", OLD, 15), tmp_path / "out"
    small = small_model(tmp_path / "small")
    run("transfer", "--model", f"{small}+{model}", small, "--target", photos, "--out", out)
    (fused,) = (out / "models").glob("small+*")
    run("add-classes", "--model", fused, "--classes", "yellow", "--out", tmp_path / "more")
    assert predict_colours(tmp_path / "more", [*OLD, "yellow"]) == [*OLD, "yellow"]
    alone = ["--model", out / "models/small", "--classes", "yellow", "--out", tmp_path / "no"]
    assert "Give --images" in run("add-classes", *alone, status=2).err


def test_a_bank_comes_from_names(clip, run, tmp_path):
    photos, out = class_folders(tmp_path / "photos", OLD[:3], 12), tmp_path / "out"
    settings = [
        f"concepts={','.join([*COLOURS, 'warm'])}",
        f"hierarchy.is_a={write(tmp_path / 'is_a.csv', IS_A)}",
        "methods=[backbone,dense,cbs,dcl]",
    ]
    run("semantic", "--model", clip, "--target", photos, "--out", out, *settings)
    assert min(scores(out).values()) == 100
    assert not (out / "stages/detectors").exists()
    lines = run("describe", "--model", out / "models/dcl", "--top-k", 1, photos / "red/0.png").out
    levels = [line.split()[:2] for line in lines.splitlines()[1:3]]
    assert levels == [["superordinate", "warm"], ["basic", "red"]]

    by_names = ["--model", clip, "--concepts", ",".join([*COLOURS, "warm"]), photos / "red/0.png"]
    saved = ["--model", out / "models/dense", photos / "red/0.png"]
    printed = (run("describe", "--top-k", 1, *words).out for words in (by_names, saved))
    first, second = (text.partition(" red ")[2].split()[0] for text in printed)
    assert float(first) == pytest.approx(float(second), abs=0.03)

    dense, preprocess = univ_ray.load(out / "models/dense")
    image = picture("between", "grey")
    expected = univ_ray.load_classifier(clip, classes=[*COLOURS, "warm"]).predict_proba([image])
    np.testing.assert_allclose(dense(preprocess(image)[None]).detach() ** 4, expected, atol=0.05)


def test_the_default_concepts_are_ten_thousand_distinct_nouns():
    vocabulary = Vocabulary.read(None)
    assert len({named.words for named in vocabulary.classes}) > 10_000
    assert vocabulary.names[list_wordnet_nouns().index("n02084071")].startswith("dog, ")


def test_a_bare_folder_is_described_and_searched(model, run, tmp_path):
    photos = class_folders(tmp_path / "photos", OLD, 3)
    concepts = ["--concepts", ",".join(COLOURS)]
    lines = run("describe", "--model", model, *concepts, "--top-k", 1, photos).out.splitlines()
    assert [line.split()[1] for line in lines[1::2]] == [n.split("/")[0] for n in lines[::2]]
    assert len(lines) == 24
    blue = np.moveaxis(np.array(picture(0, "blue")), 2, 0)
    tifffile.imwrite(stack := tmp_path / "stack.tif", [*blue, *blue], photometric="minisblack")
    for bands, colour in (("[1,2,3]", "blue"), ("[6,5,4]", "red")):
        words = ["--model", model, *concepts, "--top-k", 1, stack, f"bands={bands}"]
        assert run("describe", *words).out.split()[2] == colour

    def search(*words):
        rows = read_csv(run("search", "--top-k", 3, *words).out)
        assert all(-1 <= float(row["score"]) <= 1 for row in rows)
        return [row["id"].split("/")[0] for row in rows]

    index = tmp_path / "index.parquet"
    assert search("--model", model, "--collection", photos, "--text", "blue") == ["blue"] * 3
    assert search("--model", model, "--collection", photos, "--index", index) == []
    assert search("--index", index, "--text", "a close-up photo of a red.") == ["red"] * 3
    assert search("--index", index, "--concept", "Green") == ["green"] * 3
