"""torchvision's data sets, downloaded and left in a layout that `read_samples` knows."""

import functools
import inspect
import io
import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError, suggest
from univ_ray.storage import user_cache

_TWO, _THREE = ("train", "test"), ("train", "val", "test")
# The splits of the data sets that are read through torchvision's own classes.
_SPLITS = {
    **dict.fromkeys(("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "USPS"), _TWO),
    **dict.fromkeys(("SVHN", "STL10", "GTSRB", "Food101"), _TWO),
    **dict.fromkeys(("Flowers102", "DTD", "FGVCAircraft"), _THREE),
    "OxfordIIITPet": ("trainval", "test"),
}
# Those that unpack into a layout of ours: the class, its arguments, and the folder it leaves.
_UNPACKED: dict[str, tuple[str, list[dict[str, str]], str]] = {
    "Caltech101": ("Caltech101", [{}], "caltech101/101_ObjectCategories"),
    "Caltech256": ("Caltech256", [{}], "caltech256/256_ObjectCategories"),
    "EuroSAT": ("EuroSAT", [{}], "eurosat/2750"),
    "VOC2007": (
        "VOCDetection",
        [{"year": "2007", "image_set": "trainval"}, {"year": "2007", "image_set": "test"}],
        "VOCdevkit/VOC2007",
    ),
    "VOC2012": ("VOCDetection", [{"year": "2012", "image_set": "trainval"}], "VOCdevkit/VOC2012"),
}


def downloader(name: str) -> Callable[[Path], None]:
    known = {known.casefold(): known for known in (*_SPLITS, *_UNPACKED)}
    if name.casefold() not in known:
        raise InputError(f"torchvision:{name}: unknown data set. {suggest(name, known.values())}")
    name = known[name.casefold()]
    return functools.partial(_move_unpacked if name in _UNPACKED else _convert, name)


def _download_folder() -> Path:
    return user_cache() / "downloads"


def _open(class_name: str, **arguments: Any) -> Any:
    from torchvision import datasets

    try:
        return getattr(datasets, class_name)(_download_folder(), download=True, **arguments)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"torchvision:{class_name}: the download failed ({' '.join(str(error).split())}). "
            f"Without a network, put its archives in {_download_folder()}."
        ) from error


def _move_unpacked(name: str, folder: Path) -> None:
    class_name, calls, unpacked = _UNPACKED[name]
    for arguments in calls:
        _open(class_name, **arguments)
    shutil.move(_download_folder() / unpacked, folder / name)


def _convert(name: str, folder: Path) -> None:
    from torchvision import datasets

    parameters = inspect.signature(getattr(datasets, name)).parameters
    schema = pa.schema({"image": pa.binary(), "label": pa.string()})
    for split in _SPLITS[name]:
        arguments: dict[str, Any]
        arguments = {"split": split} if "split" in parameters else {"train": split == "train"}
        if "loader" in parameters:
            arguments["loader"] = lambda path: Path(path).read_bytes()
        dataset = _open(name, **arguments)
        classes = getattr(dataset, "classes", None)
        rows = (
            {"image": _encoded(image), "label": str(classes[label] if classes else label)}
            for image, label in map(dataset.__getitem__, range(len(dataset)))
        )
        with pq.ParquetWriter(folder / f"{split}.parquet", schema) as writer:
            while group := list(itertools.islice(rows, 256)):
                writer.write_table(pa.Table.from_pylist(group, schema))
    if name == "CIFAR100":
        (folder / "superclasses.csv").write_text(to_csv(_cifar100_superclasses()), "utf-8")


def _encoded(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _cifar100_superclasses() -> list[tuple[str, str]]:
    """Krizhevsky's 20 superclasses, which torchvision does not expose."""
    groups = {
        "aquatic_mammals": "beaver dolphin otter seal whale",
        "fish": "aquarium_fish flatfish ray shark trout",
        "flowers": "orchid poppy rose sunflower tulip",
        "food_containers": "bottle bowl can cup plate",
        "fruit_and_vegetables": "apple mushroom orange pear sweet_pepper",
        "household_electrical_devices": "clock keyboard lamp telephone television",
        "household_furniture": "bed chair couch table wardrobe",
        "insects": "bee beetle butterfly caterpillar cockroach",
        "large_carnivores": "bear leopard lion tiger wolf",
        "large_man-made_outdoor_things": "bridge castle house road skyscraper",
        "large_natural_outdoor_scenes": "cloud forest mountain plain sea",
        "large_omnivores_and_herbivores": "camel cattle chimpanzee elephant kangaroo",
        "medium_mammals": "fox porcupine possum raccoon skunk",
        "non-insect_invertebrates": "crab lobster snail spider worm",
        "people": "baby boy girl man woman",
        "reptiles": "crocodile dinosaur lizard snake turtle",
        "small_mammals": "hamster mouse rabbit shrew squirrel",
        "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
        "vehicles_1": "bicycle bus motorcycle pickup_truck train",
        "vehicles_2": "lawn_mower rocket streetcar tank tractor",
    }
    return [(name, group) for group, names in groups.items() for name in names.split()]
