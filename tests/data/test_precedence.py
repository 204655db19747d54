"""The shapes of real downloads: read by the rule, or refused with a line that then reads them."""

import itertools
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.helpers import encoded, labels_by_id, picture, write
from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError

BIRDS = ("jay", "owl", "tit")
NAMES = [first + last for first in ("Ash", "Bir", "Col", "Dun") for last in ("by", "ford", "ton")]


def lay_out(root, patterns, tables=()):
    """Write empty images, and return the class and split that each one's pattern gives it.

    In a pattern, `{c}` is a class, `{s}` a split, `{p}` a patient's number and `{w}` a name.
    After a `>` comes the split that is expected; `>-` means that the images are left out.
    """
    numbers, truth = itertools.count(100), {}
    for entry in patterns:
        pattern, _, fixed = entry.partition(">")
        for (i, bird), split, k in itertools.product(enumerate(BIRDS), ("train", "test"), range(4)):
            patient = 4 * i + k + (12 if split == "test" and "{s}" in pattern else 0)
            fields = {"c": bird, "s": split, "p": patient, "w": NAMES[patient % 12], "h": k % 2}
            path = pattern.format(n=next(numbers), **fields)
            write(root / path, b"")
            if fixed != "-":
                truth[path] = (bird, fixed or (split if "{s}" in pattern else "unsplit"))
    for name, header, row in tables:
        lines = [
            row.format(path=path, name=path.rpartition("/")[2][:-4], c=c, s=s, h=n % 2)
            for n, (path, (c, s)) in enumerate(truth.items())
        ]
        write(root / name, "\n".join([header, *lines]))
    return truth


def read(path, root):
    samples = read_samples(str(path))
    prefix = samples.root.path.removeprefix(str(root)).lstrip("/")
    rows = zip(labels_by_id(samples).items(), samples.splits(), strict=True)
    return {f"{prefix}/{image}".lstrip("/"): (*labels, split) for (image, labels), split in rows}


READ = {
    "two archives with named splits": ["a/Training/{c}/{n}.jpg>train", "b/Testing/{n}.jpg>-"],
    "two deep archives": ["a/x/Final_Train/img/{c}/{n}.jpg>train", "b/x/test/{c}/{n}.jpg>test"],
    "patients": ["{c}/p{p}/{n}.jpg"],
    "patients by number": ["{c}/{p}/{n}.jpg"],
    "patients with codes": ["{c}/TCGA-A{p}-0{p}B/{n}.jpg"],
    "patients and studies": ["v1/{s}/{c}/patient{p}/study{h}_{c}/{n}.png"],
    "cases and series": ["{s}/{c}/case_{p}/{h}/{n}.png"],
    "patients in a wrapper": ["{c}/scans/id{p}/{n}.png"],
    "splits below a wrapper in each class": ["{c}/data/{s}/{n}.jpg"],
    "splits beside something else": ["{c}/{s}/{n}.jpg", "{c}/rejected/{n}.jpg>-"],
    "splits within storage": ["batch{h}/{s}/{c}/{n}.jpg"],
    "an archive inside itself": ["x/{s}/{c}/{n}.jpg", "x/x/{s}/{c}/{n}.jpg>-"],
    "labelled and unlabelled": ["labelled/{c}/{n}.jpg", "unlabelled/{n}.jpg>-"],
    "a banner beside a wrapper": ["{s}/photos/{c}/{n}.jpg", "train/banner.png>-"],
    "splits in the names": ["{c}/{s}_{n}_aligned.jpg"],
}


@pytest.mark.parametrize("patterns", READ.values(), ids=READ)
def test_folders_that_the_rule_decides(patterns, tmp_path):
    truth = lay_out(tmp_path, patterns)
    assert read(tmp_path, tmp_path) == truth


REFUSED = {
    "two archives": ["a/data/{c}/{n}.jpg>train", "b/test/{n}.jpg>-"],
    "two archives of numbered folders": ["a/v/{c}/{n}.jpg", "b/more/{n}.jpg>-"],
    "an archive with a banner": ["a/{c}/{n}.jpg", "a/banner.png>-", "b/{n}.jpg>-"],
    "an archive with its own splits": ["a/{s}/{c}/{n}.jpg", "b/test/{n}.jpg>-"],
    "a test folder alone": ["data/{c}/{n}.jpg>train", "test/{c}/{n}.jpg>test"],
    "two versions": ["colour/v/{c}/{n}.jpg", "grey/v/{c}/{n}.jpg"],
    "patients with names": ["{c}/{w}/{n}.jpg"],
    "patients above the classes": ["P{p}/{c}/{n}.jpg"],
}


@pytest.mark.parametrize("patterns", REFUSED.values(), ids=REFUSED)
def test_a_refusal_offers_the_right_reading(patterns, tmp_path):
    truth = lay_out(tmp_path, patterns)
    with pytest.raises(InputError, match="Say which is meant") as refusal:
        read_samples(str(tmp_path))
    lines = [shlex.split(line)[0] for line in str(refusal.value).splitlines()[1:]]
    assert truth in [read(line, tmp_path) for line in lines]


