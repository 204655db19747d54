"""Tiny generated images in ImageNet's own layout, and ten small targets."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from benchmarks.measure import shared_data

CONFIG = Path(__file__).parents[1] / "configs/imagenet.yaml"
TRAINING, VALIDATION = 1281, 50  # images of each of the 1,000 classes
_SIDE = 8


def lay_out(root: Path, share: float) -> None:
    """Write what `CONFIG` looks for under `UNIV_RAY_DATA`, with that share of ImageNet's images."""
    root.mkdir(parents=True)
    (root / "hierarchy").symlink_to(shared_data("hierarchy"))
    table = shared_data("hierarchy/ilsvrc_basic_level.txt").read_text("utf-8")
    classes = sorted(line.split()[0] for line in table.splitlines() if line.strip())
    counts = round(share * TRAINING), max(1, round(share * VALIDATION))
    (root / "imagenet/val").mkdir(parents=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_write_class, root / "imagenet", *counts), classes, range(1000)))
    labels = "\n".join(classes * counts[1])
    (root / "imagenet/imagenet_2012_validation_synset_labels.txt").write_text(labels, "utf-8")
    for number, path in enumerate(yaml.safe_load(CONFIG.read_text("utf-8"))["targets"]):
        for label in range(5):
            (folder := root / Path(path).name / f"class {label}").mkdir(parents=True)
            _write([folder / f"{index}.jpg" for index in range(40)], 1000 + 5 * number + label)


def _write_class(root: Path, training: int, validation: int, name: str, number: int) -> None:
    (root / "train" / name).mkdir(parents=True)
    files = [root / f"train/{name}/{name}_{index}.JPEG" for index in range(training)]
    places = (1000 * index + number + 1 for index in range(validation))
    _write(files + [root / f"val/ILSVRC2012_val_{place:08}.JPEG" for place in places], number)


def _write(files: list[Path], seed: int) -> None:
    """Write a class's pattern under noise, so that it can be learnt and no two are copies."""
    rng = np.random.default_rng(seed)
    pattern = rng.normal(128, 35, (_SIDE, _SIDE, 3))
    images = (pattern + rng.normal(0, 45, (len(files), *pattern.shape))).clip(0, 255)
    for file, image in zip(files, images.astype(np.uint8), strict=True):
        Image.fromarray(image).save(file, "JPEG", quality=90)
