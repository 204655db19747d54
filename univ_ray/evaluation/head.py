"""The stacked head: linear classifiers on groups of layers, and the class names, summed.

Each member is linear in the features, so their weighted sum is one linear classifier. The weights
come from out-of-fold scores, and are fitted again without each fold to score that fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.folds import Folds, draw_folds
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.metrics import PER_CLASS, Predictions
from univ_ray.evaluation.ridge import CrossValidatedRidge, DualClassifier
from univ_ray.evaluation.stacking import combine, fit_stacking_weights
from univ_ray.evaluation.target import Target
from univ_ray.evaluation.teaching import Lesson, fit_on_answers

MOST_ROWS = 2000  # The time grows with their cube.
_PENALTIES = (0.07, 0.5, 4.0)  # for a kernel whose diagonal is one on average
_NAME_PENALTY = _PENALTIES[1]
# Prior weights, for scores of unit spread.
PROBE_PRIOR = 1.6  # of all that learn from the labels together
_NAME_PRIOR = 0.2  # times the square of the names' agreement with the labels, within these limits:
_LEAST_AGREEMENT, _MOST_AGREEMENT = 0.5, 5.5
_OFFSET_PRIOR = 0.3
_UNEQUAL = 1.5  # the largest class's size over the smallest's, from which sizes shift the scores


@dataclass(frozen=True)
class Head:
    """A fitted head, and what cross-validation says of it."""

    classifier: Classifier  # not yet calibrated; its margins are logits
    scored: np.ndarray  # masks the rows that no network was trained on
    logits: np.ndarray  # of those rows, out of fold
    folds: Folds
    group_shares: np.ndarray  # the weight that went to each of the `LayerGroups`; they sum to one
    name_share: float  # of the weight that went to the class names
    optimism: float  # the points that scoring with weights fitted on the same rows would add


@dataclass(frozen=True)
class _Member:
    dual: DualClassifier
    mixture: np.ndarray  # its kernel, as a weight for each group of layers
    prior: float  # for a member that uses names, its share of their prior weight
    names: int | None = None  # the index of the name classifier whose logits it adds
    matrix: np.ndarray | None = None  # its weights, if it learnt from other rows too

    @property
    def is_probe(self) -> bool:
        return self.names is None and bool(self.mixture.any())


def fit_head(
    target: Target,
    layers: LayerGroups,
    names: Sequence[np.ndarray],
    metric: str,
    cross_fit: bool = True,
    lesson: Lesson | None = None,
) -> Head:
    """Fit on all of the target's rows, of which there should be at most `MOST_ROWS`.

    Args:
        target: The rows. Those that a network was `trained_on` are learnt from, and not scored.
        layers: How the features' columns are grouped.
        names: Classifiers from the class names, each classes x features.
        metric: If it is per class, every class weighs the same.
        cross_fit: Whether to fit the members' weights again without each fold. Without that, the
            out-of-fold logits flatter the head.
        lesson: Unlabelled images to learn from too. The target must then be sorted by id.
    """
    multi_label = target.truth.ndim == 2
    # A class can lack rows, in a sample or if all were unreadable. It is then never predicted.
    present, y_true = np.arange(len(target.classes)), target.truth
    if not multi_label:
        present, y_true = np.unique(target.truth, return_inverse=True)
    positives = target.positives(np.arange(len(y_true)))[:, present]
    folds = draw_folds(y_true, target.groups)
    row_weights = weigh_rows(y_true, metric)

    mean = target.features.mean(0)
    scales = layers.scales(target.features)
    features = (target.features - mean) / scales
    names = [matrix[present] for matrix in names]
    name_logits = [target.features @ matrix.T for matrix in names]
    if not multi_label:
        name_logits = [logits - logits.mean(1, keepdims=True) for logits in name_logits]
        names = [matrix - matrix.mean(0) for matrix in names]
    members = _fit_members(features, layers, positives, name_logits, row_weights, folds, y_true)
    if lesson:
        lesson = replace(lesson.of_classes(present), features=(lesson.features - mean) / scales)
        # The more unlabelled images there are, the less the probes of the labels alone count.
        kept = len(features) / (len(features) + 2 * len(lesson.features))
        members = [replace(m, prior=kept * m.prior) if m.is_probe else m for m in members]
        for taught in fit_on_answers(features, positives, row_weights, lesson, layers, multi_label):
            dual = DualClassifier(0 * positives, taught.offsets, taught.out_of_fold)
            prior = PROBE_PRIOR * (1 - kept) * taught.share
            members.append(_Member(dual, taught.mixture, prior, matrix=taught.matrix))

    scored = np.ones(len(y_true), bool) if target.trained_on is None else ~target.trained_on
    scores = np.stack([member.dual.out_of_fold[scored] for member in members], dtype=np.float32)
    if not multi_label:
        scores -= scores.mean(2, keepdims=True)
    spreads = np.sqrt(np.square(scores).mean((1, 2)))
    spreads[(spreads < 1e-6) | [not member.mixture.any() for member in members]] = 1
    scores /= spreads[:, None, None]
    counted = scored & folds.is_learnable
    if folds.is_one_shot:  # The labels can test only the names. The probes keep their prior.
        scores[[member.is_probe for member in members]] = 0
        counted = scored

    def fit_weights(rows: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        name_priors = [weigh_names(logits[rows], positives[rows]) for logits in name_logits]
        prior = [m.prior * (1 if m.names is None else name_priors[m.names]) for m in members]
        counts = (row_weights * rows)[scored]
        return fit_stacking_weights(scores, y_true[scored], counts, np.array(prior), start)

    weights = fit_weights(counted)
    flattering = combine(weights, scores)
    logits = flattering.copy()
    for fold in folds.masks if cross_fit else []:
        without_fold = fit_weights(counted & ~fold, weights)
        logits[fold[scored]] = combine(without_fold, scores[:, fold[scored]])

    coefficients = np.zeros((len(target.classes), len(mean)), np.float32)
    biases = np.full(len(target.classes), -np.inf, np.float32)
    matrix, offsets = _sum_members(members, weights / spreads, features, layers)
    coefficients[present] = matrix / scales
    biases[present] = offsets - coefficients[present] @ mean
    for member, weight in zip(members, weights / spreads, strict=True):
        if member.names is not None:
            coefficients[present] += weight * names[member.names]

    every_logit = np.full((len(logits), len(target.classes)), -np.inf, np.float32)
    every_logit[:, present] = logits
    flattered, honest = (
        Predictions.of(y_true[scored], values, target.task).score(metric)
        for values in (flattering, logits)
    )
    shares = weights @ np.stack([member.mixture for member in members])
    name_weight = weights[[member.names is not None for member in members]].sum()
    return Head(
        Classifier(coefficients, biases, target.classes, multi_label, "logistic"),
        scored,
        every_logit,
        folds,
        shares / shares.sum(),
        float(name_weight / shares.sum()),
        max(0.0, flattered - honest),
    )


def weigh_rows(y_true: np.ndarray, metric: str) -> np.ndarray:
    """Return how much each row counts, with a mean of one."""
    if metric != PER_CLASS or y_true.ndim == 2:
        return np.ones(len(y_true))
    weights = 1 / np.bincount(y_true)[y_true]
    return weights / weights.mean()


def weigh_names(name_logits: np.ndarray, positives: np.ndarray) -> float:
    """Return the names' prior weight: zero, unless they suit their classes better than shuffled.

    The agreement is the sum of each name's mean logit on its own class, in standard deviations
    of that sum over all ways to deal the names to the classes (Hoeffding, 1951).
    """
    present = positives.any(0)
    if (classes := int(present.sum())) < 2:
        return 0.0
    means = (positives[:, present] / positives[:, present].sum(0)).T @ name_logits[:, present]
    means -= means.mean(0)
    means -= means.mean(1, keepdims=True)
    agreement = np.trace(means) / max(np.sqrt(np.square(means).sum() / (classes - 1)), 1e-6)
    agreement *= max(1, 3 / (classes - 1))  # Perfect names reach only `classes - 1`.
    excess = np.clip(agreement, _LEAST_AGREEMENT, _MOST_AGREEMENT) - _LEAST_AGREEMENT
    return float(_NAME_PRIOR * excess**2)


def _fit_members(
    features: np.ndarray,
    layers: LayerGroups,
    positives: np.ndarray,
    name_logits: Sequence[np.ndarray],
    row_weights: np.ndarray,
    folds: Folds,
    y_true: np.ndarray,
) -> list[_Member]:
    multi_label = y_true.ndim == 2
    kernels = np.stack([features[:, span] @ features[:, span].T for span in layers.columns])
    fold_rows = [np.flatnonzero(mask) for mask in folds.masks]
    members = []
    # Inner layers help some targets and harm others, and one label a class cannot tell which.
    for index, (mixture, share) in enumerate(layers.mixtures(outputs_only=folds.is_one_shot)):
        kernel = combine(mixture, kernels)
        for penalty in _PENALTIES:
            ridge = CrossValidatedRidge(kernel, penalty, positives, row_weights, fold_rows)
            if multi_label:
                probes = [ridge.regress(positives - positives.mean(0))]
            else:
                probes = [ridge.regress(positives), ridge.discriminate()]
            prior = PROBE_PRIOR * share / (len(probes) * len(_PENALTIES))
            members += [_Member(probe, mixture, prior) for probe in probes]
            if index == 0 and penalty == _NAME_PENALTY:
                members += [
                    _Member(corrected, mixture, 0.5 / len(name_logits), number)
                    for number, logits in enumerate(name_logits)
                    for corrected in _correct_names(ridge, logits, multi_label)
                ]
    for offsets, prior in list_class_offsets(positives.sum(0), len(positives), multi_label):
        constant = DualClassifier(0 * positives, offsets, np.tile(offsets, (len(positives), 1)))
        members.append(_Member(constant, np.zeros(len(kernels)), prior))
    return members


def _correct_names(
    ridge: CrossValidatedRidge, logits: np.ndarray, multi_label: bool
) -> list[DualClassifier]:
    """Return two ways to subtract from the names' logits what the labelled rows predict of them.

    That removes a name's bias, and leaves the names to speak where the labels do not. The
    out-of-fold scores include the logits; the dual weights and offsets are only the correction.
    """
    if multi_label:
        means = logits.mean(0)
        gentle = DualClassifier(0 * logits, means, np.tile(means, (len(logits), 1)))
        thorough = ridge.regress(logits - means)
        fits = [gentle, DualClassifier(thorough.duals, means, thorough.out_of_fold + means)]
    else:
        fits = [ridge.regress_within_classes(logits), ridge.regress(logits)]
    return [
        replace(fit, duals=-fit.duals, offsets=-fit.offsets, out_of_fold=logits - fit.out_of_fold)
        for fit in fits
    ]


def list_class_offsets(
    sizes: np.ndarray, rows: int, multi_label: bool
) -> list[tuple[np.ndarray, float]]:
    """List shifts of the classes' scores, each with its prior weight. Weights are positive."""
    if multi_label:
        log_odds = np.log((sizes + 0.5) / (rows - sizes + 0.5))
        ones = np.ones(len(sizes))
        return [(log_odds, 1.0), (ones, _OFFSET_PRIOR), (-ones, _OFFSET_PRIOR)]
    if sizes.max() < _UNEQUAL * sizes.min():
        return []
    return [(np.log(sizes), _OFFSET_PRIOR), (-np.log(sizes), _OFFSET_PRIOR)]


def _sum_members(
    members: Sequence[_Member], weights: np.ndarray, features: np.ndarray, layers: LayerGroups
) -> tuple[np.ndarray, np.ndarray]:
    """Turn the members' dual weights into one matrix, classes x features, and its offsets."""
    duals = np.stack([member.dual.duals for member in members], dtype=np.float32)
    mixtures = np.stack([member.mixture for member in members])
    blocks = [
        combine(weights * in_kernel, duals).T @ features[:, span]
        for in_kernel, span in zip(mixtures.T, layers.columns, strict=True)
    ]
    offsets = np.stack([member.dual.offsets + member.dual.duals.sum(0) for member in members])
    pairs = zip(weights, members, strict=True)
    taught = sum(weight * member.matrix for weight, member in pairs if member.matrix is not None)
    return np.concatenate(blocks, 1) + taught, weights @ offsets
