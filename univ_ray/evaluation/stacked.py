"""Fitting the chosen candidate's stacked head on every label, and scoring it. No stages here."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.cross_validation import StoredHead, check_scorable, sort_by_id
from univ_ray.evaluation.estimate import allow_for_cross_validation, selection_optimism
from univ_ray.evaluation.head import fit_head, weigh_rows
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.learning_curve import measure_curve
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.evaluation.outcome import Outcome, calibrate_and_test
from univ_ray.evaluation.target import StoredTarget, Target
from univ_ray.evaluation.validation import (
    MOST_SCORED,
    draw_validation,
)

_MOST_CURVE_ROWS = 1000
_FOLDS = 5  # of a large target


def evaluate_head(
    stored: StoredTarget,
    weights: np.ndarray,
    head: StoredHead,
    rivals: Sequence[StoredHead],
    metric: str,
    device: str,
) -> Outcome:
    """Calibrate the head, and score it on the test split or, without one, out of fold.

    Args:
        stored: The target, as the saved model's features. Rows `trained_on` are not scored.
        weights: The factor of each of those features.
        head: The cross-validation of these features.
        rivals: Those of the other candidates, among which this one was chosen.
        metric: What is scored.
        device: For the head of a large target.
    """
    result, names, out_of_fold = head.result, head.read_names(), head.read_out_of_fold()
    train = stored.read_rows(np.ones(result.labels, bool), weights)
    is_sampled = set(result.ids).__contains__
    loss_at_half = None
    if result.is_whole:
        train = sort_by_id(train)
        assert train.ids is not None
        classifier, logits = head.read_classifier(), out_of_fold.logits
        scored = np.fromiter(map(is_sampled, train.ids), bool)
        name_weight, optimism, shortfall = result.name_weight, 0.0, result.shortfall
    else:
        from univ_ray.evaluation.large_head import StreamedHead

        validation = draw_validation(train.truth, train.splits, train.groups, MOST_SCORED, _FOLDS)
        check_scorable(train.of(validation.scored).trained_on)
        large = StreamedHead(train, validation, names, metric, device).fit()
        classifier, scored, logits = large.classifier, large.scored, large.logits
        name_weight, optimism, shortfall = large.name_share, result.optimism, validation.shortfall
        loss_at_half = large.loss_at_half
    held = train.of(scored)
    assert train.ids is not None and train.trained_on is not None
    assert held.ids is not None and held.trained_on is not None
    check_scorable(held.trained_on)
    order = np.argsort(held.ids, kind="stable")
    order = order[~held.trained_on[order]]
    held_out = held.of(order), logits[order]

    detector = OutOfDistributionDetector.fit(train, ~train.trained_on)
    tests = (shard.weigh_columns(weights) for shard in stored.stream("test"))
    predicted = ((test, classifier.margins(test.features)) for test in tests)
    outcome = calibrate_and_test(
        held_out,
        [held_out] if stored.cross_validated else predicted,
        metric,
        replace(classifier, detector=detector),
        train.class_sizes(),
        # The held-out logits are then the names' alone, and say nothing of the whole.
        Calibration(1.0) if result.is_one_shot else None,
    )
    details = {"name_weight": name_weight}
    if stored.cross_validated:
        sampled = np.fromiter(map(is_sampled, train.ids), bool)
        sample = sort_by_id(train.of(sampled))
        others = [rival.read_out_of_fold() for rival in rivals]
        optimism += selection_optimism(
            out_of_fold, others, sample.truth, sample.groups, train.task, metric
        )
        optimism *= float(sampled[scored][order].mean())  # Only those rows guided the choices.
        details["optimism"] = optimism
        row_weights = weigh_rows(held.truth[order], metric)
        measured = allow_for_cross_validation(outcome.measured, optimism, shortfall, row_weights)
        outcome = replace(outcome, measured=measured)

    assert outcome.classifier and outcome.diagnostics
    curve = _measure_curve(train, names, metric)
    sizes = train.class_sizes()
    mean_size, score = float(sizes[sizes > 0].mean()), outcome.measured.score
    if loss_at_half is not None:
        curve = [point for point in curve if point[0] < mean_size / 2]
        curve.append((mean_size / 2, score - loss_at_half))
    return replace(
        outcome,
        details=details,
        classifier=outcome.classifier.fold_in_weights(weights),
        diagnostics=replace(outcome.diagnostics, curve=[*curve, (mean_size, score)]),
        labels=len(train.truth),
        cross_validated=stored.cross_validated,
        is_one_shot=result.is_one_shot,
    )


def _measure_curve(train: Target, names: Sequence[np.ndarray], metric: str) -> list[tuple]:
    """Score heads that learn from a few rows of each class, on rows of other groups."""
    layers = LayerGroups([[train.features.shape[1]]])
    groups = np.arange(len(train.truth)) if train.groups is None else train.groups
    order = np.random.default_rng(0).permutation(len(groups))
    assert train.trained_on is not None
    order = order[~train.trained_on[order]]

    def score(rows: np.ndarray) -> float:
        queries = train.of(order[~np.isin(groups[order], groups[rows])][:_MOST_CURVE_ROWS])
        if len(np.unique(groups[rows])) < 2 or not len(queries.truth):
            return np.nan
        few = replace(train.of(rows), trained_on=None)
        head = fit_head(few, layers, names, metric, cross_fit=False)
        return queries.score(head.classifier.margins(queries.features), metric)

    return measure_curve(train, score, _MOST_CURVE_ROWS)
