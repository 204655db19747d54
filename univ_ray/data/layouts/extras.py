"""Files that lie among the data and are no part of it: masks, figures, and what is left over."""

import posixpath
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from univ_ray.data.images import UnreadableImage, decode
from univ_ray.data.layouts.tree import MAX_FIGURES, Tree
from univ_ray.data.layouts.words import FIGURES, IMAGES, MASKS, PROSE
from univ_ray.data.samples import UNSPLIT, Listing, Skipped, split_named, split_of_file, stem
from univ_ray.errors import InputError, some

_MASK_ENDING = re.compile(rf"(.+?)[-_ ](?:{MASKS.pattern})(?:_\d+)?", re.IGNORECASE)
# The words by which the paths of an image and its mask may differ.
_ROLE = re.compile(
    rf"(?<![a-z])(masks?|labels?|gt|segs?|segmentations?|{IMAGES.pattern}|photos?|rgb)(?![a-z])",
    re.IGNORECASE,
)
_PAIRS_TO_DECODE = 9
_MAX_MASK_COLOURS = 16
_ARCHIVES = r"[^/]*\.(zip|tar|tar\.\w+|tgz|7z|rar)"
_TABLES = r"[^/]*\.(csv|tsv|jsonl|ndjson|lst|parquet|xlsx?|ods|mat|xml|[ct]sv\.gz)"
_UNREADABLE = (
    r"[^/]*\.(arrow|tfrecords?(-[^/]*)?|h5|hdf5|np[yz]|pkl|pt|dcm|nii(\.gz)?|cr[23]|nef|arw|dng|"
    r"raw|psd|svg|pdf|exr|svs|mp4|avi|mov)"
)


