"""Captions as they are distributed: Flickr's token files, COCO's JSON, or a table."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from univ_ray.data.layouts.tree import Tree
from univ_ray.data.references import IMAGE_TITLES, make_image_lookup
from univ_ray.data.samples import (
    SPLIT_COLUMNS,
    UNSPLIT,
    Samples,
    Skipped,
    parse_split,
    split_named,
    split_within,
    with_column,
)
from univ_ray.data.splits import hold_out
from univ_ray.data.tables import column_name, named_columns, read_rows, read_text
from univ_ray.errors import InputError, some
from univ_ray.storage import Location, digest

HELD_OUT_SHARE, MOST_HELD_OUT = 0.125, 1000  # for each of val and test; Flickr8k's own
_TITLES = {
    "image": IMAGE_TITLES,
    "caption": {"caption", "comment", "text", "sentence", "description", "title"},
    "split": set(SPLIT_COLUMNS),
}
_SPLIT_LIST = re.compile(r"(?:flickr.*\.)?(train|dev|val|test)(?:images)?\.txt", re.I)
_TOKEN_LINE = re.compile(r'"?([^\t]+?)#\d+"?[\s,;|]+([^\t]*)')
_QUOTED = re.compile(r'"((?! )(?:[^"]|"")*)"')  # by a spreadsheet; Flickr puts spaces around quotes


class Caption(NamedTuple):
    image: str
    text: str
    split: str = UNSPLIT


@dataclass(frozen=True)
class Captioned:
    """Images with their splits, and their captions in the same order."""

    samples: Samples
    texts: list[str]
    starts: np.ndarray  # image i has the captions from starts[i] to starts[i + 1]

    @cached_property
    def fingerprint(self) -> str:
        earlier = self.samples.earlier
        images = (
            earlier and earlier.fingerprint_of(self.samples.table)
        ) or self.samples.fingerprint
        return digest([images, self.texts, self.starts.tolist()])

    def splits(self) -> np.ndarray:
        """Return each caption's split."""
        return np.repeat(self.samples.splits(), np.diff(self.starts))


def read_captions(where: Location) -> list[Caption]:
    """Read a file, or COCO's folder of `captions_*.json`."""
    if where.is_dir():
        names = Tree(where).find(r"[^/]*captions[^/]*\.json")
        if not names:
            raise InputError(f"{where}: it has no captions_*.json. Name the file of captions.")
        return [
            c for name in names for c in _read_coco(where / name, split_within(name) or UNSPLIT)
        ]
    if where.name.lower().endswith(".json"):
        return list(_read_coco(where, UNSPLIT))
    return list(_read_tokens(where) or _read_table(where))


def with_captions(samples: Samples, file: Location, seed: int) -> Captioned:
    """Pair images with their captions. Either without the other is left out and listed."""
    ids = samples.table["id"].to_pylist()
    if len(set(ids)) < len(ids):
        raise InputError(f"{samples.root}: some rows have the same id. Give each image its own.")
    find = make_image_lookup(ids, file)
    texts: dict[str, list[str]] = {}
    splits: dict[str, str] = {}
    skipped = list(samples.skipped)
    for name, text, split in read_captions(file):
        image = find(name)
        if not (image and text):
            skipped.append(Skipped(name, f"no image for {text!r}" if text else "an empty caption"))
        elif splits.setdefault(image, split) != split:
            raise InputError(f"{file}: {name!r} is in both {splits[image]} and {split}. Keep one.")
        else:
            texts.setdefault(image, []).append(text)
    if not texts:
        raise InputError(f"{file}: it names none of the images, such as {some(ids, 2)}.")
    skipped += [Skipped(image, "it has no caption") for image in ids if image not in texts]
    if set(splits.values()) == {UNSPLIT} and (listed := _read_split_lists(file)):
        by_list = {image: split for name, split in listed if (image := find(name) or "") in texts}
        splits = by_list if "train" in by_list.values() else dict.fromkeys(texts, "train") | by_list
        skipped += [
            Skipped(image, "it is in no split's list") for image in texts if image not in splits
        ]
    elif set(splits.values()) == {UNSPLIT}:
        by_folder = {image: split_named(image.partition("/")[0]) or UNSPLIT for image in texts}
        splits = by_folder if "train" in by_folder.values() else splits

    table = samples.table.filter(pa.array([image in splits for image in ids])).sort_by("id")
    ids = table["id"].to_pylist()
    given = np.array([splits[image] for image in ids], "U7")
    notes = _draw_missing_splits(replace(samples, table=table), given, seed, file)
    table = with_column(table, "split", pa.array(given.tolist()))
    return Captioned(
        replace(samples, table=table, skipped=tuple(skipped), notes=(*samples.notes, *notes)),
        [text for image in ids for text in texts[image]],
        np.cumsum([0, *(len(texts[image]) for image in ids)]),
    )


