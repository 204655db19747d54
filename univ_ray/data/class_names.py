"""Class names as a text model should read them: words, optional descriptions, and prompts."""

from __future__ import annotations

import csv
import functools
import pkgutil
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from univ_ray.data.tables import column_name, plain_name, read_rows, read_text
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

MAX_CLASSES = 25_000  # ImageNet's whole WordNet has 21,843.
# transformers' own prompt, the bare name, and one of CLIP's. Longer lists did no better.
PROMPTS = ("This is a photo of {}.", "{}", "a close-up photo of a {}.")

_NAME_TITLES = ("classname", "name", "class", "classes", "label", "labels", "category")
_DESCRIPTION_TITLE = re.compile(r"(description|definition|text|prompt)s?\d*")
_SYNSET = re.compile(r"n\d{8}")
_CODE_BEFORE_WORDS = re.compile(r"n?\d+[\s._-]+(?=[^\W\d])")
# Two small letters first, so that iPhone and McIntosh stay whole.
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")


@dataclass(frozen=True)
class NamedClass:
    label: str  # as the user wrote it, and as predictions give it
    words: str
    descriptions: tuple[str, ...] = ()

    def texts(self, prompts: Sequence[str] = PROMPTS) -> dict[str, float]:
        """Give the texts whose embeddings are averaged, with their weights.

        The name's prompts count as much as all the descriptions. A mere code, such as `3`, counts
        for nothing beside a description.
        """
        groups = [list(self.descriptions)] if self.descriptions else []
        if not groups or re.search(r"[^\W\d]{2}|[^\x00-\x7f]", self.words):
            groups.append([prompt.format(self.words) for prompt in prompts])
        weights: dict[str, float] = {}
        for group in groups:
            for text in group:
                weights[text] = weights.get(text, 0) + 1 / len(group) / len(groups)
        return weights


def name_classes(labels: Sequence[str]) -> list[NamedClass]:
    """Turn a data set's labels into words. None is refused, however little it means."""
    return [NamedClass(*pair) for pair in zip(labels, to_words(labels), strict=True)]


def list_wordnet_nouns() -> list[str]:
    """List the ids of 10,450 WordNet nouns that can be seen in pictures.

    They are ImageNet-21k-P's classes (Ridnik et al., 2021) in its winter release, from which
    ImageNet's authors had removed the offensive names for people.
    """
    # timm's `ImageNetInfo` offers only the earlier releases, which still have those names.
    listed = pkgutil.get_data("timm.data", "_info/imagenet21k_miil_w21_synsets.txt")
    return (listed or b"").decode().split()


def look_up_lemmas(wordnet_id: str) -> str:
    """Give a noun's lemmas between commas, or the empty text for an id that ImageNet lacks."""
    return _look_up_synset(wordnet_id).partition(": ")[0]


def to_words(labels: Sequence[str]) -> list[str]:
    """Spell labels such as `n02099601`, `002.Laysan_Albatross` and `AnnualCrop` as plain words."""
    names = [label.strip() for label in labels]
    # Leading numbers are an index if every name has one, and the names differ without them.
    unnumbered = [name[code.end() :] for name in names if (code := _CODE_BEFORE_WORDS.match(name))]
    if len(set(unnumbered)) == len(names) > 1:
        names = unnumbered
    words = [plain_name(_CAMEL_HUMP.sub(" ", _look_up_lemma(name))) for name in names]
    counts = Counter(words)
    for index, name in enumerate(names):  # WordNet's crane is a bird, and also a machine.
        if counts[words[index]] > 1 and (entry := _look_up_synset(name)):
            words[index] += f", {entry.partition(': ')[2]}"
    return words


