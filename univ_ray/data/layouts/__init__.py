"""Detecting a data set's layout from its path. Each layout gives the same table of samples."""

import re
from dataclasses import replace

from univ_ray.data.demo import DEMO_ORIGINS
from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.account import account
from univ_ray.data.layouts.coco import find_coco, is_coco, read_coco
from univ_ray.data.layouts.cub import read_cub
from univ_ray.data.layouts.loose import read_alone, read_loose
from univ_ray.data.layouts.parquet import holds_images, read_parquet
from univ_ray.data.layouts.parquet_files import PARQUET_NAME
from univ_ray.data.layouts.table_files import TABLE_NAME
from univ_ray.data.layouts.tree import Tree, is_packed
from univ_ray.data.layouts.voc import read_voc
from univ_ray.data.layouts.webdataset import TAR_NAME, read_webdataset
from univ_ray.data.named import locate
from univ_ray.data.options import NONE, split_options
from univ_ray.data.samples import UNSPLIT, Listing, Sample, Samples, collect
from univ_ray.data.scanner import Scanner
from univ_ray.errors import InputError


def read_samples(
    path: str,
    labelled: bool = True,
    group_column: str | None = None,
    scanner: Scanner | None = None,
) -> Samples:
    """List a data set without decoding it. If not `labelled`, list every image, with no classes."""
    _, options = split_options(path)
    options.group_column = group_column
    where = locate(path)
    try:
        if where.is_dir():
            listing = _read_folder(tree := Tree(where, options, scanner), labelled)
            if labelled:
                account(tree, listing)
        else:
            listing = _read_file(tree := Tree(where.parent, options, scanner), where.name, labelled)
    except OSError as error:
        raise InputError(f"{where}: cannot be read ({error}).") from error
    if options.values.get("split") == NONE and options["split"]:
        listing.samples = [sample._replace(split=UNSPLIT) for sample in listing.samples]
    if labelled:
        options.check_used(listing.how)
    samples = collect(tree.root, listing)
    if path in DEMO_ORIGINS:  # Its table of groups is not meant to hold labels.
        return replace(samples, notes=(DEMO_ORIGINS[path],), warnings=())
    return samples


def _read_folder(tree: Tree, labelled: bool) -> Listing:
    if is_packed(tree.images):
        files = tree.find(PARQUET_NAME)
        holding = [file for file in files if holds_images(tree.root / file)]
        tars = tree.find(TAR_NAME)
        if holding or (files and not (tars or tree.images)):
            return read_parquet(tree, holding or files, labelled)
        if tars:
            return read_webdataset(tree, tars, labelled)
    if not labelled:
        return Listing("as images", [Sample(path, tree.files[path], []) for path in tree.images])
    if tree.options.values.keys() & {"table", "levels", "label", "pattern"}:
        return read_loose(tree)
    if listing := read_voc(tree) or read_cub(tree):
        return listing
    return read_coco(tree, files) if (files := find_coco(tree)) else read_loose(tree)


def _read_file(tree: Tree, name: str, labelled: bool) -> Listing:
    def is_a(pattern: str) -> bool:
        return re.fullmatch(pattern, name, re.IGNORECASE) is not None

    if is_a(PARQUET_NAME) and holds_images(tree.root / name):
        return read_parquet(tree, [name], labelled)
    if is_a(TAR_NAME):
        return read_webdataset(tree, [name], labelled)
    if is_a(r".*\.json") and is_coco(tree.root / name):
        return read_coco(tree, [name])
    if is_a(TABLE_NAME):
        return read_alone(tree, name, labelled)
    if is_image_name(name) and not labelled:
        return Listing("as an image", [Sample(name, tree.stat([name])[0], [])])
    raise InputError(
        f"{tree.root / name}: not a data set. Give a folder, a .zip, a manifest (.csv, .tsv, .txt, "
        ".jsonl, .json), COCO .json, .parquet or .tar. Save a spreadsheet as CSV."
    )