def find_masks(tree: Tree) -> set[str]:
    """Find the masks: by their folder's name, by the ending `_mask`, or else by their pixels."""
    folders = _find_mask_folders({path.rpartition("/")[0] for path in tree.images})
    masks = {path for path in tree.images if path.rpartition("/")[0] in folders}
    masked = {path: _strip_mask_ending(path.rpartition(".")[0]) for path in tree.images}
    if any(masked.values()):
        names = {path.rpartition(".")[0] for path in tree.images}
        masks.update(path for path, name in masked.items() if name in names)
    for pairs in _pair_namesakes([path for path in tree.images if path not in masks]):
        sample = pairs[:: max(1, len(pairs) // _PAIRS_TO_DECODE)]
        colours = [[_count_colours(tree, path) for path in pair] for pair in sample]
        for side in (0, 1):
            flat = sum(0 < c[side] <= min(_MAX_MASK_COLOURS, c[1 - side] / 4) for c in colours)
            if 2 * flat > len(sample):
                masks.update(pair[side] for pair in pairs)
    return masks


def find_figures(tree: Tree) -> Iterator[str]:
    """Find the images of small folders such as `docs/` that stand beside a read-me or code."""
    files = tree.find(rf"{PROSE.pattern}|[^/]*\.(md|py|ipynb)")
    if not files:
        return
    top = min(files, key=lambda path: path.count("/")).rpartition("/")[0]
    prefix = f"{top}/" if top else ""
    inside = (path.removeprefix(prefix) for path in tree.images if path.startswith(prefix))
    sizes = Counter(path.partition("/")[0] for path in inside if "/" in path)
    for name, size in sizes.items():
        if size <= MAX_FIGURES and (FIGURES.fullmatch(name) or IMAGES.fullmatch(name)):
            others = [count for n, count in sizes.items() if n != name and not FIGURES.fullmatch(n)]
            if others and 2 * size < statistics.median_high(others):
                yield from (path for path in tree.images if path.startswith(f"{prefix}{name}/"))


def _find_mask_folders(folders: set[str]) -> set[str]:
    """Find `masks/` beside `images/`, splits or a class's images, and `cat_gt/` beside `cat/`."""
    paths = {folder: tuple(filter(None, folder.split("/"))) for folder in folders}
    children = defaultdict(set)  # "" stands for the images in the folder itself
    for path in paths.values():
        for depth, name in enumerate([*path, ""]):
            children[path[:depth]].add(name)

    def holds_masks(parent: tuple[str, ...], name: str) -> bool:
        siblings = children[parent]
        if MASKS.fullmatch(name):
            beside_images = any(IMAGES.fullmatch(s) or split_named(s) for s in siblings)
            return beside_images or (bool(parent) and "" in siblings)
        return bool(parent) and _strip_mask_ending(name) in siblings

    return {
        folder
        for folder, path in paths.items()
        if any(holds_masks(path[:depth], name) for depth, name in enumerate(path))
    }


def _strip_mask_ending(name: str) -> str | None:
    """Return `x` for `x_mask` or `x GT`, and None for a name with no such ending."""
    match = _MASK_ENDING.fullmatch(name)
    return match[1] if match else None


def _pair_namesakes(images: list[str]) -> list[list[tuple[str, str]]]:
    """Pair paths that differ only in suffix or role, and list the pairs of each such difference."""
    if len({_describe_role(path) for path in images}) < 2:
        return []
    first_by_name: dict[str, str] = {}
    pairs = defaultdict(list)
    for path in images:
        name = re.sub(r"[-_. /]+", "/", _ROLE.sub("", path.rpartition(".")[0])).strip("/")
        first = first_by_name.setdefault(name, path)
        if _describe_role(first) != _describe_role(path):
            pairs[_describe_role(first), _describe_role(path)].append((first, path))
    return list(pairs.values())


def _describe_role(path: str) -> tuple[str, ...]:
    return (*_ROLE.findall(path), path.rpartition(".")[2])


def _count_colours(tree: Tree, path: str) -> int:
    """Count the colours that make up 95% of an image. A file that cannot be read has none."""
    try:
        image = decode((tree.root / path).read_bytes())
    except (UnreadableImage, OSError):
        return 0
    step = max(1, min(image.size) // 128)
    pixels = np.asarray(image)[::step, ::step].reshape(-1, 3) @ [2**16, 2**8, 1]
    counts = np.sort(np.unique(pixels, return_counts=True)[1])[::-1]
    return int(np.searchsorted(counts.cumsum(), 0.95 * len(pixels))) + 1


def report_leftovers(tree: Tree, listing: Listing) -> None:
    """List or warn of the files that the reading does not use. Refuse it if it needs them."""
    used = {sample.file.path for sample in listing.samples}
    listed = used | {entry.path for entry in listing.skipped}
    listing.skipped += [Skipped(p, "nothing labels it") for p in tree.images if p not in listed]
    listed |= tree.explained
    archives, unreadable, tables = (
        [path for path in tree.find(pattern) if path not in listed]
        for pattern in (_ARCHIVES, _UNREADABLE, _TABLES)
    )
    folders = {posixpath.dirname(path).removesuffix("/") + "/" for path in used}
    unpacked = {f[: slash.start()] for f in folders for slash in re.finditer("/", f)}
    archives = [path for path in archives if re.sub(r"\.(tar\.)?\w+$", "", path) not in unpacked]
    stems = set(map(stem, tree.images)) if tables else set()  # An image may have its own file.
    tables = [path for path in tables if stem(path) not in stems]

    is_empty = not listing.samples
    splits = (s.split if s.split != UNSPLIT else split_of_file(s.id) for s in listing.samples)
    lacks_training = all(split in ("val", "test") for split in splits)
    needed = [p for p in archives if is_empty or (lacks_training and split_of_file(p) == "train")]
    if needed:
        raise InputError(
            f"{tree.root}: its images are in archives, {some(needed, 3)}. "
            "Please unpack them, into a folder for each class or split."
        )
    if unreadable and is_empty:
        is_arrow = unreadable[0].endswith(".arrow")
        remedy = "Save it with to_parquet." if is_arrow else "Convert them to PNG or JPEG."
        raise InputError(f"{tree.root}: files such as {unreadable[0]!r} cannot be read. {remedy}")

    warnings = {
        "Its links {} lead to folders that are already read.": tree.repeated_folders,
        "Its archives {} are not read.": archives,
        "Its tables {} are not used.": tables,
        "Its files {} cannot be read.": unreadable,
    }
    listing.warnings += [text.format(some(paths, 3)) for text, paths in warnings.items() if paths]
    listing.skipped += [Skipped(path, "not an image in a supported format") for path in unreadable]
