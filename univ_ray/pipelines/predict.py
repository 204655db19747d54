"""Labelling new images with a probe that was saved with its model."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from univ_ray.data.layouts import read_samples
from univ_ray.data.reading import check_unreadable, in_storage_order, read_views
from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError, some, suggest
from univ_ray.evaluation.classifier import Classifier
from univ_ray.networks.spec import ModelSpec, probe_file
from univ_ray.storage import Location

_IMAGES_AT_ONCE = 256


def predict(model: str, paths: Sequence[str], target: str | None = None, top_k: int = 5) -> None:
    """Prints CSV: for each image, its `top_k` classes, the best first."""
    folder = Location.of(model).required()
    classifier = _classifier(folder, target)
    listed = [read_samples(path, labelled=False) for path in paths]

    import torch

    from univ_ray.networks.network import on_device
    from univ_ray.networks.representation import Representation

    representation = Representation.load(folder)
    on_device(representation, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    sys.stdout.write(to_csv([("id", "rank", "label", "score")]))
    skipped = []
    for samples in listed:
        # Ids are relative to their path, which is only unambiguous if there is one.
        prefix = f"{samples.root}/" if len(listed) > 1 else ""
        for rows in in_storage_order(samples.table, _IMAGES_AT_ONCE):
            kept, images, unreadable = read_views(samples.root, rows, representation.views)
            skipped += unreadable
            if not images:
                continue
            scores = classifier.scores(representation.embed(images))
            lines = (
                (prefix + name, rank, classifier.classes[index], float(row[index]))
                for name, row in zip(kept["id"].to_pylist(), scores, strict=True)
                for rank, index in enumerate(np.argsort(-row, kind="stable")[:top_k], start=1)
            )
            sys.stdout.write(to_csv(lines))
    for name, reason in skipped:
        print(f"skipped {name}: {reason}", file=sys.stderr)
    check_unreadable(paths[0], skipped, sum(map(len, listed)), limit=1)


def _classifier(folder: Location, target: str | None) -> Classifier:
    targets = ModelSpec.read(folder).probes
    if not targets:
        raise InputError(
            f"{folder}: it has no probe. Score it with probe.protocol=svm or logistic."
        )
    if target is None and len(targets) > 1:
        raise InputError(f"{folder}: it has probes for {some(targets, 20)}. Choose with --target.")
    if target and target not in targets:
        raise InputError(f"{folder}: it has no probe for {target!r}. {suggest(target, targets)}")
    return Classifier.load(probe_file(folder, targets.index(target or targets[0])))
