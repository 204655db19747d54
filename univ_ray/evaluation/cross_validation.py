"""Cross-validating a candidate's stacked head on a stored target. No stages here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
from scipy.special import expit, softmax

from univ_ray.data.draws import class_sample
from univ_ray.data.shards import Shards
from univ_ray.errors import InputError
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.estimate import OutOfFold
from univ_ray.evaluation.folds import count_usual_groups, draw_folds
from univ_ray.evaluation.head import MOST_ROWS, Head, fit_head, weigh_rows
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.stacking import log_losses
from univ_ray.evaluation.target import StoredTarget, Target
from univ_ray.evaluation.teaching import FOLDS, Answers, Lesson
from univ_ray.evaluation.validation import (
    assign_strata,
    draw_validation,
    take_of_each_class,
)
from univ_ray.evaluation.vectors import CVResult
from univ_ray.storage import Location

_HEAD_FILE = "head.safetensors"
_ARRAYS_FILE = "out-of-fold.safetensors"
# A candidate with more than `MOST_ROWS` labels is scored on a sample, and learns from a larger one.
_SCORED_ROWS, _FOLDS = 5000, 3
SAMPLE_ROWS, SAMPLE_ROWS_A_CLASS = 15_000, 40
_KERNEL_ROWS_A_CLASS = 10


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


@dataclass(frozen=True)
class _Trial:
    """What a sample of a target's rows says of a candidate."""

    scored: Target  # sorted by id
    logits: np.ndarray  # of those rows, out of fold
    shares: np.ndarray  # of each part
    factors: np.ndarray  # of each part
    name_share: float
    optimism: float
    shortfall: float
    is_one_shot: bool = False
    classifier: Classifier | None = None  # of the plain features, if it learnt from all rows


def cross_validate(
    stored: StoredTarget,
    parts: Mapping[str, Sequence[int]],
    name_files: Mapping[int, Location],
    metric: str,
    for_solver: bool,
    folder: Location,
    taught: tuple[Shards, Location] | None = None,
) -> CVResult:
    """Fit the head on a target's training rows, or on a sample, and store it in the `folder`.

    Args:
        stored: The target. No test row is read.
        parts: The widths of each network's parts, by the key of its features.
        name_files: The class vectors of those networks that have some, by their place in `parts`.
        metric: What the head aims at.
        for_solver: Whether another protocol takes the weighted features, which must then be few.
        folder: The stage's own.
        taught: The features of unlabelled images, and the file of a teacher's answers on them.
    """
    layers = LayerGroups(list(parts.values()))
    names = _read_names(name_files, layers)
    listing = stored.listing
    labels = len(listing.truth)
    if labels > MOST_ROWS and count_usual_groups(assign_strata(listing.truth), listing.groups) > 1:
        trial = _try_on_every_class(stored, layers, names, metric)
    else:
        lesson = Lesson(taught[0].read_all()[1], Answers.load(taught[1])) if taught else None
        trial = _try_with_kernels(stored, layers, names, metric, for_solver, lesson)

    by_column = _by_column(trial.factors, layers)
    if trial.classifier:
        weights = _on_weighted(trial.classifier.weights, by_column)
        replace(trial.classifier, weights=weights).save(folder / _HEAD_FILE)
    arrays = {"logits": trial.logits}
    if trial.name_share:
        arrays |= {f"names.{i}": _on_weighted(matrix, by_column) for i, matrix in names.items()}
    (folder / _ARRAYS_FILE).write_bytes(safetensors.numpy.save(arrays))
    scored = trial.scored
    assert scored.ids is not None
    losses = log_losses(trial.logits, scored.truth) * weigh_rows(scored.truth, metric)
    return CVResult(
        score=scored.score(trial.logits, metric),
        ids=scored.ids.tolist(),
        losses=losses.astype(float).round(5).tolist(),
        shares=dict(zip(parts, layers.by_network(trial.shares), strict=True)),
        factors=dict(zip(parts, layers.by_network(trial.factors), strict=True)),
        name_weight=trial.name_share,
        labels=labels,
        is_whole=trial.classifier is not None,
        is_one_shot=trial.is_one_shot,
        optimism=trial.optimism,
        shortfall=trial.shortfall,
    )


def answer_unlabelled(
    stored: StoredTarget,
    parts: Mapping[str, Sequence[int]],
    name_files: Mapping[int, Location],
    metric: str,
    unlabelled: Shards,
    file: Location,
) -> None:
    """Write a teacher's `Answers`. The first arguments are those of `cross_validate`."""
    layers = LayerGroups(list(parts.values()))
    names = list(_read_names(name_files, layers).values())
    target = sort_by_id(stored.read_rows(np.ones(len(stored.listing.truth), bool)))
    fold_of_row = np.argmax(draw_folds(target.truth, target.groups).masks, axis=0) % FOLDS
    features, probabilities = unlabelled.read_all()[1], []
    for fold in range(fold_of_row.max() + 2):  # No row is in the last one.
        rows = target.of(fold_of_row != fold)
        if rows.groups is not None and len(np.unique(rows.groups)) < 2:
            rows = replace(rows, groups=None)  # They serve only to weigh the head's members.
        logits = fit_head(rows, layers, names, metric, cross_fit=False).classifier.margins(features)
        probabilities.append(expit(logits) if target.truth.ndim == 2 else softmax(logits, axis=1))
    Answers(fold_of_row, np.stack(probabilities)).save(file)


def _read_names(files: Mapping[int, Location], layers: LayerGroups) -> dict[int, np.ndarray]:
    """Read each network's class vectors, as a matrix for all the features."""
    names = {}
    for index, file in files.items():
        vectors = safetensors.numpy.load(file.read_bytes())["weights"]
        if vectors.shape[1] == layers.parts[index][0]:  # Else a training has replaced the output.
            start = layers.starts[layers.outputs[index]]
            names[index] = np.zeros((len(vectors), layers.starts[-1]), np.float32)
            names[index][:, start : start + vectors.shape[1]] = vectors
    return names