def read_classes(
    given: str | Iterable[str] | Mapping[str, str | Sequence[str]], at_least: int = 2
) -> list[NamedClass]:
    """Read the classes that a user asks for.

    Args:
        given: Names between commas, a list of names, a mapping from names to descriptions, or a
            file. Each row of a file has a name, and then any descriptions.
        at_least: How many classes are needed.
    """
    source = "The classes"
    if isinstance(given, Mapping):
        rows = [[name, *([t] if isinstance(t, str) else t)] for name, t in given.items()]
    elif not isinstance(given, str):
        rows = [[name] for name in given]
    elif _is_file(given):
        source, rows = given, _read_file(Location.of(given))
    else:
        rows = [[name] for name in given.split(",")]
    if len(rows) > MAX_CLASSES:
        raise InputError(f"{source}: {len(rows):,} are more than the limit of {MAX_CLASSES:,}.")
    labels = [str(row[0]).strip() for row in rows]
    classes = [
        NamedClass(label, words, tuple(filter(None, map(str.strip, row[1:]))))
        for label, words, row in zip(labels, to_words(labels), rows, strict=True)
    ]
    _check(classes, source, at_least)
    return classes


def _check(classes: Sequence[NamedClass], source: str, at_least: int) -> None:
    seen: dict[object, str] = {}
    for number, named in enumerate(classes, start=1):
        if not named.words:
            raise InputError(f"{source}: name {number} is empty. Fill it in or remove it.")
        if _SYNSET.fullmatch(named.words) and not named.descriptions:
            raise InputError(
                f"{source}: {named.label} is not among ImageNet's WordNet nouns. Give its name."
            )
        for key in (named.label, (named.words, named.descriptions)):
            if key in seen:
                raise InputError(
                    f"{source}: {named.label!r} repeats {seen[key]!r}. Give each class once, under "
                    "a name of its own."
                )
            seen[key] = named.label
    if len(classes) < at_least:
        labels = some(named.label for named in classes) or "none"
        raise InputError(
            f"{source}: at least {at_least} are needed, and there is only {labels}. Give names "
            "between commas, or a file with one on each line."
        )


def _is_file(text: str) -> bool:
    if "," not in text and text.lower().endswith((".txt", ".csv", ".tsv", ".xlsx")):
        return True  # If it is missing, reading it says so.
    return 0 < len(text.encode()) < 256 and Location.of(text).info().is_file


def _read_file(file: Location) -> list[list[str]]:
    rows = [row.cells for row in read_rows(file, max_space_columns=1)]
    if max(map(len, rows)) == 1 and file.name.lower().endswith((".txt", ".csv", ".tsv")):
        # Where few classes have a description, the file was not recognised as a table.
        text = read_text(file)
        if separator := next((mark for mark in "\t,;" if mark in text), None):
            lines = csv.reader(text.splitlines(), delimiter=separator, skipinitialspace=True)
            rows = [cells for cells in lines if "".join(cells).strip()]
    header = [column_name(cell) for cell in rows[0]]
    name_title = next((title for title in _NAME_TITLES if title in header), None)
    is_plain_list = len(header) == 1 and file.name.lower().endswith(".txt")
    if not name_title or is_plain_list:
        return rows
    described = [i for i, title in enumerate(header) if _DESCRIPTION_TITLE.fullmatch(title)]
    columns = [header.index(name_title), *described]
    if len(header) - 1 in described:  # The last description may hold unquoted commas.
        last = len(header) - 1
        rows = [[*row[:last], ", ".join(row[last:])] for row in rows]
    return [[row[i] if i < len(row) else "" for i in columns] for row in rows[1:]]


def _look_up_lemma(name: str) -> str:
    """Replace a WordNet id by its first lemma, or by the words that follow it."""
    if _SYNSET.match(name) and (code := _CODE_BEFORE_WORDS.match(name)):
        return name[code.end() :]
    return re.split("[,:]", entry)[0] if (entry := _look_up_synset(name)) else name


def _look_up_synset(name: str) -> str:
    """Give `lemmas: definition` for one of ImageNet's WordNet ids, and else the empty text."""
    if not _SYNSET.fullmatch(name):
        return ""
    try:
        return _load_wordnet().label_name_to_description(name, detailed=True)
    except KeyError:
        return ""


@functools.cache
def _load_wordnet() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo()  # Whatever its subset, it describes every synset.
