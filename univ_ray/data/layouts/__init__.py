"""Detecting a data set's layout from its path. Each layout gives the same table of samples."""

import re
from dataclasses import replace

from univ_ray.data.demo import DEMO_ORIGINS
from univ_ray.data.images import is_image_name
from univ_ray.data.layouts.annotations import find_coco, is_coco, read_coco, read_cub, read_voc
from univ_ray.data.layouts.extras import report_leftovers
from univ_ray.data.layouts.parquet import holds_images, read_parquet
from univ_ray.data.layouts.parquet_files import PARQUET_NAME
from univ_ray.data.layouts.precedence import read_folder, read_manifest_file
from univ_ray.data.layouts.tars import TAR_NAME, read_webdataset
from univ_ray.data.layouts.tree import TABLE_NAME, Tree, is_packed
from univ_ray.data.named import locate
from univ_ray.data.options import split_options
from univ_ray.data.samples import UNSPLIT, Listing, Sample, Samples, collect, split_within, stem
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
                report_leftovers(tree, listing)
        else:
            listing = _read_file(tree := Tree(where.parent, options, scanner), where.name, labelled)
    except OSError as error:
        raise InputError(f"{where}: cannot be read ({error}).") from error
    if options.is_none("split"):
        listing.set_splits([UNSPLIT] * len(listing.samples))
    elif labelled and not listing.has_splits():
        _add_splits_from_file_names(listing)
    samples = replace(collect(tree.root, listing), infer_groups=not options.is_none("group"))
    if labelled:
        options.check_used(listing.how)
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
        return read_folder(tree)
    if listing := read_voc(tree) or read_cub(tree):
        return listing
    return read_coco(tree, files) if (files := find_coco(tree)) else read_folder(tree)


def _read_file(tree: Tree, name: str, labelled: bool) -> Listing:
    lower = name.lower()
    if re.fullmatch(PARQUET_NAME, lower) and holds_images(tree.root / name):
        return read_parquet(tree, [name], labelled)
    if re.fullmatch(TAR_NAME, lower):
        return read_webdataset(tree, [name], labelled)
    if lower.endswith(".json") and is_coco(tree.root / name):
        return read_coco(tree, [name])
    if re.fullmatch(TABLE_NAME, lower):
        return read_manifest_file(tree, name, labelled)
    if is_image_name(name) and not labelled:
        return Listing("as an image", [Sample(name, tree.stat([name])[0], [])])
    raise InputError(
        f"{tree.root / name}: not a data set. Give a folder, a .zip, a manifest (.csv, .tsv, .txt, "
        ".xlsx, .jsonl, .json), COCO .json, .parquet or .tar."
    )


def _add_splits_from_file_names(listing: Listing) -> None:
    """Take the splits from names such as `test_0001.jpg`, if most files have them."""
    if not any("train" in sample.id.casefold() for sample in listing.samples):
        return
    splits = [split_within(stem(sample.id)) for sample in listing.samples]
    pairs = {(split, *s.labels) for split, s in zip(splits, listing.samples, strict=True) if split}
    # The classes `train` and `test_tube` may name their files too, but then each is in one split.
    cross_classes = len(pairs) > len({pair[1:] for pair in pairs})
    if "train" in splits and cross_classes and 2 * splits.count(None) < len(splits):
        listing.set_splits([split or "train" for split in splits])
        listing.how += ", with splits from its files' names"
