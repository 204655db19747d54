"""What a data set really holds, found by decoding all of it."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageDraw

from univ_ray.data.images import View, decode
from univ_ray.data.reading import in_storage_order, read_images
from univ_ray.data.samples import SPLITS, UNSPLIT, Samples

_TILE = 64
_PER_CLASS = 8
_SHEET_CLASSES = 120
_CAPTION = 14


def survey(samples: Samples) -> dict[str, Any]:
    """Count the readable images, and list the skipped files and images shared between splits."""
    pieces = in_storage_order(samples.table, 1024)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = list(pool.map(lambda rows: read_images(samples.root, rows, _pixel_hash), pieces))
    splits: Counter[str] = Counter()
    counts: dict[str, Counter[str]] = {name: Counter() for name in samples.classes}
    copies = defaultdict(list)
    for rows, hashes, _ in parts:
        for row, pixels in zip(rows.to_pylist(), hashes, strict=True):
            splits[row["split"]] += 1
            copies[pixels].append((row["id"], row["split"]))
            for label in row["labels"]:
                counts[samples.classes[label]][row["split"]] += 1
    skipped = sorted([*samples.skipped, *(one for _, _, some in parts for one in some)])
    return {
        "images": splits.total(),
        "task": samples.task,
        "classes": list(samples.classes),
        "splits": {split: splits[split] for split in (*SPLITS, UNSPLIT) if split in splits},
        "counts": {name: dict(count) for name, count in counts.items()},
        "skipped": [one._asdict() for one in skipped],
        "duplicates": [
            [{"path": path, "split": split} for path, split in same]
            for same in copies.values()
            if len({split for _, split in same}) > 1
        ],
        "notes": list(samples.notes),
    }


def _pixel_hash(content: bytes) -> bytes:
    """Of the pixels, so that a copy under another name or lossless format is found too."""
    image = decode(content, at_least=512)
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def contact_sheet(samples: Samples) -> Image.Image:
    """Draw a strip of sample images for each class, or for an even choice of many classes."""
    count = len(samples.classes)
    shown = np.linspace(0, count - 1, min(count, _SHEET_CLASSES)).astype(int).tolist()
    members: dict[int, list[int]] = {label: [] for label in shown}
    for row, labels in enumerate(samples.table["labels"].to_pylist()):
        for label in members.keys() & labels:
            members[label].append(row)

    columns = min(3, len(shown) // 10 + 1)
    width, height = _PER_CLASS * _TILE + _CAPTION, _TILE + 2 * _CAPTION
    sheet = Image.new("RGB", (columns * width, max(1, -(-len(shown) // columns)) * height), "white")
    for position, (label, rows) in enumerate(members.items()):
        left, top = position % columns * width, position // columns * height
        caption = f"{samples.classes[label][:60]} ({len(rows):,})"
        ImageDraw.Draw(sheet).text((left + 2, top + 6), caption, "black", font_size=_CAPTION)
        spread = pa.array(rows[:: max(1, len(rows) // _PER_CLASS)][:_PER_CLASS], pa.int64())
        _, tiles, _ = read_images(samples.root, samples.table.take(spread), View(_TILE, _TILE).read)
        for index, tile in enumerate(tiles):
            sheet.paste(Image.fromarray(tile), (left + index * _TILE, top + 2 * _CAPTION))
    return sheet


def sheet_of_hits(samples: Samples, hits: Sequence[tuple[str, float]]) -> Image.Image:
    """Draw the images of those ids in order, with rank and score. One that is gone is blank."""
    side = 2 * _TILE
    across = max(1, min(_PER_CLASS, len(hits)))
    width, height = side + 4, side + _CAPTION + 10
    sheet = Image.new("RGB", (across * width, max(1, -(-len(hits) // across)) * height), "white")
    rows = samples.table.filter(pc.field("id").isin(pa.array(dict(hits), pa.string())))
    kept, tiles, _ = read_images(samples.root, rows, View(side, side).read)
    by_id = dict(zip(kept["id"].to_pylist(), tiles, strict=True))
    for position, (name, score) in enumerate(hits):
        left, top = position % across * width + 2, position // across * height + 2
        if name in by_id:
            sheet.paste(Image.fromarray(by_id[name]), (left, top))
        caption = f"{position + 1}: {score:.2f}"
        ImageDraw.Draw(sheet).text((left, top + side + 2), caption, "black", font_size=_CAPTION)
    return sheet
