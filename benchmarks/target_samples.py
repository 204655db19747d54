"""Samples of the seven small targets, as manifests."""

import json
from pathlib import Path

import numpy as np

from benchmarks.measure import shared_data
from univ_ray.data.layouts import read_samples

TARGETS = ("voc2007", "caltech101", "flowers102", "cub200/images", "scene15", "dtd", "eurosat")


def cut(name: str, folder: Path, count: int, tested: int) -> Path:
    """Write a sample of `count` images of a data set, of which `tested` are its test split."""
    samples = read_samples(str(shared_data(name)))
    file = folder / f"{name.partition('/')[0]}.jsonl"
    drawn = np.random.default_rng(0).permutation(len(samples))[:count]
    lines = []
    trained: set[str] = set()
    for place, row in enumerate(samples.table.take(drawn).to_pylist()):
        names = [samples.classes[label] for label in row["labels"]]
        label = names[0] if samples.task == "single-label" else names
        record = {"path": (samples.root / row["file"]).path, "label": label}
        if place < count - tested:
            trained.update(names)
        if trained.issuperset(names):  # A class without a training image cannot be tested.
            split = {"split": "train" if place < count - tested else "test"}
            lines.append(json.dumps(record | split))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(lines), "utf-8")
    return file