def _draw_missing_splits(
    samples: Samples, splits: np.ndarray, seed: int, file: Location
) -> list[str]:
    """Draw the missing splits, in place, and describe them."""
    notes = []
    rng = np.random.default_rng(seed)
    if len(set(splits)) == 1:
        splits[:] = "train"
    if "val" in splits and "test" not in splits:
        splits[splits == "val"] = "test"
        notes.append("It has no test split, so its validation split is the test split.")
    count = min(MOST_HELD_OUT, max(2, round(HELD_OUT_SHARE * len(splits))))
    if "content" in samples.table.column_names:
        shares = dict.fromkeys(("test", "val"), count / len(splits))
        notes += hold_out(replace(samples, classes=(), task="single-label"), splits, shares, seed)
    for name in ("test", "val"):
        if name not in splits:
            splits[rng.permutation(np.flatnonzero(splits == "train"))[:count]] = name
            notes.append(f"Its {name} split is a seeded {count:,} of the training images.")
    if UNSPLIT in splits or np.sum(splits == "train") < 4:
        raise InputError(f"{file}: every image needs a split, and at least 4 must be for training.")
    return notes


def _read_split_lists(file: Location) -> list[tuple[str, str]]:
    """Flickr8k's lists beside the captions, such as Flickr_8k.devImages.txt."""
    listed: dict[str, str] = {}
    for path in [] if file.is_dir() else file.parent.children():
        match = _SPLIT_LIST.fullmatch(path.name)
        if not match:
            continue
        split = parse_split(match[1], str(path))
        for name in filter(None, map(str.strip, read_text(path).splitlines())):
            if listed.setdefault(name, split) != split:
                raise InputError(f"{path}: {name!r} is also listed for {listed[name]}. Keep one.")
    return list(listed.items())


def _read_tokens(file: Location) -> list[Caption]:
    """Lines of `IMAGE#NUMBER caption`. They are not CSV: a caption's quotes need not pair up."""
    lines = [(n, line.strip()) for n, line in enumerate(read_text(file).splitlines(), start=1)]
    matches = [(n, _TOKEN_LINE.fullmatch(f"{line} ")) for n, line in lines if line.strip(",;|")]
    while matches and matches[0][0] < 10 and not re.search(r"#\d", lines[matches[0][0] - 1][1]):
        del matches[0]  # a title
    if sum(bool(match) for _, match in matches) <= len(matches) / 2:
        return []
    if bad := [number for number, match in matches if not match]:
        raise InputError(f"{file}, line {bad[0]}: expected `IMAGE#NUMBER caption`.")
    captions = [Caption(match[1], _unquote(match[2].strip())) for _, match in matches if match]
    # A table whose captions hold `#1 ` has more than a name before it.
    is_table = any(re.search(r"\.\w{3,4}[\s,;|]", caption.image) for caption in captions)
    return [] if is_table else captions


def _unquote(text: str) -> str:
    match = _QUOTED.fullmatch(text)
    return match[1].replace('""', '"') if match else text


def _read_table(file: Location) -> Iterator[Caption]:
    table = read_rows(file)
    rows = named_columns(table, _TITLES, file)
    header = [cell for row in table if rows and row.line < rows[0][0] for cell in row.cells]
    numbered = (re.fullmatch(r"(caption|comment|sentence|text)\d+", column_name(c)) for c in header)
    lists = (re.fullmatch(r"""\[ *["'].*["'] *\]""", cells["caption"]) for _, cells in rows)
    if any(numbered) or any(lists):
        raise InputError(f"{file}: a row holds several captions. Give each a row of its own.")
    if not rows:
        raise InputError(f"{file}: no captions found. A table needs a header of image,caption.")
    for line, cells in rows:
        split = parse_split(cells["split"], f"{file}, line {line}") if "split" in cells else UNSPLIT
        yield Caption(cells["image"], cells["caption"], split)


def _read_coco(file: Location, split: str) -> list[Caption]:
    try:
        content = json.loads(read_text(file))
        names = {image["id"]: image["file_name"] for image in content["images"]}
        return [
            Caption(
                names.get(item["image_id"], str(item["image_id"])), item["caption"].strip(), split
            )
            for item in content["annotations"]
        ]
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file}: not a COCO file of captions ({error!r}).") from None
