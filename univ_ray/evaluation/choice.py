"""Rating features, and weighing their parts, by cross-validation on a target's training data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.data.draws import class_sample
from univ_ray.data.samples import Task, truth_of
from univ_ray.data.shards import Shards
from univ_ray.evaluation.stage import Vectors
from univ_ray.evaluation.target import Choice
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage

MOST_ROWS = 1500  # The time grows with their cube.


class PartChoice(Stage[Choice]):
    """Weighs the parts of a target's vectors, and rates the result. It reads no test image."""

    kind = "choice"
    uses_gpu = True

    def __init__(self, method: str, vectors: Vectors, seen: Sequence[bool] | None = None) -> None:
        """`seen` tells for each network whether it trained on this target's training split.

        If it is given, the rating and those networks' weight rest on the validation split.
        """
        data = vectors.data
        inputs = {**vectors.inputs, "seen": seen}
        cost = len(data.samples) * len(vectors.needs)
        super().__init__(data.store, f"{method} on {data.label}", inputs, vectors.needs, cost)
        self.vectors = vectors
        self.seen = seen

    @property
    def chosen(self) -> Vectors:
        return replace(self.vectors, choice=self)

    def run(self, plan: Plan) -> Choice:
        vectors = self.vectors
        samples = vectors.data.samples
        parts = {stage.key: list(stage.parts) for stage in vectors.features}
        target = vectors.for_scoring().of("train", "val"), len(samples.classes), samples.task
        how = vectors.data.groups, parts, self.seen, plan.device
        return run_remotely(plan, _choose, *target, *how)


def _sample(shards: Shards, classes: int, task: Task) -> tuple[pa.Table, np.ndarray]:
    """Read at most `MOST_ROWS` rows, a shard at a time."""
    listing = shards.listing()
    truth = truth_of(listing, classes, task)
    strata = truth.argmax(1) if truth.ndim == 2 else truth
    ranks = np.random.default_rng(0).permutation(len(strata))
    wanted = listing["row"].to_numpy()[class_sample(strata, ranks, MOST_ROWS)]
    tables, arrays = [], []
    for rows, features in map(shards.read, shards.pieces):
        kept = np.isin(rows["row"].to_numpy(), wanted)
        tables.append(rows.filter(kept))
        arrays.append(features[kept])
    return pa.concat_tables(tables), np.concatenate(arrays)


def _choose(
    shards: Shards,
    classes: int,
    task: Task,
    groups: np.ndarray | None,
    parts: dict[str, list[int]],
    seen: Sequence[bool] | None,
    device: str,
) -> Choice:
    import torch

    from univ_ray.linear.ridge import Judge, kernel_of

    rows, features = _sample(shards, classes, task)
    own_groups = None if groups is None else groups[rows["row"].to_numpy()]
    judge = Judge(truth_of(rows, classes, task), classes, own_groups, device)
    every = np.ones(len(rows), bool)
    held = rows["split"].to_numpy() == "val"
    judged = held if seen is not None and held.any() else every

    counts = [len(widths) for widths in parts.values()]
    widths = [width for own in parts.values() for width in own]
    blocks = torch.as_tensor(features, device=device).split(widths, 1)
    kernels, scales = zip(*map(kernel_of, blocks), strict=True)
    # A network's own features start with as much weight as all its inner layers together.
    start = np.concatenate([[1, *[1 / (count - 1 or 1)] * (count - 1)] for count in counts])
    trained = np.repeat(seen or [False] * len(counts), counts)

    def blend(weights: np.ndarray) -> torch.Tensor:
        terms = (float(w) * kernel for w, kernel in zip(weights, kernels, strict=True) if w)
        return sum(terms, torch.zeros_like(kernels[0]))

    shares = np.zeros(len(kernels))
    if (free := np.flatnonzero(~trained)).size:
        shares[free] = judge.weigh([kernels[index] for index in free], start[free], every)
    if (tuned := np.flatnonzero(trained)).size:
        rivals = [blend(shares)] * bool(free.size) + [kernels[index] for index in tuned]
        weights = judge.weigh(rivals, np.ones(len(rivals)), judged)
        shares *= weights[0]
        shares[tuned] = weights[-len(tuned) :]
    found = judge.judge(blend(shares), judged)

    def by_network(values: np.ndarray) -> dict[str, list[float]]:
        runs = np.split(values, np.cumsum(counts[:-1]))
        return {key: run.tolist() for key, run in zip(parts, runs, strict=True)}

    return Choice(
        shares=by_network(shares),
        factors=by_network(np.sqrt(shares) / scales),
        # As in Akaike's final prediction error: each weight was fitted to these rows.
        losses=(found.losses * (1 + (np.count_nonzero(shares) - 1) / len(rows))).round(5).tolist(),
        score=found.score,
    )