def test_storage_folders_are_classes_only_when_said_to_be(tmp_path):
    lay_out(tmp_path, ["day{h}/{n}.jpg"])
    with pytest.raises(InputError, match="look like storage"):
        read_samples(str(tmp_path))
    assert read_samples(f"{tmp_path}:levels=class").classes == ("day0", "day1")


def test_nested_classes_are_those_that_the_splits_share(tmp_path):
    lay_out(tmp_path, ["{s}/{c}/{w}/{n}.jpg"])
    assert len(read_samples(str(tmp_path)).classes) == len(NAMES)


def test_unlabelled_training_images_are_not_passed_over(tmp_path):
    lay_out(tmp_path, ["train/{n}.jpg", "test/{c}/{n}.jpg"])
    with pytest.raises(InputError, match="no table labels them"):
        read_samples(str(tmp_path))


def test_classes_that_name_their_files_are_no_splits(tmp_path):
    for name, number in itertools.product(("train", "test_tube", "bus", "car"), range(3)):
        write(tmp_path / f"{name}/{name}_{number}.jpg", b"")
    assert set(read_samples(str(tmp_path)).splits()) == {"unsplit"}


def test_splits_in_the_names_count_beside_a_table(tmp_path):
    table = ("EmoLabel/list_patition_label.txt", "", "{name}.jpg {c}")
    truth = lay_out(tmp_path, ["Image/original/{s}_{n}.jpg"], [table])
    assert read(tmp_path, tmp_path) == truth
    assert set(read_samples(f"{tmp_path}:split=none").splits()) == {"unsplit"}


@pytest.mark.parametrize(
    "figure", ["docs/a.png", "docs/img/a.png", "assets/a.png", "images/a.png", "teaser.png"]
)
@pytest.mark.parametrize(
    ("pattern", "tables"),
    [
        ("repo-main/{c}/{n}.jpg", []),
        ("repo-main/dataset/{c}/{n}.jpg", []),
        ("repo-main/dataset/{s}/{c}/{n}.jpg", []),
        ("repo-main/src/lib/photos/{n}.jpg", [("repo-main/src/lib/truth.csv", "", "{name},{c}")]),
    ],
)
def test_a_repositorys_figure_is_left_out(pattern, tables, figure, tmp_path):
    truth = lay_out(tmp_path, [pattern, f"repo-main/{figure}>-"], tables)
    write(tmp_path / "repo-main/README.md", "# Birds")
    assert read(tmp_path, tmp_path) == truth
    assert [path for path, _ in read_samples(str(tmp_path)).skipped] == [f"repo-main/{figure}"]


def test_a_class_may_have_the_name_of_a_folder_of_figures(tmp_path):
    lay_out(tmp_path, ["photos/{n}.jpg", "screenshots/{n}.jpg", "memes/{n}.jpg", "README.md"])
    assert read_samples(str(tmp_path)).classes == ("memes", "photos", "screenshots")


def test_a_figure_does_not_hide_parquet_files(tmp_path):
    lay_out(tmp_path, ["figures/{c}.png"])
    rows = [{"image": encoded(picture(bird)), "label": bird} for bird in BIRDS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    assert read_samples(str(tmp_path)).classes == BIRDS


def mask(number):
    pixels = np.zeros((20, 24), np.uint8)
    pixels[: 4 * number] = 255
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("photo", "beside"),
    [
        ("{n}.jpg", "{n}.png"),
        ("{n}.png", "{n}.bmp"),
        ("{n}.png", "mask_{n}.png"),
        ("{n}.png", "{n}.seg.png"),
        ("image_{n}.png", "label_{n}.png"),
        ("photos/{n}.jpg", "images/{n}.png"),
    ],
)
def test_masks_are_told_by_their_pixels(photo, beside, tmp_path):
    photos = [f"{bird}/{photo.format(n=n)}" for bird in BIRDS for n in range(3)]
    others = [f"{bird}/{beside.format(n=n)}" for bird in BIRDS for n in range(3)]
    for number, (path, other) in enumerate(zip(photos, others, strict=True)):
        write(tmp_path / path, picture(path))
        write(tmp_path / other, mask(number % 3))
    assert list(labels_by_id(read_samples(str(tmp_path)))) == photos
    for other in others:
        write(tmp_path / other, picture(other))
    assert len(read_samples(str(tmp_path))) == 18


def test_an_id_without_a_suffix_names_the_photo_and_not_its_mask(tmp_path):
    for number in range(4):
        write(tmp_path / f"{number}.jpg", picture(number))
        write(tmp_path / f"{number}.png", mask(number))
    write(tmp_path / "t.csv", "id,label\n0,a\n1,b\n2,a\n3,b")
    assert list(labels_by_id(read_samples(str(tmp_path)))) == [f"{n}.jpg" for n in range(4)]


