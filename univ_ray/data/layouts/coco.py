"""COCO JSON, as classification: an image has the classes of its objects, or its one category."""

import json
import posixpath
import re
from typing import Any

from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import UNSPLIT, Listing, Sample, Skipped, split_of_file, stem
from univ_ray.data.tables import read_text
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

_HEAD_BYTES = 2**20


def find_coco(tree: Tree) -> list[str]:
    """Find the files by their usual names or, failing that, by their content."""
    usual = (
        tree.find(r"instances[^/]*\.json|[^/]*coco\.json")
        or tree.find(r"annotations\.json")
        or tree.find(r"annotations/[^/]*(train|val|test)[^/]*\.json")
    )
    is_flat = len({posixpath.dirname(path) for path in tree.images}) == 1
    near = (path for path in tree.find(r"[^/]*\.json") if path.count("/") <= 1)
    stems = set() if usual else set(map(stem, tree.images))
    others = (p for p in near if stem(p) not in stems and (is_flat or split_of_file(p) != UNSPLIT))
    return [path for path in usual or others if is_coco(tree.root / path)]


def is_coco(file: Location) -> bool:
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
    has_list = re.search(rb'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]', head)
    return bool(has_list and re.match(rb"(\xef\xbb\xbf)?\s*\{", head))


def read_coco(tree: Tree, files: list[str]) -> Listing:
    listing = Listing(f"from the COCO annotations {some(files, 3)}")
    finder = Finder(tree)
    tree.explained.update(files)
    for file in files:
        try:
            _add(listing, finder, file)
        except json.JSONDecodeError as error:
            raise InputError(f"{tree.root / file}: not valid JSON ({error}).") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{tree.root / file}: not COCO JSON ({error!r}). It needs `images`, `categories`, "
                "and `annotations` that refer to both by id. For a plain table, give its folder "
                "with label=COLUMN."
            ) from None
    return listing


def _add(listing: Listing, finder: Finder, file: str) -> None:
    def without_outline(item: dict[str, Any]) -> dict[str, Any]:
        """Outlines are most of the file and are not needed, so they go as soon as they are read."""
        return item | {"segmentation": None} if "segmentation" in item else item

    coco = json.loads(read_text(finder.tree.root / file), object_hook=without_outline)
    here = posixpath.dirname(file)
    subset = stem(file).rpartition("_")[2]
    places = ("", "images", subset, f"images/{subset}", "data")
    folders = [posixpath.join(here, up, place) for up in ("", "..") for place in places]
    folders[0] = here
    split = split_of_file(file)
    paths = [image["file_name"].replace("\\", "/") for image in coco["images"]]
    images = finder.find(paths, folders, [split] * len(paths))
    if not (annotations := coco.get("annotations")):  # They are withheld.
        listing.skipped += [Skipped(one.path, "it has no class") for one in images if one.stamp]
        return
    names = {str(category["id"]): str(category["name"]) for category in coco["categories"]}
    labels: dict[str, list[str]] = {str(image["id"]): [] for image in coco["images"]}
    for annotation in annotations:
        labels[str(annotation["image_id"])].append(names[str(annotation["category_id"])])
    has_objects = any("bbox" in one or "segmentation" in one for one in annotations)
    if has_objects or any(len(own) != 1 for own in labels.values()):
        listing.task = "multi-label"
    for image, found in zip(coco["images"], images, strict=True):
        listing.samples.append(
            Sample(found.path, found, sorted({*labels[str(image["id"])]}), split)
        )
