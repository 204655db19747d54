"""Signatures over a bank of WordNet's nouns, against the features that the bank reads.

    python -m benchmarks.named_bank birds.parquet:n01503061 scenes.parquet

Each file holds the features of SigLIP 2 base; after a colon comes `hierarchy.under`. A cell has the
accuracy of a probe on five images a class, mAP@10, and the number of values that an image keeps.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.embedded import draw_shots, read_embedded
from univ_ray.config import variant
from univ_ray.data.hierarchy import Hierarchy
from univ_ray.data.taxonomy import TaxonomySettings, find_class_nodes, read_taxonomy
from univ_ray.evaluation.metrics import retrieval_precisions
from univ_ray.linear import LinearProbe
from univ_ray.models.signatures import Signature
from univ_ray.models.text_tower import DEFAULT_MODEL, TextTower
from univ_ray.semantic.concepts import levels_of
from univ_ray.semantic.job import METHODS, POWER_FOR_NAMES, describe_signature
from univ_ray.semantic.names import Vocabulary
from univ_ray.semantic.settings import SignatureSettings
from univ_ray.semantic.stages import Concepts

SHOTS, DRAWS, DEPTH = 5, 5, 10
COMPARED = ("dense:power=1", "dense", "topk", "cbs", "dcl")


def score(features: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    """Give the mean accuracy over the draws, mAP with each image as a query, and values kept."""
    accuracies = []
    for seed in range(DRAWS):
        train = draw_shots(labels, SHOTS, seed)
        probe = LinearProbe().fit(features[train], labels[train])
        accuracies.append(probe.score(features[~train], labels[~train]))
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    cosines = unit @ unit.T
    np.fill_diagonal(cosines, -np.inf)
    relevant = labels[np.argsort(-cosines, axis=1, kind="stable")[:, :DEPTH]] == labels[:, None]
    precision = retrieval_precisions(relevant, np.bincount(labels)[labels] - 1).mean()
    return 100 * float(np.mean(accuracies)), 100 * precision, (features != 0).sum(1).mean()


def measure(
    given: str, bank: Concepts, weights: np.ndarray, hierarchy: Hierarchy
) -> dict[str, tuple[float, float, float]]:
    file, _, under = given.partition(":")
    features, labels, classes = read_embedded(file)
    places = find_class_nodes(
        hierarchy, TaxonomySettings(under=under or None), classes, whole=False
    )
    levels = levels_of(bank.nodes, hierarchy, places)
    matched = sum(map(bool, levels.matched))
    print(f"{Path(file).stem}: {len(labels)} images; {matched} of {len(classes)} classes matched")
    results = {"backbone": (*score(features, labels)[:2], float(features.shape[1]))}
    for method in COMPARED:
        preset, options = variant(method, METHODS, SignatureSettings(power=POWER_FOR_NAMES))
        spec = describe_signature(preset, options, bank, levels, classes)
        signature = Signature(spec, features.shape[1]).requires_grad_(False)
        signature.bank.weight.copy_(torch.from_numpy(weights))
        signature.bank.bias.zero_()
        results[method] = score(signature(torch.from_numpy(features)).numpy(), labels)
        if method == "cbs":  # Its rival keeps as many values on average, and so costs the same.
            signature.spec = spec.model_copy(
                update={"rule": "topk", "count": round(results[method][2])}
            )
            results["topk, as many as cbs"] = score(
                signature(torch.from_numpy(features)).numpy(), labels
            )
    return results


def read_wordnet() -> Hierarchy:
    folder = Path(os.environ["UNIV_RAY_DATA"], "hierarchy")
    files = TaxonomySettings(is_a=f"{folder}/wordnet.is_a.txt", names=f"{folder}/words.txt")
    return read_taxonomy(files, [])


if __name__ == "__main__":
    vocabulary, wordnet = Vocabulary.read(None), read_wordnet()
    concepts = vocabulary.list_concepts(wordnet)
    vectors = TextTower(DEFAULT_MODEL).embed_classes(vocabulary.classes, vocabulary.prompts)
    tables = [measure(given, concepts, vectors, wordnet) for given in sys.argv[1:]]
    for name in tables[0]:
        cells = ("{:.1f} / {:.1f} / {:,.0f}".format(*table[name]) for table in tables)
        print(f"| `{name}` | {' | '.join(cells)} |")