def _try_with_kernels(
    stored: StoredTarget,
    layers: LayerGroups,
    names: Mapping[int, np.ndarray],
    metric: str,
    for_solver: bool,
    lesson: Lesson | None,
) -> _Trial:
    """Fit the kernel head on every row or, where most classes have one image, on a sample."""
    y_true = stored.listing.truth
    strata = y_true if y_true.ndim == 1 else np.zeros(len(y_true), int)
    sampled = class_sample(strata, np.arange(len(strata)), MOST_ROWS)
    target = sort_by_id(stored.read_rows(sampled))
    check_scorable(target.trained_on)
    head = fit_head(target, layers, list(names.values()), metric, lesson=lesson)
    is_whole = sampled.all() and not for_solver
    shares = layers.part_shares(head.group_shares)
    if not is_whole:
        shares = layers.narrow(head.group_shares, len(y_true), [*names] if head.name_share else [])
    return _Trial(
        target.of(head.scored),
        head.logits,
        shares,
        np.sqrt(shares) / layers.part_spreads(target.features),
        head.name_share,
        head.optimism,
        head.folds.shortfall,
        head.folds.is_one_shot,
        head.classifier if is_whole else None,
    )


def _try_on_every_class(
    stored: StoredTarget, layers: LayerGroups, names: Mapping[int, np.ndarray], metric: str
) -> _Trial:
    """Weigh the layers with kernels, and then score the head in closed form on a larger sample."""
    from univ_ray.evaluation.large_head import StreamedHead

    listing = stored.listing
    assert listing.trained_on is not None
    validation = draw_validation(
        listing.truth, listing.splits, listing.groups, _SCORED_ROWS, _FOLDS
    )
    check_scorable(listing.trained_on[validation.scored])
    strata = assign_strata(listing.truth)
    scored_first = np.argsort(~validation.scored, kind="stable")
    sampled = take_of_each_class(strata, scored_first, SAMPLE_ROWS, SAMPLE_ROWS_A_CLASS)
    sampled |= validation.scored
    for fold in validation.folds:  # The rest of its groups may have filled the sample.
        sampled |= take_of_each_class(strata, np.flatnonzero(~fold), 0, _KERNEL_ROWS_A_CLASS)

    group_shares, spreads, optimism = np.ones(1), None, 0.0
    if len(layers.groups) > 1:
        heads: list[Head] = []
        all_spreads = []
        for rows in _sample_for_kernels(listing, validation.scored):
            block = stored.read_rows(rows)
            heads.append(fit_head(block, layers, [*names.values()], metric, cross_fit=not heads))
            all_spreads.append(layers.part_spreads(block.features))
        group_shares = np.mean([head.group_shares for head in heads], axis=0)
        spreads, optimism = np.mean(all_spreads, axis=0), heads[0].optimism / len(heads)
        optimism *= min(1, len(heads) * MOST_ROWS / validation.scored.sum())
    shares = layers.narrow(group_shares, len(strata), list(names))
    if spreads is None:
        spreads = layers.part_spreads(stored.read_rows(validation.scored).features)
    factors = np.sqrt(shares) / spreads

    by_column = _by_column(factors, layers)
    weighted_names = [_on_weighted(matrix, by_column) for matrix in names.values()]
    target = stored.read_rows(sampled, by_column)
    head = StreamedHead(target, validation.of(sampled), weighted_names, metric)
    logits, name_share = head.cross_validate()
    assert head.held.ids is not None
    order = np.argsort(head.held.ids, kind="stable")
    scored = head.held.of(order)
    return _Trial(
        scored, logits[order], shares, factors, name_share, optimism, validation.shortfall
    )


def _sample_for_kernels(listing: Target, preferred: np.ndarray) -> Iterator[np.ndarray]:
    """Yield masks of at most `MOST_ROWS` rows. Each class has its rows in one of them."""
    assert listing.trained_on is not None
    strata = assign_strata(listing.truth)
    classes = np.unique(strata)
    blocks = count_kernel_samples(len(classes)) if listing.truth.ndim == 1 else 1
    order = np.lexsort((~preferred, listing.trained_on))
    for block in range(blocks):
        chosen = classes[block::blocks]
        per_class = min(_KERNEL_ROWS_A_CLASS, MOST_ROWS // len(chosen))
        within = order[np.isin(strata[order], chosen)]
        rows = take_of_each_class(strata, within, MOST_ROWS, per_class)
        if not listing.trained_on[rows].all():
            yield rows


def count_kernel_samples(classes: int) -> int:
    """Count the samples on which a large target's layers are weighed."""
    return -(-classes * _KERNEL_ROWS_A_CLASS // MOST_ROWS)


def _by_column(factors: np.ndarray, layers: LayerGroups) -> np.ndarray:
    return np.repeat(factors, layers.widths).astype(np.float32)


def _on_weighted(matrix: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Convert a matrix for plain features to one for those that `weigh_columns` gives."""
    return np.ascontiguousarray(matrix[:, factors > 0] / factors[factors > 0])


def sort_by_id(target: Target) -> Target:
    """Put the rows in an order that is the same for every network, as folds and resamples are."""
    assert target.ids is not None
    return target.of(np.argsort(target.ids, kind="stable"))


def check_scorable(trained_on: np.ndarray | None) -> None:
    """Refuse to score rows on all of which a network was trained."""
    if trained_on is not None and trained_on.all():
        raise InputError(
            "A network was trained on all of a target's training images, so none is left to "
            "weigh and score its classifier. Add images that it has not seen."
        )
