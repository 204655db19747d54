"""python -m benchmarks.copies FOLDER... : how many altered copies are found, and at what cost.

It draws images from each folder, alters some of them, and saves the copies as JPEG under unrelated
names. With --sheet, it draws the other pairs that were joined, for a person to judge.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.alterations import ALTERATIONS, crop, mix
from univ_ray.data.contents import scan_files
from univ_ray.data.copies import copy_sets
from univ_ray.data.images import is_image_name
from univ_ray.data.layouts import read_samples

# Of these, the original is not in the set.
PAIRS = {"two crops": crop, "two mixes": mix}
KINDS = [*ALTERATIONS, *PAIRS]
TILE = 120


def write_set(files: list[Path], copies: int, folder: Path) -> None:
    """Write NUMBER-0 and, for the first `copies` of each kind, NUMBER-1."""
    rng = np.random.default_rng(1)
    for number, file in enumerate(files):
        kind = KINDS[number % len(KINDS)] if number < copies * len(KINDS) else None
        if kind not in PAIRS:
            shutil.copyfile(file, folder / f"{number}-0{file.suffix}")
        if kind:
            image = Image.open(file).convert("RGB")
            for version in (0, 1) if kind in PAIRS else (1,):
                altered = (ALTERATIONS | PAIRS)[kind](image, rng)
                altered.save(folder / f"{number}-{version}.jpg", quality=85)


def measure(source: Path, images: int, copies: int, sheet: Path | None) -> list[str]:
    files = sorted(file for file in source.rglob("*") if is_image_name(file.name))
    files = [files[row] for row in np.random.default_rng(1).permutation(len(files))[:images]]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        (folder := Path(scratch, "images")).mkdir()
        write_set(files, copies, folder)
        samples = scan_files(read_samples(str(folder), labelled=False))
        start = time.process_time()
        sets = copy_sets(samples)
        seconds = time.process_time() - start
    originals = np.array([int(name.partition("-")[0]) for name in samples.table["id"].to_pylist()])
    found = [len(set(sets[originals == number])) == 1 for number in range(copies * len(KINDS))]
    joined = [np.unique(originals[sets == number]) for number in np.unique(sets)]
    joined = [members for members in joined if len(members) > 1]
    if sheet and joined:
        pairs = [(files[members[0]], files[members[-1]]) for members in joined]
        draw(pairs[:24]).save(sheet / f"{source.name}.png")
    recalls = 100 * np.reshape(found, (copies, len(KINDS))).mean(0)
    others = f"{sum(len(members) - 1 for members in joined)} of {len(files):,}"
    return [source.name, *(f"{r:.0f}" for r in recalls), others, f"{1e3 * seconds / len(sets):.1f}"]


def draw(pairs: list[tuple[Path, Path]]) -> Image.Image:
    width, height = 2 * TILE + 10, TILE + 10
    sheet = Image.new("RGB", (6 * width, -(-len(pairs) // 6) * height), "white")
    for place, pair in enumerate(pairs):
        for side, file in enumerate(pair):
            corner = place % 6 * width + side * TILE, place // 6 * height
            sheet.paste(Image.open(file).convert("RGB").resize((TILE, TILE)), corner)
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--images", type=int, default=1500)
    parser.add_argument("--copies", type=int, default=50, help="of each kind")
    parser.add_argument("--sheet", type=Path, help="a folder for pictures of the other pairs")
    options = parser.parse_args()
    print("| " + " | ".join(["set", *KINDS, "others joined", "ms an image"]) + " |")
    for folder in options.folders:
        cells = measure(folder, options.images, options.copies, options.sheet)
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
