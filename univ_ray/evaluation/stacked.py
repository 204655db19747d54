"""Cross-validating the stacked head on a stored target, and evaluating it. No stages here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from univ_ray.data.draws import class_sample
from univ_ray.data.samples import truth_of
from univ_ray.errors import InputError
from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.estimate import OutOfFold, allow_for_cross_validation, selection_optimism
from univ_ray.evaluation.head import MOST_ROWS, fit_head, weigh_rows
from univ_ray.evaluation.large_head import fit_large_head
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.learning_curve import measure_curve
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.evaluation.outcome import Outcome, calibrate_and_test
from univ_ray.evaluation.stacking import log_losses
from univ_ray.evaluation.target import StoredTarget, Target
from univ_ray.evaluation.vectors import CVResult
from univ_ray.storage import Location

_HEAD_FILE = "head.safetensors"
_ARRAYS_FILE = "out-of-fold.safetensors"
_MOST_CURVE_ROWS = 1000


@dataclass(frozen=True)
class StoredHead:
    """A finished cross-validation. Its matrices apply to the features times their `factors`."""

    folder: Location
    result: CVResult

    def read_classifier(self) -> Classifier:
        return Classifier.load(self.folder / _HEAD_FILE)

    def read_names(self) -> list[np.ndarray]:
        arrays = self._read_arrays()
        return [arrays[key] for key in sorted(arrays) if key.startswith("names.")]

    def read_out_of_fold(self) -> OutOfFold:
        return OutOfFold(np.array(self.result.ids), self._read_arrays()["logits"])

    def _read_arrays(self) -> dict[str, np.ndarray]:
        return safetensors.numpy.load((self.folder / _ARRAYS_FILE).read_bytes())


def cross_validate(
    stored: StoredTarget,
    parts: Mapping[str, Sequence[int]],
    name_files: Mapping[int, Location],
    metric: str,
    for_solver: bool,
    folder: Location,
) -> CVResult:
    """Fit the head on at most `MOST_ROWS` training rows, and store it in the `folder`.

    Args:
        stored: The target. No test row is read.
        parts: The widths of each network's parts, by the key of its features.
        name_files: The class vectors of those networks that have some, by their place in `parts`.
        metric: What the head aims at.
        for_solver: Whether another protocol takes the weighted features, which must then be few.
        folder: The stage's own.
    """
    target, labels = _read_sample(stored)
    _check_scorable(target.trained_on)
    layers = LayerGroups(list(parts.values()))
    names = {}
    for index, file in name_files.items():
        vectors = safetensors.numpy.load(file.read_bytes())["weights"]
        if vectors.shape[1] == layers.parts[index][0]:  # Else a training has replaced the output.
            start = layers.starts[layers.outputs[index]]
            names[index] = np.zeros((len(vectors), target.features.shape[1]), np.float32)
            names[index][:, start : start + vectors.shape[1]] = vectors
    head = fit_head(target, layers, list(names.values()), metric)

    if not head.name_share:
        names = {}
    is_whole = labels == len(target.truth) and not for_solver
    shares = layers.part_shares(head.group_shares)
    if not is_whole:
        shares = layers.narrow(head.group_shares, labels, list(names))
    factors = np.sqrt(shares) / layers.part_spreads(target.features)
    by_column = np.repeat(factors, layers.widths).astype(np.float32)

    def on_weighted(matrix: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(matrix[:, by_column > 0] / by_column[by_column > 0])

    if is_whole:
        weights = on_weighted(head.classifier.weights)
        replace(head.classifier, weights=weights).save(folder / _HEAD_FILE)
    arrays = {f"names.{index}": on_weighted(matrix) for index, matrix in names.items()}
    (folder / _ARRAYS_FILE).write_bytes(safetensors.numpy.save(arrays | {"logits": head.logits}))
    scored = target.of(head.scored)
    assert scored.ids is not None
    losses = log_losses(head.logits, scored.truth) * weigh_rows(scored.truth, metric)
    return CVResult(
        score=scored.score(head.logits, metric),
        ids=scored.ids.tolist(),
        losses=losses.astype(float).round(5).tolist(),
        shares=dict(zip(parts, layers.by_network(shares), strict=True)),
        factors=dict(zip(parts, layers.by_network(factors), strict=True)),
        name_weight=head.name_share,
        labels=labels,
        is_whole=is_whole,
        is_one_shot=head.folds.is_one_shot,
        optimism=head.optimism,
        shortfall=head.folds.shortfall,
    )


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
        device: For the solver of a large target.
    """
    target = stored.read()
    target = replace(target, features=_weigh_columns(target.features, weights))
    train, test = _sort_by_id(target, target.splits != "test"), target.of(target.splits == "test")
    del target
    assert train.ids is not None and train.trained_on is not None
    result, names, out_of_fold = head.result, head.read_names(), head.read_out_of_fold()
    sampled = np.isin(train.ids.astype(str), out_of_fold.ids)
    loss_at_half = None
    if result.is_whole:
        classifier, scored, logits = head.read_classifier(), sampled, out_of_fold.logits
        name_weight, optimism, shortfall = result.name_weight, 0.0, result.shortfall
    else:
        large, loss_at_half = fit_large_head(train, names, metric, device)
        classifier, scored, logits = large.classifier, large.scored, large.logits
        name_weight, optimism, shortfall = large.name_share, result.optimism, large.folds.shortfall
    _check_scorable(train.trained_on[scored])
    logits, scored = logits[~train.trained_on[scored]], scored & ~train.trained_on

    held_out = train.of(scored), logits
    detector = OutOfDistributionDetector.fit(train, ~train.trained_on)
    outcome = calibrate_and_test(
        held_out,
        [held_out if stored.cross_validated else (test, classifier.margins(test.features))],
        metric,
        replace(classifier, detector=detector),
        train.class_sizes(),
        # The held-out logits are then the names' alone, and say nothing of the whole.
        Calibration(1.0) if result.is_one_shot else None,
    )
    details = {"name_weight": name_weight}
    if stored.cross_validated:
        sample = train.of(sampled)
        others = [rival.read_out_of_fold() for rival in rivals]
        optimism += selection_optimism(
            out_of_fold, others, sample.truth, sample.groups, train.task, metric
        )
        optimism *= float(sampled[scored].mean())  # Only the sample's rows guided the choices.
        details["optimism"] = optimism
        row_weights = weigh_rows(train.truth[scored], metric)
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


