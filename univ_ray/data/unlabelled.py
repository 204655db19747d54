"""Reading the unlabelled images, without those that would flatter a student's score."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from univ_ray.data import leaks
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.draws import strata_of
from univ_ray.data.options import NONE
from univ_ray.data.path_groups import infer_groups
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.splits import mask_held_out

_FIELD = re.compile(r"[^\W\d_]+|\d+")

Fields = tuple[str, ...]  # a name's runs of letters and of digits


def read_unlabelled(path: str, targets: Mapping[str, Samples], catalogue: Catalogue) -> Samples:
    """Read the images as one training split, less the copies and the groups of labelled ones.

    Cross-validation may score any labelled image, so they all count as held out.
    """
    listing = catalogue.listing(path, labelled=False)
    # Its subfolders may be classes, which `_mask_related` can tell from groups.
    samples = catalogue.read(_all_in(replace(listing, infer_groups=False), "train"))
    held_out = [_all_in(target, "val") for target in targets.values()]
    is_left_out = mask_held_out(samples, held_out, catalogue.scanner)
    settings = catalogue.settings
    if listing.infer_groups and NONE not in (settings.group_column, settings.group_pattern):
        inferred = infer_groups(samples.table, strata_of(samples), samples.splits())
        names = inferred.names if inferred else np.full(len(samples), "", object)
        for target in targets.values():
            if target.infer_groups:
                is_left_out |= _mask_related(samples, names, target)
    notes = samples.notes
    if is_left_out.any():
        count = f"{is_left_out.sum():,} of the {len(samples):,} unlabelled images"
        notes += (f"{count} are left out, as copies of labelled ones or in their groups.",)
    kept = replace(samples, table=samples.table.filter(~is_left_out), notes=notes, classes=())
    return leaks.with_hashes_for_sketches(kept) if len(kept) else kept


def draw_sample(samples: Samples, count: int) -> Samples:
    """Sample by the images' hashes, so that a larger sample contains a smaller one."""
    rows = np.argsort(samples.table["content"].to_numpy(), kind="stable")[:count]
    return replace(samples, table=samples.table.take(np.sort(rows)))


def _all_in(samples: Samples, split: str) -> Samples:
    splits = pa.repeat(split, len(samples))
    return replace(samples, table=with_column(samples.table, "split", splits))


def _mask_related(samples: Samples, names: np.ndarray, target: Samples) -> np.ndarray:
    """Mask the images whose paths put them in a group with one of the target's.

    A group shows only in a set that has several of its images, so each set's names are looked for
    in the other's paths. `names` are those inferred for `samples`.
    """
    inferred = {_split_fields(name) for name in set(names) - {""}}
    by_content = dict(zip(samples.table["content"].to_pylist(), names, strict=True))
    members: dict[Fields, list[int]] = defaultdict(list)
    shared: set[Fields] = set()
    columns = target.table.select(["id", "content", "group_name"]).to_pydict().values()
    for row, (path, content, name) in enumerate(zip(*columns, strict=True)):
        possible = _list_possible_names(path)
        shared |= possible & {_split_fields(name)}
        for group in inferred & {*possible, _split_fields(by_content.get(content, ""))}:
            members[group].append(row)
    strata = np.unique(strata_of(target), return_inverse=True)[1]
    sizes = np.bincount(strata)
    for group, rows in members.items():
        is_a_class = (2 * np.bincount(strata[rows], minlength=len(sizes)) > sizes).any()
        if not is_a_class:
            shared.add(group)
    if not shared:
        return np.zeros(len(samples), bool)
    paths = samples.table["id"].to_pylist()
    return np.array([not shared.isdisjoint(_list_possible_names(path)) for path in paths])


def _list_possible_names(path: str) -> set[Fields]:
    """List what could name an image's group: its folders, or the start or the end of its name."""
    file = PurePosixPath(path)
    stem = _split_fields(file.stem)
    names = {*map(_split_fields, file.parent.parts)}
    names |= {_split_fields(str(folder)) for folder in file.parents}
    names |= {part for cut in range(len(stem)) for part in (stem[: cut + 1], stem[cut:])}
    return names - {()}


def _split_fields(name: str) -> Fields:
    return tuple(_FIELD.findall(name))
