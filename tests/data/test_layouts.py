"""Every layout gives the same samples as class folders do."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from tests.helpers import class_folders, contents, encoded, labels_by_id, picture, write
from univ_ray.data import samples as samples_module
from univ_ray.data.contents import scan_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import short_names
from univ_ray.errors import InputError

CLASSES = ["blue", "green", "red"]
# File numbers run against the classes, so that matching by position would show.
ITEMS = [
    (f"{split}_{8 - 3 * c - i}", name, split)
    for split in ("train", "val")
    for c, name in enumerate(CLASSES)
    for i in range(3)
]


def put(root, pattern, splits=("train", "val")):
    for key, name, split in ITEMS:
        if split in splits:
            write(root / pattern.format(key=key, name=name, split=split), picture(key, name))


def val_in_order():
    return sorted(item for item in ITEMS if item[2] == "val")


def upper_case_splits(root):
    put(root, "TRAIN/{name}/{key}.PNG", ["train"])
    put(root, "Validation/{name}/{key}.JPG", ["val"])


def wrapped(root):
    put(root, "a/b/seg_{split}/seg_{split}/{name}/{key}.png")


def subfolders_in_classes(root):
    put(root, "{split}/{name}/2019/{key}/x.png")


def splits_in_classes(root):
    put(root, "{name}/{split}/{key}.png")


def tiny_imagenet(root):
    put(root, "train/{name}/images/{key}.JPEG", ["train"])
    put(root, "val/images/{key}.JPEG", ["val"])
    write(root / "test/images/test_0.JPEG", picture("unlabelled"))
    lines = [f"{key}.JPEG\t{name}\t0\t0\t9\t9\n" for key, name, _ in val_in_order()]
    write(root / "val/val_annotations.txt", "".join(lines))


def imagenet_kaggle(root):
    put(root, "ILSVRC/Data/CLS-LOC/train/{name}/{key}.JPEG", ["train"])
    put(root, "ILSVRC/Data/CLS-LOC/val/{key}.JPEG", ["val"])
    lines = [f"{key},{name} 1 2 3 4 {name} 5 6 7 8\n" for key, name, _ in val_in_order()]
    write(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(lines))


def imagenet_images(root):
    put(root, "ILSVRC2012_img_train/{name}/{key}.JPEG", ["train"])
    put(root, "ILSVRC2012_img_val/{key}.JPEG", ["val"])


def imagenet_devkit(root):
    imagenet_images(root)
    ids = {"red": 1, "blue": 2, "green": 3}
    lines = "".join(f"{ids[name]}\n" for _, name, _ in val_in_order())
    folder = write(root / "devkit/data/ILSVRC2012_validation_ground_truth.txt", lines).parent
    synsets = np.array([(i, n) for n, i in ids.items()], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(folder / "meta.mat", {"synsets": synsets})


def imagenet_synset_list(root):
    imagenet_images(root)
    lines = "".join(f"{name}\n" for _, name, _ in val_in_order())
    write(root / "imagenet_2012_validation_synset_labels.txt", lines)


def imagenet_caffe(root):
    imagenet_images(root)
    lines = (f"{key}.JPEG {CLASSES.index(name)}\n" for key, name, _ in val_in_order())
    write(root / "val.txt", "".join(lines))


def voc(root, year="VOC2007"):
    put(root, f"VOCdevkit/{year}/JPEGImages/{{split}}{{key}}.jpg")
    for name in CLASSES:
        for split in ("train", "val", "trainval"):
            lines = (f"{s}{k} {1 if n == name else -1:2}\n" for k, n, s in ITEMS if s in split)
            write(root / f"VOCdevkit/{year}/ImageSets/Main/{name}_{split}.txt", "".join(lines))


def coco(root):
    put(root, "{split}2017/{key}.jpg")
    for split in ("train", "val"):
        own = [item for item in ITEMS if item[2] == split]
        content = {
            "images": [{"id": key, "file_name": f"{key}.jpg"} for key, _, _ in own],
            "categories": [{"id": 90 - i, "name": name} for i, name in enumerate(CLASSES)],
            "annotations": [
                {"image_id": k, "category_id": 90 - CLASSES.index(n)} for k, n, _ in own
            ]
            * 2,
        }
        write(root / f"annotations/instances_{split}2017.json", json.dumps(content))
        write(root / f"annotations/captions_{split}2017.json", "{}")


def manifest_in_folder(root):
    put(root, "images/{key}.png")
    write(root / "labels.csv", "".join(f"{k}.png,{n},{s}\n" for k, n, s in ITEMS))


def manifest_per_split(root):
    put(root, "{split}/{key}.png")
    for split in ("train", "val"):
        rows = (
            json.dumps({"file_name": f"{k}.png", "label": n}) for k, n, s in ITEMS if s == split
        )
        write(root / split / "metadata.jsonl", "\n".join(rows))


def hugging_face(root):
    names = CLASSES[::-1]
    about = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    (root / "data").mkdir(parents=True)
    for split, title in (("train", "train"), ("val", "validation")):
        rows = [
            {"image": {"bytes": encoded(picture(k, n)), "path": None}, "label": names.index(n)}
            for k, n, s in ITEMS
            if s == split
        ]
        table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
        pq.write_table(table, root / f"data/{title}-00000-of-00001.parquet", row_group_size=4)


def webdataset(root):
    write(root / "classnames.txt", "\n".join(CLASSES[::-1]))
    for split, suffix, mode in (("train", "tar", "w"), ("val", "tar.gz", "w:gz")):
        with tarfile.open(root / f"{split}-000.{suffix}", mode) as tar:
            for key, name in ((k, n) for k, n, s in ITEMS if s == split):
                label = str(CLASSES[::-1].index(name)).encode()
                files = {f"{key}.cls": label, f"{key}.png": encoded(picture(key, name))}
                for member, content in {**files, f"._{key}.png": b"junk"}.items():
                    info = tarfile.TarInfo(member)
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    put(root, "{split}/{name}/{key}.png")
    found = contents(read_samples(str(root)))
    assert sorted((labels, split) for _, labels, split in found) == sorted(
        ([name], split) for _, name, split in ITEMS
    )
    return found


@pytest.mark.parametrize(
    "layout",
    [
        *(upper_case_splits, wrapped, subfolders_in_classes, splits_in_classes, tiny_imagenet),
        *(imagenet_kaggle, imagenet_devkit, imagenet_synset_list, imagenet_caffe, voc, coco),
        *(manifest_in_folder, manifest_per_split, hugging_face, webdataset),
    ],
)
def test_same_samples_as_class_folders(layout, expected, tmp_path):
    layout(tmp_path)
    assert contents(read_samples(str(tmp_path))) == expected


def test_a_uri_gives_the_same_samples(expected, tmp_path):
    hugging_face(tmp_path / "with space")
    assert contents(read_samples((tmp_path / "with space").as_uri())) == expected


def test_cub_lists(expected, tmp_path):
    put(tmp_path, "images/{name}/{key}.jpg")
    numbered = list(enumerate(ITEMS, start=1))
    files = {
        "images.txt": [f"{i} {n}/{k}.jpg" for i, (k, n, _) in numbered],
        "image_class_labels.txt": [f"{i} {3 - CLASSES.index(n)}" for i, (_, n, _) in numbered],
        "train_test_split.txt": [f"{i} {int(s == 'train')}" for i, (_, _, s) in numbered[::-1]],
        "classes.txt": [f"{3 - i} {name}" for i, name in enumerate(CLASSES)],
    }
    for name, lines in files.items():
        write(tmp_path / name, "\n".join(lines))
    renamed = [(pixels, labels, split.replace("val", "test")) for pixels, labels, split in expected]
    assert contents(read_samples(str(tmp_path))) == renamed


def test_one_coco_file_finds_its_images(expected, tmp_path):
    coco(tmp_path)
    samples = read_samples(str(tmp_path / "annotations/instances_val2017.json"))
    assert samples.task == "multi-label"
    assert contents(samples) == [row for row in expected if row[2] == "val"]


def test_voc_keeps_difficult_examples_apart(tmp_path):
    write(tmp_path / "ImageSets/Main/cat_trainval.txt", "000001  1\n000002  0\n")
    write(tmp_path / "ImageSets/Main/dog_trainval.txt", "000001 -1\n000002  1\n")
    samples = read_samples(str(tmp_path))
    assert samples.task == "voc2007"
    assert samples.table.select(["labels", "ignored"]).to_pydict() == {
        "labels": [[0], [1]],
        "ignored": [[], [0]],
    }


def test_clutter_is_neither_image_nor_class(tmp_path):
    class_folders(tmp_path, ["red", "blue"], 2)
    clean = labels_by_id(read_samples(str(tmp_path)))
    for name in ("red/._0.png", "__MACOSX/red/0.png", "red/.ipynb_checkpoints/0.png"):
        write(tmp_path / name, picture(name))
    for name in (".DS_Store", "red/Thumbs.db", "README.txt", "labels.txt"):
        write(tmp_path / name, "red\nblue\n")
    (tmp_path / "empty").mkdir()
    samples = read_samples(str(tmp_path))
    assert (labels_by_id(samples), samples.classes, samples.skipped) == (clean, ("blue", "red"), ())


def test_a_class_missing_from_validation_is_matched_by_name(tmp_path):
    class_folders(tmp_path / "train", CLASSES, 1)
    class_folders(tmp_path / "val", ["red"], 1)
    assert labels_by_id(read_samples(str(tmp_path)))["val/red/0.png"] == ["red"]


@pytest.mark.parametrize("inside", [[""], ["2019", "2020"]])
def test_a_class_called_train_is_not_a_split(tmp_path, inside):
    folders = [f"{name}/{part}" for name in ("bus", "car", "train") for part in inside]
    samples = read_samples(str(class_folders(tmp_path, folders, 2)))
    assert samples.classes == ("bus", "car", "train")
    assert set(samples.splits()) == {"unsplit"}


def test_nested_classes_keep_their_path(tmp_path):
    samples = read_samples(str(class_folders(tmp_path, ["pets/cat", "pets/dog", "trees/oak"], 1)))
    assert samples.classes == ("pets/cat", "pets/dog", "trees/oak")
    assert "nested" in samples.notes[0]


def test_images_outside_the_classes_are_listed(tmp_path):
    class_folders(tmp_path / "train", CLASSES, 1)
    write(tmp_path / "train/loose.png", picture(1))
    write(tmp_path / "extra/red/1.png", picture(2))
    skipped = read_samples(str(tmp_path)).skipped
    assert sorted(path for path, _ in skipped) == ["extra/red/1.png", "train/loose.png"]


def test_unlabelled_images_are_refused_or_listed_as_asked(tmp_path):
    write(tmp_path / "a.png", picture(1))
    with pytest.raises(InputError, match="not in class folders"):
        read_samples(str(tmp_path))
    assert labels_by_id(read_samples(str(tmp_path), labelled=False)) == {"a.png": []}


def test_devkit_numbers_are_never_guessed(tmp_path):
    imagenet_devkit(tmp_path)
    (tmp_path / "devkit/data/meta.mat").unlink()
    with pytest.raises(InputError, match=r"meta\.mat"):
        read_samples(str(tmp_path))


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.json", "a.jsonl", "a.csv", "a.zip"])
def test_a_damaged_file_is_named(name, tmp_path):
    with pytest.raises(InputError, match=name):
        read_samples(str(write(tmp_path / name, "this is not it\n" * 50)))


def test_a_flat_test_folder_takes_whole_names_from_its_list(tmp_path):
    class_folders(tmp_path / "train", ["big", "big cat"], 1)
    write(tmp_path / "test/x 1.png", picture(1))
    write(tmp_path / "test.csv", "file,label\nx 1.png,big cat\n")
    assert labels_by_id(read_samples(str(tmp_path)))["test/x 1.png"] == ["big cat"]


def test_a_split_column_in_parquet(tmp_path, expected):
    rows = [{"image": encoded(picture(k, n)), "label": n, "Split": s} for k, n, s in ITEMS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "all.parquet")
    assert contents(read_samples(str(tmp_path))) == expected


def test_a_tar_cut_between_members_is_refused(tmp_path):
    webdataset(tmp_path)
    with tarfile.open(file := tmp_path / "train-000.tar") as tar:
        cut = tar.getmembers()[6].offset
    with pytest.raises(InputError, match="ends early"):
        read_samples(str(write(file, file.read_bytes()[:cut])))


def test_coco_images_in_two_splits_are_refused(tmp_path):
    coco(tmp_path)
    content = (tmp_path / "annotations/instances_val2017.json").read_text()
    write(tmp_path / "annotations/instances_test_val2017.json", content)
    with pytest.raises(InputError, match="listed twice"):
        read_samples(str(tmp_path))


def test_the_class_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(samples_module, "MAX_CLASSES", 2)
    with pytest.raises(InputError, match="3 classes, more than the limit of 2"):
        read_samples(str(class_folders(tmp_path, CLASSES, 1)))


def test_the_fingerprint_follows_the_files_not_the_folder(tmp_path):
    def fingerprint(folder):
        return scan_files(read_samples(str(folder))).fingerprint

    before = fingerprint(class_folders(tmp_path / "a", CLASSES, 2))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert fingerprint(moved) == before
    write(moved / "red/0.png", picture("another", side=21))
    assert fingerprint(moved) != before


def test_names_gain_a_parent_only_where_they_collide():
    paths = ["/d/a/birds/", "/d/b/birds", "/d/shops.csv", "demo:digits", "/d/x.csv", "/d/x.tsv"]
    assert short_names(paths) == ["a/birds", "b/birds", "shops", "digits", "d/x.csv", "d/x.tsv"]
    with pytest.raises(InputError, match="twice"):
        short_names(["/d/a", "/d/b/../a/"])


@pytest.mark.parametrize(
    ("name", "classes", "splits"),
    [
        ("tiny-imagenet-200", 200, {"train": 40000, "val": 4000}),
        ("voc2007", 20, {"train": 2501, "val": 2510, "test": 4952}),
        ("cub200", 200, {"unsplit": 6033}),
        ("flowers102", 102, {"train": 2040, "val": 818, "test": 819}),
        ("dtd", 47, {"train": 1880, "val": 1880}),
    ],
)
def test_real_data_sets(real_data, name, classes, splits):
    samples = read_samples(str(real_data / name))
    assert len(samples.classes) == classes
    assert dict(zip(*np.unique(samples.splits(), return_counts=True), strict=True)) == splits


@pytest.mark.parametrize("title", ["Colours", "Colours\n\nname"])
def test_a_title_above_a_webdatasets_names_is_pointed_out(tmp_path, title):
    webdataset(tmp_path)
    assert read_samples(str(tmp_path)).notes == ()
    write(tmp_path / "classnames.txt", "\n".join([title, *CLASSES[::-1]]))
    (note,) = read_samples(str(tmp_path)).notes
    assert f"highest label is {len(CLASSES) - 1}. Label 0 is read as 'Colours'" in note
    assert read_samples(str(tmp_path), labelled=False).notes == ()
