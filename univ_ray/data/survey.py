"""The counts, faults and sheets of sample images that `inspect` and `search` show."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageDraw

from univ_ray.data.audit import audit, copies_in, with_conflicting_labels
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.contents import choose_pixel_scale
from univ_ray.data.images import View
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.reading import read_images
from univ_ray.data.samples import SPLITS, UNSPLIT, Samples, Skipped
from univ_ray.data.splits import as_target
from univ_ray.errors import InputError

_TILE = 64
_PER_CLASS = 8
_SHEET_CLASSES = 120
_CAPTION = 14


def survey(listing: Samples, catalogue: Catalogue | None = None) -> dict[str, Any]:
    """Count the readable images, and list the skipped files, the copies and the warnings."""
    catalogue = catalogue or Catalogue()
    samples = catalogue.read(listing)
    catalogue.check()
    faults = samples.table.filter(pc.field("fault").is_valid()).select(["id", "fault"])
    skipped = [*samples.skipped, *(Skipped(*row.values()) for row in faults.to_pylist())]
    readable = samples.table.filter(pc.field("fault").is_null())
    splits = Counter(readable["split"].to_pylist())
    counts: dict[str, Counter[str]] = {name: Counter() for name in samples.classes}
    for row in readable.select(["labels", "split"]).to_pylist():
        for label in row["labels"]:
            counts[samples.classes[label]][row["split"]] += 1

    def describe(sets: Iterable[list[dict]]) -> list[list[dict]]:
        return [[{"path": row["id"], "split": row["split"]} for row in same] for same in sets]

    copies = copies_in(readable)
    judged = samples
    with contextlib.suppress(InputError):  # A set that cannot be split is still inspected.
        judged = replace(as_target(samples, 0), notes=samples.notes)
    judged = audit(judged)
    scale = samples.pixel_scale
    return {
        "images": splits.total(),
        "task": samples.task,
        "classes": list(samples.classes),
        "splits": {split: splits[split] for split in (*SPLITS, UNSPLIT) if split in splits},
        "counts": {name: dict(count) for name, count in counts.items()},
        "skipped": [file._asdict() for file in sorted(skipped)],
        "duplicates": describe(s for s in copies if len({row["split"] for row in s}) > 1),
        "copies": describe(copies),
        "conflicts": describe(with_conflicting_labels(copies)),
        "groups": len(set(samples.table["group_name"].to_pylist()) - {""}),
        "pixel_max": max(scale.white) if scale and scale.white else None,
        "pixel_scale": asdict(scale) if scale else None,
        "notes": list(judged.notes),
        "warnings": list(judged.warnings),
    }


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
    view = View(_TILE, _TILE).with_scale(choose_pixel_scale(samples, samples.pixel_scale))
    for position, (label, rows) in enumerate(members.items()):
        left, top = position % columns * width, position // columns * height
        caption = f"{samples.classes[label][:60]} ({len(rows):,})"
        ImageDraw.Draw(sheet).text((left + 2, top + 6), caption, "black", font_size=_CAPTION)
        spread = pa.array(rows[:: max(1, len(rows) // _PER_CLASS)][:_PER_CLASS], pa.int64())
        _, tiles, _ = read_images(samples.root, samples.table.take(spread), view.read)
        for index, tile in enumerate(tiles):
            sheet.paste(Image.fromarray(tile), (left + index * _TILE, top + 2 * _CAPTION))
    return sheet


def sheet_of_hits(
    samples: Samples, hits: Sequence[tuple[str, float]], scale: PixelScale | None
) -> Image.Image:
    """Draw the images of those ids in order, with rank and score. One that is gone is blank."""
    side = 2 * _TILE
    across = max(1, min(_PER_CLASS, len(hits)))
    width, height = side + 4, side + _CAPTION + 10
    sheet = Image.new("RGB", (across * width, max(1, -(-len(hits) // across)) * height), "white")
    rows = samples.table.filter(pc.field("id").isin(pa.array(dict(hits), pa.string())))
    view = View(side, side).with_scale(choose_pixel_scale(samples, scale))
    kept, tiles, _ = read_images(samples.root, rows, view.read)
    by_id = dict(zip(kept["id"].to_pylist(), tiles, strict=True))
    for position, (name, score) in enumerate(hits):
        left, top = position % across * width + 2, position // across * height + 2
        if name in by_id:
            sheet.paste(Image.fromarray(by_id[name]), (left, top))
        caption = f"{position + 1}: {score:.2f}"
        ImageDraw.Draw(sheet).text((left, top + side + 2), caption, "black", font_size=_CAPTION)
    return sheet
