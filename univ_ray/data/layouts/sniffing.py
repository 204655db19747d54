"""Finding a folder's tables that name its images, from the start of each file."""

import json
import re

from univ_ray.data.layouts.finder import Finder
from univ_ray.data.layouts.parquet_files import open_parquet
from univ_ray.data.layouts.table_files import TABLE_NAME
from univ_ray.data.layouts.words import GUESSES, PATH_COLUMNS, PROSE, SUFFIX
from univ_ray.data.samples import split_named, split_within, stem
from univ_ray.data.tables import column_name

_HEAD_BYTES, _HEAD_LINES = 2**16, 200
_MOST_TABLES = 2000
_FEWEST_NUMBERS = 10  # A few may be settings that happen to equal an image's name.
_TABLE_WORDS = {"manifest", "metadata", "labels", "data"}
_UP_TO_SUFFIX = re.compile(rf".*?(?:{SUFFIX})\b", re.IGNORECASE)
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"')


def tables_naming_images(finder: Finder) -> list[str]:
    tree = finder.tree
    stems = set(map(stem, tree.images))  # Each image may have a file of its own.
    paths = [path for path in tree.find(TABLE_NAME) if stem(path) not in stems]
    passed = {p for p in paths if GUESSES.fullmatch(stem(p)) or PROSE.fullmatch(stem(p))}
    tree.explained |= passed
    nearest = sorted(set(paths) - passed, key=lambda path: (path.count("/"), path))[:_MOST_TABLES]
    return [path for path in sorted(nearest) if _names_images(finder, path)]


def is_named_for_labels(path: str) -> bool:
    """Say whether a table has a manifest's usual name and place."""
    name = stem(path).casefold()
    has_word = _TABLE_WORDS.intersection(re.findall("[a-z]+", name)) or split_within(name)
    is_near = path.count("/") <= 1 and not path.endswith(".json")
    return is_near and bool(has_word or name == "annotations")


def _names_images(finder: Finder, path: str) -> bool:
    """Look at a file's start, in any encoding: do most of its lines name an image each?"""
    file = finder.tree.root / path
    if path.lower().endswith(".parquet"):
        first = next(open_parquet(file).iter_batches(_HEAD_LINES // 4), None)
        lines = list(map(str, first.to_pylist() if first else []))
    else:
        with file.open() as stream:
            text = stream.read(_HEAD_BYTES).decode(errors="ignore").replace("\0", "")
        if path.lower().endswith((".json", ".jsonl", ".ndjson")):
            strings = list(map(json.loads, set(_JSON_STRING.findall(text))))
            has_ids = any(column_name(one) in PATH_COLUMNS for one in strings)
            has_ids |= any(map(split_named, re.findall(r'"(\w+)"\s*:\s*\[', text)))
            has_ids |= "label" in stem(path).casefold()
            numbers = set(re.findall(r"(?<![\w.])\d+(?![\w.])", text) if has_ids else ())
            by_name, by_number = (sum(map(finder.names_image, own)) for own in (strings, numbers))
            return by_name > 1 or by_number >= _FEWEST_NUMBERS
        lines = [line for line in text.splitlines()[:_HEAD_LINES] if line.strip()]
    named = [_named_in(line, finder, is_named_for_labels(path)) for line in lines]
    naming = sum(map(bool, named))
    return 2 * naming >= max(1, len(lines) - 3) and 10 * len(set().union(*named)) >= naming


def _named_in(line: str, finder: Finder, may_be_missing: bool) -> set[str]:
    pieces = re.split('[,;|\t"]', line)
    with_suffix = [found[0] for found in map(_UP_TO_SUFFIX.match, pieces) if found]
    if with_suffix and may_be_missing:
        return set(with_suffix)
    cells = with_suffix or [*pieces, *line.split("'"), *line.split()]
    cells += [re.split("[ ']", cell)[-1] for cell in cells]
    return set(filter(finder.names_image, map(str.strip, cells)))
