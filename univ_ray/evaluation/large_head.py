"""The stacked head of a target that is too large for kernels: linear SVMs, and the class names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.folds import draw_folds
from univ_ray.evaluation.head import MOST_ROWS, PROBE_PRIOR, Head, weigh_names, weigh_rows
from univ_ray.evaluation.learning_curve import refits_of
from univ_ray.evaluation.protocols import fit_linear_probe
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.stacking import combine, fit_stacking_weights
from univ_ray.evaluation.target import Target

MOST_SCORED = 20_000


def fit_large_head(
    target: Target, names: Sequence[np.ndarray], metric: str, device: str
) -> tuple[Head, float]:
    """Fit on all rows, whose parts are weighed already. Folds are fitted until enough are scored.

    Returns:
        The head, and the points that it loses with half of the labels.
    """
    settings = ProbeSettings.model_validate({"protocol": "svm", "metric": metric})
    classifier, details = fit_linear_probe(target, settings, device)
    rows = np.arange(len(target.truth))
    refits = refits_of(target, "squared_hinge", details["lambda"] * len(rows), metric, device)
    folds = draw_folds(target.truth, target.groups)
    is_unseen = np.ones(len(rows), bool) if target.trained_on is None else ~target.trained_on
    # The same folds and rows whichever were trained on, so that methods stay paired.
    rng = np.random.default_rng(0)
    candidates = rng.permutation(len(rows))
    fold_of_row = np.argmax(folds.masks, axis=0)
    chosen = candidates[np.argsort(fold_of_row[candidates], kind="stable")][:MOST_SCORED]
    scored = np.isin(rows, chosen) & is_unseen
    held = target.of(scored)
    margins = np.empty((len(held.truth), len(target.classes)), np.float32)
    for fold in folds.masks:
        if fold[scored].any():
            margins[fold[scored]] = refits.margins(~fold, held.features[fold[scored]])

    if names:
        sample = rng.permutation(len(margins))[:MOST_ROWS]
        named, name_share = _weigh_in_names(held.of(sample), margins[sample], names, metric)
        margins += named.margins(held.features)
        weights, biases = classifier.weights + named.weights, classifier.biases + named.biases
        classifier = replace(classifier, weights=weights, biases=biases)
    else:
        name_share = 0.0
    head = Head(classifier, scored, margins, folds, np.ones(1), name_share, 0.0)

    # The gain from half of the labels to nine tenths, on the first fold's rows.
    is_first = fold_of_row[scored] == fold_of_row[scored].min()
    is_half = (fold_of_row != fold_of_row[scored].min()) & (rng.random(len(rows)) < 0.55)
    first = held.of(is_first)
    halved = refits.margins(is_half, first.features)
    if names:
        halved += named.margins(first.features)
    return head, first.score(margins[is_first], metric) - first.score(halved, metric)


def _weigh_in_names(
    held: Target, margins: np.ndarray, names: Sequence[np.ndarray], metric: str
) -> tuple[Classifier, float]:
    """Return the classifier to add to the SVMs, given their held-out margins, and its share."""
    multi_label = held.truth.ndim == 2
    positives = held.positives(np.arange(len(margins)))
    margins = np.maximum(margins, margins[np.isfinite(margins)].min())
    # Each member is a matrix and its offsets. The names count as they are, and without their bias.
    members, priors = [], [PROBE_PRIOR]
    for matrix in names:
        matrix = matrix if multi_label else matrix - matrix.mean(0)
        logits = held.features @ matrix.T
        for offsets in (np.full(len(matrix), -logits.mean()), -logits.mean(0)):
            members.append((matrix, offsets))
            priors.append(weigh_names(logits, positives) / (2 * len(names)))
    scores = np.stack([margins, *(held.features @ m.T + b for m, b in members)], dtype=np.float32)
    spreads = scores.std((1, 2)).clip(min=1e-6)
    row_weights = weigh_rows(held.truth, metric)
    weights = fit_stacking_weights(
        scores / spreads[:, None, None], held.truth, row_weights, np.array(priors)
    )
    relative = (weights / spreads)[1:] / (weights / spreads)[0]
    matrix, offsets = (combine(relative, np.stack(arrays)) for arrays in zip(*members, strict=True))
    named = Classifier(matrix, offsets.astype(np.float32), held.classes, multi_label, "logistic")
    return named, float(weights[1:].sum() / weights.sum())
