"""COCO JSON, as multi-label classification: an image has the classes of its objects."""

import json
import posixpath
from collections.abc import Iterator

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import Sample, Samples, collect, split_of_file, stem
from univ_ray.data.tables import read_text
from univ_ray.errors import InputError


def find_coco(tree: Tree) -> list[str]:
    return (
        tree.find(r"instances[^/]*\.json|[^/]*coco\.json")
        or tree.find(r"annotations\.json")
        or tree.find(r"annotations/[^/]*(train|val|test)[^/]*\.json")
    )


def read_coco(tree: Tree, files: list[str]) -> Samples:
    samples: list[Sample] = []
    for file in files:
        try:
            samples += _samples(tree, file)
        except json.JSONDecodeError as error:
            raise InputError(f"{tree.root / file}: not valid JSON ({error}).") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{tree.root / file}: not COCO JSON ({error!r}). It needs `images`, `categories`, "
                "and `annotations` that refer to both by id."
            ) from None
    return collect(tree.root, samples, "multi-label")


def _samples(tree: Tree, file: str) -> Iterator[Sample]:
    # Outlines are most of the file and are not needed, so they go as soon as they are parsed.
    coco = json.loads(
        read_text(tree.root / file),
        object_hook=lambda item: {k: v for k, v in item.items() if k != "segmentation"},
    )
    names = {str(category["id"]): str(category["name"]) for category in coco["categories"]}
    labels: dict[str, set[str]] = {str(image["id"]): set() for image in coco["images"]}
    for annotation in coco["annotations"]:
        labels[str(annotation["image_id"])].add(names[str(annotation["category_id"])])

    here = posixpath.dirname(file)
    subset = stem(file).rpartition("_")[2]
    places = ("", "images", subset, f"images/{subset}", "data")
    folders = [posixpath.join(here, up, place) for up in ("", "..") for place in places]
    images = tree.locate([i["file_name"].replace("\\", "/") for i in coco["images"]], folders)
    for image, found in zip(coco["images"], images, strict=True):
        yield Sample(found.path, found, sorted(labels[str(image["id"])]), split_of_file(file))
