"""The annotation files of Pascal VOC, Caltech-UCSD Birds 2011, ImageNet and COCO."""

import io
import json
import posixpath
import re
from collections import defaultdict
from typing import Any

from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import UNSPLIT, Listing, Sample, Skipped, split_of_file, stem
from univ_ray.data.tables import read_lines, read_text
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

_HEAD_BYTES = 2**20


def read_voc(tree: Tree) -> Listing | None:
    lists = tree.find(r"ImageSets/Main/[^/]+_(train|val|trainval|test)\.txt")
    if not lists:
        return None
    years = sorted({posixpath.normpath(f"{path}/../../..") for path in lists})
    if len(years) > 1:
        raise InputError(f"{tree.root}: it holds several editions ({some(years)}). Name one.")
    if any(path.endswith("_train.txt") for path in lists):
        lists = [path for path in lists if not path.endswith("_trainval.txt")]

    flags: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for path in lists:
        name, _, ending = stem(path).rpartition("_")
        split = split_of_file(ending)  # One of the classes is `train`.
        for line, cells in read_lines(tree.root / path):
            if len(cells) != 2 or cells[1] not in ("1", "0", "-1"):
                raise InputError(f"{tree.root / path}, line {line}: expected `IMAGE 1`, 0 or -1.")
            flags[cells[0], split][name] = cells[1]

    # From 2008 on the test labels are withheld, and those lists hold only zeros.
    labelled = {split for (_, split), row in flags.items() if "1" in row.values()}
    flags = {key: row for key, row in flags.items() if key[1] in labelled}
    files = tree.stat(f"{years[0]}/JPEGImages/{image}.jpg" for image, _ in flags)
    samples = []
    for file, ((_, split), row) in zip(files, flags.items(), strict=True):
        labels = [name for name, flag in row.items() if flag == "1"]
        ignored = [name for name, flag in row.items() if flag == "0"]
        samples.append(Sample(file.path, file, labels, split, ignored))
    # Later editions name their images by year, as in 2008_000001.
    is_2007 = not any("_" in image for image, _ in flags)
    return Listing("from Pascal VOC's lists", samples, task="voc2007" if is_2007 else "multi-label")


def read_cub(tree: Tree) -> Listing | None:
    label_files = tree.find(r"image_class_labels\.txt")
    if not label_files:
        return None
    folder = posixpath.dirname(label_files[0])

    def lookup(name: str, keys: list[str] | None = None) -> dict[str, str]:
        file = tree.root / folder / name
        values = {row.cells[0]: " ".join(row.cells[1:]) for row in read_lines(file)}
        if missing := [key for key in keys or () if not values.get(key)]:
            raise InputError(f"{file}: it has no line for the id {missing[0]}. Add one.")
        return values

    paths = lookup("images.txt")
    labels = lookup("image_class_labels.txt", list(paths))
    names = lookup("classes.txt", [labels[image] for image in paths])
    splits = {}
    if (tree.root / folder / "train_test_split.txt").exists():
        flags = lookup("train_test_split.txt", list(paths))
        splits = {image: "train" if flag == "1" else "test" for image, flag in flags.items()}
    files = Finder(tree).find(list(paths.values()), [posixpath.join(folder, "images"), folder])
    samples = [
        Sample(file.path, file, [names[labels[image]]], splits.get(image, UNSPLIT))
        for image, file in zip(paths, files, strict=True)
    ]
    return Listing("from CUB's lists", samples)


def read_imagenet_labels(tree: Tree, images: list[str]) -> dict[str, str]:
    """Label the sorted validation images from a file that has a line for each, if there is one."""
    files = tree.find(r"[^/]*validation_synset_labels\.txt")
    files = files or tree.find(r"[^/]*validation_ground_truth\.txt")
    if not (files and images):
        return {}
    file = tree.root / files[0]
    rows = read_lines(file)
    labels = [row.cells[0] for row in rows]
    if file.name.lower().endswith("truth.txt"):
        from scipy.io import loadmat

        # The development kit's numbers follow meta.mat, not the order of the class folders.
        if not (meta := file.parent / "meta.mat").exists():
            raise InputError(
                f"{file}: its numbers are ILSVRC ids, which only the development kit's "
                "meta.mat maps to classes. Put meta.mat beside it."
            )
        tree.explained.update(tree.find(r"meta\.mat"))
        synsets = loadmat(io.BytesIO(meta.read_bytes()), simplify_cells=True)["synsets"]
        wnids = {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
        if unknown := [row for row in rows if row.cells[0] not in wnids]:
            raise InputError(f"{file}, line {unknown[0].line}: not an id in meta.mat.")
        labels = [wnids[label] for label in labels]
    # Line n labels ILSVRC2012_val_0000000n, also when only some of the images are there.
    lines = [int(m[1]) for path in images if (m := re.search(r"_val_(\d{8})$", stem(path)))]
    if len(lines) == len(images) and min(lines) >= 1 and max(lines) <= len(labels):
        labels = [labels[line - 1] for line in lines]
    if len(labels) != len(images):
        raise InputError(
            f"{file}: {len(labels):,} labels for {len(images):,} validation images. "
            "It needs one line per image, in the order of their names."
        )
    return dict(zip(images, labels, strict=True))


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
    """Give each image the classes of its objects, or its one category."""
    listing = Listing(f"from the COCO annotations {some(files, 3)}")
    finder = Finder(tree)
    tree.explained.update(files)
    for file in files:
        try:
            _add_coco_file(listing, finder, file)
        except json.JSONDecodeError as error:
            raise InputError(f"{tree.root / file}: not valid JSON ({error}).") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{tree.root / file}: not COCO JSON ({error!r}). It needs `images`, `categories`, "
                "and `annotations` that refer to both by id. For a plain table, give its folder "
                "with label=COLUMN."
            ) from None
    return listing


def _add_coco_file(listing: Listing, finder: Finder, file: str) -> None:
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
        listing.skipped += [Skipped(f.path, "it has no class") for f in images if f.stamp]
        return
    names = {str(category["id"]): str(category["name"]) for category in coco["categories"]}
    labels: dict[str, list[str]] = {str(image["id"]): [] for image in coco["images"]}
    for annotation in annotations:
        labels[str(annotation["image_id"])].append(names[str(annotation["category_id"])])
    has_objects = any("bbox" in item or "segmentation" in item for item in annotations)
    if has_objects or any(len(classes) != 1 for classes in labels.values()):
        listing.task = "multi-label"
    for image, listed in zip(coco["images"], images, strict=True):
        listing.samples.append(
            Sample(listed.path, listed, sorted({*labels[str(image["id"])]}), split)
        )