def _read_sample(stored: StoredTarget) -> tuple[Target, int]:
    """Read at most `MOST_ROWS` training rows, a shard at a time. Count all there are, too."""
    listing = stored.learnt_shards.listing().sort_by("id")
    y_true = truth_of(listing, len(stored.classes), stored.task)
    # With several labels an image, a sample of few strata would leave most classes untested.
    strata = y_true if y_true.ndim == 1 else np.zeros(len(y_true), int)
    ranks = np.random.default_rng(0).permutation(len(strata))
    sample = stored.read_rows(listing["row"].to_numpy()[class_sample(strata, ranks, MOST_ROWS)])
    return _sort_by_id(sample, np.ones(len(sample.truth), bool)), len(listing)


def _sort_by_id(target: Target, mask: np.ndarray) -> Target:
    """Select rows in an order that is the same for every network, as folds and resamples are."""
    assert target.ids is not None
    rows = np.flatnonzero(mask)
    return target.of(rows[np.argsort(target.ids[rows], kind="stable")])


def _weigh_columns(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weighted = features[:, weights > 0]
    weighted *= weights[weights > 0]
    return weighted


def _check_scorable(trained_on: np.ndarray | None) -> None:
    if trained_on is not None and trained_on.all():
        raise InputError(
            "A network was trained on all of a target's training images, so none is left to "
            "weigh and score its classifier. Add images that it has not seen."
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
