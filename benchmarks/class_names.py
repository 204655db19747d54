"""The stacked head against class names alone and a tuned logistic regression, by labels a class.

    python -m benchmarks.class_names FOLDER [--layers SET ...]

The first table uses SigLIP 2's output alone. For the sets given, the second adds its layers, and
the third DINOv2-small's. FOLDER keeps the features.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold

from benchmarks.ordinary import IMAGES_A_CLASS, Sample, draw_shots, fit, print_row
from univ_ray.data.class_names import PROMPTS
from univ_ray.linear.class_bias import estimate_class_bias

DRAWS = {1: 10, 2: 10, 5: 5, 10: 5}  # by labels a class
COSTS = (1, 10, 100, 1000)
FOLDS = 3


def project(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centre and scale, in a basis of the training rows: the same fit, in fewer dimensions."""
    centred = train - train.mean(0)
    basis = np.linalg.qr(centred.T)[0] / np.linalg.norm(centred, axis=1).mean()
    return (centred @ basis).astype(float), (test - train.mean(0)) @ basis


def compare_by_shots(sample: Sample, cache: Path) -> dict[tuple[int, str], float]:
    """Learn from the first half's labels, and score on the final half."""
    features, parts = sample.extract("siglip", False, cache)
    names, labels = sample.embed_names(), sample.labels
    test, y_test = features[sample.is_final], labels[sample.is_final]

    def score(margins: np.ndarray) -> float:
        return 100 * float(np.mean(margins.argmax(1) == y_test))

    logits = test @ names.T
    results = {
        (0, "one prompt"): score(test @ sample.embed_names(PROMPTS[:1]).T),
        (0, "names alone"): score(logits),
        (0, "names, bias corrected"): score(logits + estimate_class_bias(logits, test)),
    }
    for shots, draws in DRAWS.items():
        scores: dict[Any, list[float]] = defaultdict(list)
        for seed in range(draws):
            rows = draw_shots(labels, ~sample.is_final, shots, seed)
            train, queries = project(features[rows], test)
            probe = LogisticRegression(max_iter=1000, warm_start=True)
            for cost in COSTS:
                probe.set_params(C=cost).fit(train, labels[rows])
                scores[cost].append(score(probe.predict_proba(queries)))
            shuffled = np.random.default_rng(seed).permutation(names)
            for method, given in (("no names", None), ("shuffled", shuffled), ("head", names)):
                head = fit(features[rows], labels[rows], [parts], given)
                scores[method].append(score(head.classifier.margins(test)))
        means = {method: float(np.mean(values)) for method, values in scores.items()}
        # Its penalty is chosen in hindsight, on the scored images, which no user can do.
        results[shots, "probe alone"] = max(means.pop(cost) for cost in COSTS)
        results |= {(shots, method): mean for method, mean in means.items()}
    return results


def score_with_layers(sample: Sample, cache: Path) -> dict[tuple[int, str], float]:
    """Score the head on all of SigLIP 2's layers, with the draws of `compare_by_shots`."""
    features, parts = sample.extract("siglip", True, cache)
    names, labels, is_final = sample.embed_names(), sample.labels, sample.is_final

    def score(shots: int, seed: int) -> float:
        rows = draw_shots(labels, ~is_final, shots, seed)
        classifier = fit(features[rows], labels[rows], [parts], names).classifier
        return 100 * np.mean(classifier.margins(features[is_final]).argmax(1) == labels[is_final])

    return {
        (shots, "head with layers"): float(np.mean([score(shots, seed) for seed in range(draws)]))
        for shots, draws in DRAWS.items()
    }


def compare_with_scripts(sample: Sample, cache: Path) -> dict[tuple[str, str], float]:
    """Score on the final half, with ten labels a class and with all but a third of that half."""
    (siglip, siglip_parts), (dino, dino_parts) = (
        sample.extract(model, True, cache) for model in ("siglip", "dino")
    )
    both, names, labels = np.hstack([siglip, dino]), sample.embed_names(), sample.labels
    final = np.flatnonzero(sample.is_final)
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(final, labels[final])
    every_row = np.arange(len(labels))
    designs = {
        "10": [(draw_shots(labels, ~sample.is_final, 10, seed), final) for seed in range(5)],
        "most": [(np.setdiff1d(every_row, final[held]), final[held]) for _, held in folds],
    }
    outputs = {"SigLIP 2": siglip[:, : siglip_parts[0]], "DINOv2": dino[:, : dino_parts[0]]}
    heads = {
        "head, SigLIP 2": (siglip, [siglip_parts]),
        "head, both": (both, [siglip_parts, dino_parts]),
    }
    right: dict[Any, list[Any]] = defaultdict(list)
    for size, pairs in designs.items():
        for rows, held in pairs:
            for model, features in outputs.items():
                train, queries = project(features[rows], features[held])
                script = LogisticRegressionCV(Cs=COSTS, max_iter=1000, scoring="accuracy")
                predicted = script.fit(train, labels[rows]).predict(queries)
                right[size, f"script, {model}"] += list(predicted == labels[held])
            for method, (features, parts) in heads.items():
                classifier = fit(features[rows], labels[rows], parts, names).classifier
                predicted = classifier.margins(features[held]).argmax(1)
                right[size, method] += list(predicted == labels[held])
    return {row: 100 * float(np.mean(values)) for row, values in right.items()}


def print_table(by_set: dict[str, dict]) -> None:
    print_row("labels a class", "", *by_set, "mean")
    for row in next(iter(by_set.values()), ()):
        scores = [results[row] for results in by_set.values()]
        print_row(*row, *scores, float(np.mean(scores)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", nargs="*", default=list(IMAGES_A_CLASS))
    given = parser.parse_args()
    samples = {name: Sample.draw(name) for name in IMAGES_A_CLASS}
    print_table({name: compare_by_shots(samples[name], given.folder) for name in samples})
    print_table({name: score_with_layers(samples[name], given.folder) for name in given.layers})
    print_table({name: compare_with_scripts(samples[name], given.folder) for name in given.layers})
