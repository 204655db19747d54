"""Detecting a data set's layout from its path. Each layout gives the same table of samples."""

import re
from dataclasses import replace

from univ_ray.data.demo import DEMO_ORIGINS
from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.coco import find_coco, read_coco
from univ_ray.data.layouts.cub import read_cub
from univ_ray.data.layouts.folders import read_folders
from univ_ray.data.layouts.manifest import (
    MANIFEST_NAME,
    find_manifests,
    mentions_images,
    read_manifests,
)
from univ_ray.data.layouts.parquet import PARQUET_NAME, holds_images, read_parquet
from univ_ray.data.layouts.tree import Tree
from univ_ray.data.layouts.voc import read_voc
from univ_ray.data.layouts.webdataset import TAR_NAME, read_webdataset
from univ_ray.data.named import locate
from univ_ray.data.samples import Sample, Samples, collect
from univ_ray.errors import InputError, some


def read_samples(path: str, labelled: bool = True, group_column: str | None = None) -> Samples:
    """List a data set without decoding it. If not `labelled`, list every image, with no classes."""
    where = locate(path)
    try:
        if where.is_dir():
            samples = _read_folder(Tree(where, group_column), labelled)
        else:
            samples = _read_file(Tree(where.parent, group_column), where.name, labelled)
    except OSError as error:
        raise InputError(f"{where}: cannot be read ({error}).") from error
    return replace(samples, notes=(DEMO_ORIGINS[path],)) if path in DEMO_ORIGINS else samples


def _read_folder(tree: Tree, labelled: bool) -> Samples:
    # A picture or two may lie beside the shards, for the data set's card.
    if len(tree.images) < 3 and not any("/" in path for path in tree.images):
        files = tree.find(PARQUET_NAME)
        if files and (not tree.images or holds_images(tree.root / files[0])):
            return read_parquet(tree, files, labelled)
        if files := tree.find(TAR_NAME):
            return read_webdataset(tree, files, labelled)
    if not labelled:
        return collect(tree.root, (Sample(path, tree.files[path], []) for path in tree.images))
    if samples := read_voc(tree) or read_cub(tree):
        return samples
    if files := find_coco(tree):
        return read_coco(tree, files)
    if files := find_manifests(tree):
        return read_manifests(tree, files)
    samples = read_folders(tree)
    beside = [path for path in tree.find(MANIFEST_NAME) if "/" not in path]
    if unread := [path for path in beside if mentions_images(tree.root / path)]:
        note = f"Its folders give the classes. To use {some(unread)} instead, give its path."
        return replace(samples, notes=(*samples.notes, note))
    return samples


def _read_file(tree: Tree, name: str, labelled: bool) -> Samples:
    for pattern, read in (
        (MANIFEST_NAME, read_manifests),
        (PARQUET_NAME, read_parquet),
        (TAR_NAME, read_webdataset),
    ):
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return read(tree, [name], labelled)
    if name.lower().endswith(".json"):
        return read_coco(tree, [name])
    if is_image_name(name) and not labelled:
        return collect(tree.root, [Sample(name, tree.stat([name])[0], [])])
    raise InputError(
        f"{tree.root / name}: not a data set. Give a folder, a manifest (.csv, .tsv, .txt, "
        ".jsonl), COCO .json, .parquet or .tar."
    )
