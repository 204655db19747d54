"""torchvision's own classes read files that the tests lay out as its downloads would be."""

import pickle
import struct
import urllib.error

import numpy as np
import pytest
from torchvision import datasets

from tests.helpers import class_folders, contents, labels_by_id, picture, write
from univ_ray.data import downloads
from univ_ray.data.hierarchy import read_groups
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import locate
from univ_ray.errors import InputError


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    def no_network(*arguments, **options):
        raise urllib.error.URLError("no network")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlopen", no_network)
    return tmp_path / "univ-ray/downloads"


def test_mnist_gives_the_same_samples_as_class_folders(downloaded, tmp_path):
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images = [picture((split, i)).convert("L").resize((28, 28)) for i in range(4)]
        pixels = struct.pack(">IIII", 2051, 4, 28, 28) + b"".join(i.tobytes() for i in images)
        write(downloaded / f"MNIST/raw/{prefix}-images-idx3-ubyte", pixels)
        labels = struct.pack(">II", 2049, 4) + bytes([7, 2, 7, 2])
        write(downloaded / f"MNIST/raw/{prefix}-labels-idx1-ubyte", labels)
        for index, image in enumerate(images):
            name = ("7 - seven", "2 - two")[index % 2]
            write(tmp_path / "folders" / split / name / f"{index}.png", image)
    expected = contents(read_samples(str(tmp_path / "folders")))
    assert contents(read_samples("torchvision:mnist")) == expected


def test_cifar100_comes_with_its_twenty_superclasses(downloaded, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *arguments: True)
    names = sorted(name for name, _ in downloads._cifar100_superclasses())
    batch = {"data": np.zeros((100, 3072), np.uint8), "fine_labels": list(range(100))}
    for file, content in {
        "train": batch,
        "test": batch,
        "meta": {"fine_label_names": names},
    }.items():
        write(downloaded / "cifar-100-python" / file, pickle.dumps(content))
    samples = read_samples("torchvision:CIFAR100")
    groups = read_groups(locate("torchvision:CIFAR100/superclasses.csv"), samples.classes)
    assert len(samples) == 200
    assert np.unique(groups, return_counts=True)[1].tolist() == [5] * 20
    assert groups[samples.classes.index("whale")] == "aquatic_mammals"


def test_caltech_is_read_from_its_own_folders(downloaded):
    classes = ["BACKGROUND_Google", "ant", "bass"]
    class_folders(downloaded / "caltech101/101_ObjectCategories", classes, 2)
    samples = read_samples("torchvision:Caltech101")
    assert sorted(labels_by_id(samples).values()) == [[name] for name in classes for _ in range(2)]


def test_a_failed_download_says_where_to_put_the_archives(downloaded):
    with pytest.raises(InputError, match=f"download failed.*{downloaded}"):
        read_samples("torchvision:CIFAR10")


def test_a_mistyped_name():
    with pytest.raises(InputError, match="Did you mean 'Flowers102'"):
        read_samples("torchvision:Flower102")