def test_a_named_label_column_outranks_an_inferred_one_and_lists_add_splits(tmp_path):
    tables = [
        ("birds.csv", "id,species", "{name},{c}"),
        ("weather.csv", "id,sky,subset", "{name},sky{h},{s}"),
    ]
    truth = lay_out(tmp_path, ["{n}.jpg>train", "x{n}.jpg>test"], tables)
    assert read(tmp_path, tmp_path) == truth
    assert "weather.csv" in read_samples(str(tmp_path)).warnings[0]


def test_the_table_of_a_split_that_was_not_downloaded_is_passed_over(tmp_path):
    truth = lay_out(tmp_path, ["train/{n}.jpg>train"], [("train.csv", "file,label", "{path},{c}")])
    write(tmp_path / "test.csv", "file\ntest/a.jpg\ntest/b.jpg")
    assert read(tmp_path, tmp_path) == truth


def test_a_flat_folders_numbers_mean_what_they_do_in_the_training_table(tmp_path):
    for path in ("train/jay/a.jpg", "train/owl/b.jpg", "val/c.jpg", "val/d.jpg"):
        write(tmp_path / path, b"")
    write(tmp_path / "train.csv", "id,label\na,1\nb,0")
    write(tmp_path / "val.csv", "id,label\nc,0\nd,1")
    assert read(tmp_path, tmp_path)["val/c.jpg"] == ("owl", "val")


@pytest.mark.parametrize("name", ["train", "images"])
def test_a_class_named_as_the_tables_folder_of_images_hides_no_other(name, tmp_path):
    truth = {f"{c}/{c[0]}{n}.jpg": (c, "train") for c in ("bus", "car", name) for n in range(3)}
    rows = [f"{write(tmp_path / path, b'').name},{c}" for path, (c, _) in truth.items()]
    file = write(tmp_path / "train.csv", "\n".join(["file,label", *rows]))
    assert read(tmp_path, tmp_path) == read(file, tmp_path) == truth


def test_a_missing_training_image_is_not_its_namesake_in_the_test_folder(tmp_path):
    for path in ("train/1.jpg", "train/2.jpg", "test/1.jpg", "test/3.jpg"):
        write(tmp_path / path, b"")
    write(tmp_path / "train.csv", "file,label\n1.jpg,jay\n2.jpg,owl\n3.jpg,owl")
    assert list(read(tmp_path, tmp_path)) == ["train/1.jpg", "train/2.jpg", "train/3.jpg"]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("lesion_id", "{c}"),
        ("mouse_id", "{h}"),
        ("video_name", "{c}"),
        ("slide", "S{h}{c}7"),
        ("owner", "patient_{h}"),
        ("usage", "Public_{s}"),
        ("cv", "fold{h}"),
        ("file_size", "10{h}"),
        ("shape", "64{h}x480"),
        ("taken", "2021-03-1{h} 12:00"),
        ("capture_date", "May {h}"),
    ],
)
def test_a_lone_column_that_looks_like_no_label_is_refused(header, cell, tmp_path):
    table = ("info.csv", f"file,{header}", "{path}," + cell)
    truth = lay_out(tmp_path, ["{n}.jpg>train", "x{n}.jpg>test"], [table])
    for path in (tmp_path, tmp_path / "info.csv"):
        with pytest.raises(InputError, match="looks like a group") as refusal:
            read_samples(str(path))
        assert len(read_samples(shlex.split(str(refusal.value).splitlines()[1])[0]).classes) > 1
    rows = (f"{path},{bird}" for path, (bird, _) in truth.items())
    write(tmp_path / "birds.csv", "\n".join(["file,kind", *rows]))
    assert read_samples(str(tmp_path)).classes == BIRDS


@pytest.mark.parametrize(
    ("name", "header"),
    [("t.csv", "kind"), ("t.csv", "lesion"), ("t.csv", "age_group"), ("train.csv", "landmark_id")],
)
def test_a_lone_column_that_may_be_a_label_is_one(name, header, tmp_path):
    lay_out(tmp_path, ["{n}.jpg"], [(name, f"file,{header}", "{path},{c}")])
    assert read_samples(str(tmp_path)).classes == BIRDS


def test_a_file_of_boxes_for_each_class_gets_one_short_warning(tmp_path):
    for name in NAMES:
        images = [write(tmp_path / name / f"{name}_{n}.png", b"").name for n in range(12)]
        rows = (f"{file}\t{n % 2}\t{n % 3}\t{60 + n % 4}\t63\n" for n, file in enumerate(images))
        write(tmp_path / name / f"{name}_boxes.txt", "".join(rows))
    samples = read_samples(str(tmp_path))
    assert list(samples.classes) == NAMES
    (warning,) = samples.warnings
    assert warning.startswith("12 tables give no clear labels.")
