"""Every form of data is read as the same images and labels, and every form of image alike."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.helpers import encoded, picture, write
from univ_ray import InputError
from univ_ray.data.image_objects import encode_image, open_image, unstack
from univ_ray.data.images import UnreadableImage, decode, decode_with_values
from univ_ray.data.in_memory import store_labelled
from univ_ray.data.layouts import read_samples
from univ_ray.data.reading import read_images
from univ_ray.storage import Location

NAMES = ["red", "green", "blue"] * 4
IMAGES = [picture(row, name) for row, name in enumerate(NAMES)]
ARRAYS = np.stack(IMAGES)
PIXELS = ARRAYS[0]
TENSOR = torch.tensor(PIXELS).permute(2, 0, 1)


def read_back(folder, data, labels=None, groups=None):
    """What the layouts make of the stored data, in the caller's order."""
    stored = store_labelled(data, labels, groups, Location.of(folder / "inputs"))
    samples = read_samples(stored.path)
    table, pixels, skipped = read_images(samples.root, samples.table, decode)
    assert not skipped
    rows = {}
    for row, image in zip(table.to_pylist(), pixels, strict=True):
        position = stored.places.index(stored.place_of(row["id"]))
        assert np.array_equal(image, ARRAYS[position])
        rows[position] = row | {"names": [samples.classes[label] for label in row["labels"]]}
    return pd.DataFrame.from_dict(rows, orient="index").sort_index()


@pytest.fixture
def files(tmp_path):
    return [write(tmp_path / f"photos/{row}.png", image) for row, image in enumerate(IMAGES)]


FORMS = {
    "pillow": lambda files: (IMAGES, NAMES),
    "tuple": lambda files: ((IMAGES, NAMES),),
    "pairs": lambda files: (list(zip(IMAGES, NAMES, strict=True)),),
    "generator": lambda files: (map(encoded, IMAGES), iter(NAMES)),
    "paths": lambda files: (files, np.array(NAMES)),
    "mixed": lambda files: ([*files[:5], *IMAGES[5:]], pd.Series(NAMES, index=range(12, 0, -1))),
    "array": lambda files: (ARRAYS, NAMES),
    "tensor": lambda files: (torch.tensor(ARRAYS).permute(0, 3, 1, 2) / 255, NAMES),
    "frame of paths": lambda files: (pd.DataFrame({"file": files, "label": NAMES}),),
    "frame of images": lambda files: (pd.DataFrame({"x": list(ARRAYS), "colour": NAMES}),),
    "named column": lambda files: (pd.DataFrame({"image": files, "label": 0, "a": NAMES}), "a"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_data_set(form, files, tmp_path):
    assert list(read_back(tmp_path, *FORMS[form](files)).names) == [[name] for name in NAMES]


def test_local_files_are_not_copied_and_may_be_relative(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(read_back(tmp_path / "out", [f"photos/{f.name}" for f in files], NAMES)) == 12
    assert [file.name for file in tmp_path.glob("out/inputs/*/*")] == ["data.jsonl"]


@pytest.mark.parametrize("as_paths", [False, True])
@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["a;b", "NA", "None"], [["a;b"], ["NA"], ["None"]]),
        (np.array([-1, 0, 1]), [["-1"], ["0"], ["1"]]),
        ([1.0, 2.0, 10.0], [["1"], ["2"], ["10"]]),
        ([["a", "b"], [], ["b"]], [["a", "b"], [], ["b"]]),
        (np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]]), [["0", "2"], [], ["1"]]),
    ],
)
def test_labels_are_taken_literally(labels, names, as_paths, files, tmp_path):
    assert list(read_back(tmp_path, (files if as_paths else IMAGES)[:3], labels).names) == names


@pytest.mark.parametrize("as_paths", [False, True])
def test_groups_splits_and_missing_labels(as_paths, files, tmp_path):
    images, groups = files if as_paths else IMAGES, np.arange(12) // 3
    assert list(read_back(tmp_path, images, NAMES, groups).group_name) == list(map(str, groups))
    splits = ["train"] * 9 + ["test"] * 3
    frame = pd.DataFrame({"image": images, "label": [None, *NAMES[1:]], "split": splits})
    rows = read_back(tmp_path, frame.assign(patient=groups))
    assert list(rows.index) == list(range(1, 12))
    assert (list(rows.split), list(rows.group_name)) == (splits[1:], list(map(str, groups[1:])))


