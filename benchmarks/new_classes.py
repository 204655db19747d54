"""Whether a class that `add-classes` gives to a trained head competes fairly with the others.

    python -m benchmarks.new_classes birds.parquet scenes.parquet

Each file holds the features of SigLIP 2 base. Each class in turn is left out of a head on five
images a class, and then added. A cell has the recall of the new class, and that of the old ones.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.embedded import draw_shots, read_embedded
from univ_ray.data.class_names import name_classes
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.head import fit_head
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.evaluation.target import Target
from univ_ray.models.text_tower import TextTower
from univ_ray.zeroshot.new_class import ClassAdder

SHOTS = 5


def measure(file: str, old_classes: int | None = None) -> dict[str, np.ndarray]:
    """Give the mean recalls, new and old. The head knows `old_classes` others, or else all."""
    features, labels, classes = read_embedded(file)
    names = TextTower().build_head(name_classes(classes)).weights
    train, rng = draw_shots(labels, SHOTS), np.random.default_rng(0)

    def fit(known: np.ndarray) -> Classifier:
        """Fit the head of `fit`, with its prior from the names, on these classes alone."""
        rows = train & np.isin(labels, known)
        truth = (labels[rows, None] == known).argmax(1)
        splits, words = np.full(len(truth), "train"), [classes[label] for label in known]
        target = Target(features[rows], truth, splits, words, "single-label")
        layers = LayerGroups([[features.shape[1]]])
        head = fit_head(target, layers, [names[known]], "accuracy", cross_fit=False).classifier
        detector = OutOfDistributionDetector.fit(target, np.ones(len(truth), bool))
        return replace(head, detector=detector)

    recalls = defaultdict(list)
    for new in range(len(classes)):
        old = np.sort(rng.permutation(np.delete(np.arange(len(classes)), new))[:old_classes])
        head, order = fit(old), np.append(old, new)
        adder, examples = ClassAdder(head), features[train & (labels == new)]
        added = {
            "by name": adder.from_name(names[new]),
            "by one image": adder.from_images(examples[:1]),
            "by five images": adder.from_images(examples),
        }
        test = ~train & np.isin(labels, order)
        margins = head.margins(features[test])
        predictions = {"before": old[margins.argmax(1)]}
        for method, row in added.items():
            scores = np.c_[margins, features[test] @ row.weights + row.bias]
            predictions[method] = order[scores.argmax(1)]
        again = fit(order).margins(features[test])
        predictions["trained again, with five"] = order[again.argmax(1)]
        for method, predicted in predictions.items():
            right = [np.mean(predicted[labels[test] == label] == label) for label in order]
            recalls[method].append([right[-1], np.mean(right[:-1])])
    return {method: 100 * np.mean(pairs, 0) for method, pairs in recalls.items()}


if __name__ == "__main__":
    for old_classes in (None, 3):
        print(f"{old_classes or 'all'} old classes:", *(Path(file).stem for file in sys.argv[1:]))
        results = [measure(file, old_classes) for file in sys.argv[1:]]
        for method in results[0]:
            cells = ("{:.0f} / {:.0f}".format(*result[method]) for result in results)
            print(f"| {method} | {' | '.join(cells)} |")
