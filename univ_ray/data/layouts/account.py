"""Accounting for every file that a reading leaves over: as a reason, a warning or a refusal."""

import posixpath
import re
from collections import Counter

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.layouts.words import STORAGE
from univ_ray.data.samples import UNSPLIT, Listing, Skipped, split_of_file, stem
from univ_ray.errors import InputError, some

_ARCHIVES = r"[^/]*\.(zip|tar|tar\.\w+|tgz|7z|rar)"
_TABLES = r"[^/]*\.(csv|tsv|jsonl|ndjson|lst|parquet|xlsx?|ods|mat|xml|[ct]sv\.gz)"
_UNREADABLE = (
    r"[^/]*\.(arrow|tfrecords?(-[^/]*)?|h5|hdf5|np[yz]|pkl|pt|dcm|nii(\.gz)?|cr[23]|nef|arw|dng|"
    r"raw|psd|svg|pdf|exr|svs|mp4|avi|mov)"
)
_UNPACK = "Please unpack them, into a folder for each class or split."


def account(tree: Tree, listing: Listing) -> None:
    """Complete the listing with all that it does not use."""
    used = {sample.file.path for sample in listing.samples}
    listed = used | {one.path for one in listing.skipped}
    listing.skipped += [Skipped(p, "nothing labels it") for p in tree.images if p not in listed]
    if tree.repeated_folders:
        links = some(tree.repeated_folders, 3)
        listing.warnings.append(f"Its links {links} lead to folders that are already read.")

    def left(pattern: str) -> list[str]:
        return [path for path in tree.find(pattern) if path not in tree.explained | listed]

    folders = {posixpath.dirname(path) for path in used}
    folders |= {
        "/".join(f.split("/")[:depth]) for f in folders for depth in range(f.count("/") + 1)
    }
    archives = [
        path for path in left(_ARCHIVES) if re.sub(r"\.(tar\.)?\w+$", "", path) not in folders
    ]
    unreadable, tables = left(_UNREADABLE), left(_TABLES)
    stems = (
        set(map(stem, tree.images)) if tables else set()
    )  # Each image may have a file of its own.
    tables = [path for path in tables if stem(path) not in stems]
    _refuse_if_essential(tree, listing, archives, unreadable, tables)
    if archives:
        listing.warnings.append(f"Its archives {some(archives, 3)} are not read.")
    if tables:
        listing.warnings.append(f"Its tables {some(tables, 3)} are not used.")
    kinds = Counter((posixpath.dirname(p), posixpath.splitext(p)[1]) for p in unreadable)
    for (folder, suffix), count in kinds.most_common(3):
        listing.warnings.append(f"{count:,} {suffix} file(s) in {folder or '.'!r} cannot be read.")
    listing.skipped += [Skipped(path, "not an image in a supported format") for path in unreadable]


def _refuse_if_essential(
    tree: Tree, listing: Listing, archives: list[str], unreadable: list[str], tables: list[str]
) -> None:
    splits = {sample.split for sample in listing.samples}
    lacks_training = "train" not in splits and (
        UNSPLIT not in splits or any(split_of_file(s.id) != UNSPLIT for s in listing.samples[:1])
    )
    if needed := [
        p for p in archives if not splits or (lacks_training and split_of_file(p) == "train")
    ]:
        raise InputError(f"{tree.root}: its images are in archives, {some(needed, 3)}. {_UNPACK}")
    if unreadable and not splits:
        is_arrow = unreadable[0].endswith(".arrow")
        remedy = "Save it with to_parquet." if is_arrow else "Convert them to PNG or JPEG."
        raise InputError(f"{tree.root}: files such as {unreadable[0]!r} cannot be read. {remedy}")
    sheets = [path for path in tables if re.search(r"\.(xlsx?|ods|xml|gz)$", path, re.IGNORECASE)]
    classes = {label for sample in listing.samples for label in sample.labels}
    if sheets and all(map(STORAGE.fullmatch, classes)):
        raise InputError(f"{tree.root / sheets[0]}: it may hold the labels. Save it as CSV.")
