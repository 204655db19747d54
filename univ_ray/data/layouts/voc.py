"""Pascal VOC's classification lists."""

import posixpath
from collections import defaultdict

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.samples import Listing, Sample, split_of_file, stem
from univ_ray.data.tables import read_lines
from univ_ray.errors import InputError, some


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
