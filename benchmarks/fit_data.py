"""The data of the `fit` benchmark, as manifests: halves of four domains, and seven cut targets."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.measure import shared_data
from univ_ray.data.layouts import read_samples
from univ_ray.data.samples import Samples

DOMAINS = ("cub200/images", "flowers102", "dtd", "tiny-imagenet-200")
TARGETS = ("voc2007", "caltech101", "flowers102", "cub200/images", "scene15", "dtd", "eurosat")
SOURCE_IMAGES, TARGET_IMAGES = 2000, 1200


def halves(domain: str, folder: Path) -> tuple[Path, Path]:
    """Write a source from half of a domain's classes, and a target from the others."""
    samples = read_samples(str(shared_data(domain)))
    order = np.random.default_rng(0).permutation(len(samples.classes))
    labels = np.array([row[0] for row in samples.table["labels"].to_pylist()])
    source, target = (np.flatnonzero(np.isin(labels, order[side::2])) for side in (0, 1))
    name = domain.partition("/")[0]
    return (
        _manifest(samples, source, SOURCE_IMAGES, folder / f"{name}-source.jsonl"),
        _manifest(samples, target, SOURCE_IMAGES, folder / f"{name}-other.jsonl"),
    )


def cut(name: str, folder: Path, images: int = TARGET_IMAGES, tested: int = 0) -> Path:
    """Write a sample of a data set. With `tested`, so many of those images are its test split."""
    samples = read_samples(str(shared_data(name)))
    file = folder / f"{name.partition('/')[0]}.jsonl"
    return _manifest(samples, range(len(samples)), images, file, tested)


def _manifest(
    samples: Samples, rows: Sequence[int] | np.ndarray, count: int, file: Path, tested: int = 0
) -> Path:
    drawn = np.random.default_rng(0).permutation(rows)[:count]
    lines = []
    trained: set[str] = set()
    for place, row in enumerate(samples.table.take(drawn).to_pylist()):
        names = [samples.classes[label] for label in row["labels"]]
        label = names[0] if samples.task == "single-label" else names
        record = {"path": (samples.root / row["file"]).path, "label": label}
        if place < count - tested:
            trained.update(names)
        if trained.issuperset(names):  # A class without a training image cannot be tested.
            split = {"split": "train" if place < count - tested else "test"} if tested else {}
            lines.append(json.dumps(record | split))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(lines), "utf-8")
    return file