def test_a_hugging_face_data_set_keeps_its_class_names_and_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    names = datasets.ClassLabel(names=["red", "green", "blue"])
    features = datasets.Features({"img": datasets.Image(), "colour": names})
    whole = datasets.Dataset.from_dict(
        {"img": IMAGES, "colour": [0, 1, 2] * 3 + [0, 1, -1]}, features
    )
    splits = datasets.DatasetDict(
        train=whole.select(range(6)), validation=whole.select(range(6, 12))
    )
    rows = read_back(tmp_path, splits)
    assert list(rows.split) == ["train"] * 6 + ["val"] * 5
    for each in (rows, read_back(tmp_path, whole.to_iterable_dataset())):
        assert list(each.names) == [[name] for name in NAMES[:11]]
    assert len(read_back(tmp_path, whole["img"], whole["colour"])) == 12


def test_a_ray_data_set_keeps_its_order(ray_session, tmp_path):
    import ray

    items = [{"image": image, "label": name} for image, name in zip(ARRAYS, NAMES, strict=True)]
    dataset = ray.data.from_items(items, override_num_blocks=4).map(lambda row: row)
    assert list(read_back(tmp_path, dataset).names) == [[name] for name in NAMES]


def test_the_same_data_keeps_its_file_and_other_data_gets_another(tmp_path):
    def store(images, labels):
        file = store_labelled(images, labels, None, Location.of(tmp_path)).file
        return file.path, file.info().mtime_ns

    first = store(IMAGES, NAMES)
    assert store(ARRAYS, NAMES) == first
    assert store(IMAGES, NAMES[::-1])[0] != first[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((IMAGES, NAMES[1:]), "12 images and 11 labels"),
        ((IMAGES[1:], NAMES), "11 images and 12 labels"),
        ((IMAGES, None), "no labels"),
        (([], []), "no images"),
        (([IMAGES[0], 3], ["a", "b"]), "image 1: cannot be read"),
        ((IMAGES[:2], ["a", ["b"]]), "Row 1"),
        ((["a.png", "a.png"], ["x", "y"]), "given twice"),
        ((pd.DataFrame({"image": IMAGES, "kind": NAMES}), "kinds"), "Did you mean 'kind'"),
        ((pd.DataFrame({"a": IMAGES, "b": IMAGES}), NAMES), "Name that column `image`"),
        (({"image": IMAGES, "label": NAMES}, None), "data frame"),
    ],
)
def test_bad_data_is_explained(arguments, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        store_labelled(*arguments, None, Location.of(tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "image",
    [PIXELS / 255, PIXELS.transpose(2, 0, 1), TENSOR, TENSOR / 255, (TENSOR / 255).half()],
)
def test_eight_bit_pixels_arrive_exactly(image):
    assert np.array_equal(decode(encode_image(image)), PIXELS)


@pytest.mark.parametrize("grey", [PIXELS[..., 0], PIXELS[..., :1], TENSOR[:1]])
def test_a_grey_image_fills_three_channels(grey):
    assert np.array_equal(decode(encode_image(grey)), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    "values",
    [PIXELS.astype(np.uint16) * 9, PIXELS.astype(np.int16) - 99, PIXELS / np.float32(1e6)],
)
def test_scientific_values_are_kept(values):
    assert np.array_equal(decode_with_values(encode_image(values)).values, values)
    grey = Image.fromarray(values[..., 0])
    assert np.array_equal(decode_with_values(encode_image(grey)).values[..., 0], values[..., 0])


def test_floats_for_a_model_of_photos_are_not_stretched_and_not_normalised():
    flat = 0.5 + PIXELS / 25500
    assert np.array_equal(open_image(flat, is_photo=True), (flat * 255).round())
    assert np.array_equal(open_image(PIXELS.astype(float), is_photo=True), PIXELS)
    with pytest.raises(UnreadableImage, match="normalised"):
        open_image((TENSOR / 255 - 0.45) / 0.22, is_photo=True)


def test_ambiguous_shapes_are_refused():
    for one in (PIXELS, TENSOR, PIXELS[..., 0]):
        with pytest.raises(InputError, match="one image or several"):
            unstack(one)
    assert len(list(unstack(ARRAYS[..., 0]))) == 12
    with pytest.raises(UnreadableImage, match="1, 3 or 4 channels"):
        open_image(np.zeros((8, 20, 20)))
