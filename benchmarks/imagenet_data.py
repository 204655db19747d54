"""Tiny generated images in ImageNet's own layout."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, TRAINING, VALIDATION = 1000, 1281, 50  # the latter are images of each class
SIDE = 8
_LEAST_TRAINING = 100  # images of a class; a smaller set has fewer classes instead


def lay_out(root: Path, share: float) -> None:
    """Write that share of ImageNet's images."""
    count = min(CLASSES, round(share * CLASSES * TRAINING / _LEAST_TRAINING))
    classes = [f"n{number:08}" for number in range(count)]
    training, validation = (round(share * n * CLASSES / count) for n in (TRAINING, VALIDATION))
    (root / "val").mkdir(parents=True)
    with ProcessPoolExecutor() as pool:
        write = partial(_write_class, root, count, training, validation)
        list(pool.map(write, classes, range(count)))
    labels = "\n".join(classes * validation)
    (root / "imagenet_2012_validation_synset_labels.txt").write_text(labels, "utf-8")


def _write_class(
    root: Path, classes: int, training: int, validation: int, name: str, number: int
) -> None:
    """Write a class's pattern under noise, so that it can be learnt and no two are copies."""
    (root / "train" / name).mkdir(parents=True)
    files = [root / f"train/{name}/{name}_{index}.JPEG" for index in range(training)]
    places = (classes * index + number + 1 for index in range(validation))
    files += [root / f"val/ILSVRC2012_val_{place:08}.JPEG" for place in places]
    rng = np.random.default_rng(number)
    # Of large blocks, so that it survives augmentation.
    pattern = rng.normal(128, 35, (2, 2, 3)).repeat(SIDE // 2, 0).repeat(SIDE // 2, 1)
    images = (pattern + rng.normal(0, 45, (len(files), *pattern.shape))).clip(0, 255)
    for file, image in zip(files, images.astype(np.uint8), strict=True):
        Image.fromarray(image).save(file, "JPEG", quality=90)
