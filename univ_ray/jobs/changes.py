"""Comparing a run with the one before it: on the images that both scored, and in what changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from univ_ray.data.groups import groups_of
from univ_ray.errors import InputError, some
from univ_ray.evaluation.metrics import PER_CLASS
from univ_ray.evaluation.mistakes import SEVERAL
from univ_ray.evaluation.outcome import PREDICTIONS_FILE
from univ_ray.evaluation.paired import compare_answers
from univ_ray.evaluation.stage import Evaluation
from univ_ray.jobs.comparison import Method
from univ_ray.jobs.earlier_runs import RunRecord
from univ_ray.report.findings import Changes, Table
from univ_ray.storage import Location

if TYPE_CHECKING:
    import pandas as pd

_MOST_LISTED = 200  # images, in each table
_PLUMBING = ("out", "cache", "resources", "tracking")  # settings that change no result


def compare_runs(earlier: Location, run: RunRecord, best: Mapping[str, Method]) -> Changes | None:
    """Compare a run with the results kept in `earlier`, on each target that differs between them.

    `best` is the run's best method on each target.
    """
    kept = f"The earlier results and models are kept in {earlier}."
    try:
        before = RunRecord.read(earlier)
        if not (before and before.methods):
            return None
        predictions = pq.read_table((earlier / PREDICTIONS_FILE).open())
    except (OSError, pa.ArrowException, InputError) as error:  # They must not cost the new results.
        return Changes([f"The run before cannot be compared with this one: {error}"], [kept], [])
    verdicts, details = [], []
    tables: list[Table] = []
    for target in (target for target in run.methods if target in before.methods):
        old, new = (_select(record.images, target=target) for record in (before, run))
        pairs = match_images(old, new)
        if not (differences := list(_describe_data(old, new, pairs))):
            continue
        old_method, new_method = before.methods[target], run.methods[target]
        old_answers = _select(predictions, target=target, method=old_method.name)
        evaluation = best[target].evaluations()[target]
        scored = _join_answers(pairs, old_answers, evaluation)
        verdicts.append(f"{target}: {_judge(scored, evaluation)}")
        details.append(f"{target}: {'; '.join(differences)}.")
        if old_method != new_method:
            details.append(
                f"{target}: the model was {old_method.name} ({old_method.about.rstrip('.')}), "
                f"and is now {new_method.name} ({new_method.about.rstrip('.')})."
            )
        tables += _list_images(target, pairs, scored)
    if not verdicts:
        return None
    method = (
        "Both runs are scored against today's labels and without an allowance for their choices, "
        "so these scores can differ from the others. ± is a 95% interval of the paired difference."
    )
    settings = _describe_settings(before.settings, run.settings)
    return Changes(verdicts, [*details, *settings, method, kept], tables)


def match_images(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Pair the rows of two runs by their content, since relabelling a file may move it.

    Among identical files, those that have kept their id are paired first.
    """
    stayed = old.merge(new, on=["id", "content"], suffixes=("_before", ""))
    stayed["id_before"] = stayed["id"]
    gone, come = (
        rows[~rows["id"].isin(stayed["id"])].assign(copy=lambda r: r.groupby("content").cumcount())
        for rows in (old, new)
    )
    moved = gone.merge(come, on=["content", "copy"], suffixes=("_before", ""))
    columns = ["id", "label", "id_before", "label_before"]
    return stayed[columns].merge(moved[columns], how="outer")


def _select(table: pa.Table, **values: str) -> pd.DataFrame:
    for column, value in values.items():
        table = table.filter(pc.field(column) == value).drop_columns(column)
    return table.to_pandas()


def _describe_data(old: pd.DataFrame, new: pd.DataFrame, pairs: pd.DataFrame) -> Iterator[str]:
    counts = {
        "added": len(new) - len(pairs),
        "removed": len(old) - len(pairs),
        "relabelled": int((pairs["label"] != pairs["label_before"]).sum()),
    }
    for change, count in counts.items():
        if count:
            yield f"{count:,} image{'s' if count > 1 else ''} {change}"
    old_classes, new_classes = (
        {name for label in rows["label"].unique() for name in label.split(SEVERAL) if name}
        for rows in (old, new)
    )
    if added := sorted(new_classes - old_classes):
        yield f"new classes: {some(added)}"
    if removed := sorted(old_classes - new_classes):
        yield f"classes that are gone: {some(removed)}"


def _join_answers(
    pairs: pd.DataFrame, old_answers: pd.DataFrame, evaluation: Evaluation
) -> pd.DataFrame:
    """Keep the images that both runs scored, with both answers judged by today's label."""
    columns = ["id", "predicted", "correct"]
    new_answers = pq.read_table(evaluation.predictions.open(), columns=columns).to_pandas()
    table = evaluation.vectors.data.samples.table
    groups = groups_of(table)
    images = table.select(["id"]).to_pandas()
    images["group"] = images.index if groups is None else groups
    scored = pairs.merge(old_answers[columns].add_suffix("_before")).merge(new_answers)
    is_relabelled = scored["label"] != scored["label_before"]
    matches_new_label = scored["predicted_before"] == scored["label"]
    scored["correct_before"] = np.where(is_relabelled, matches_new_label, scored["correct_before"])
    return scored.merge(images)


def _judge(scored: pd.DataFrame, evaluation: Evaluation) -> str:
    if scored.empty:
        return "no image was scored in both runs, so their scores cannot be compared."
    result = evaluation.result
    is_per_class = next(iter(result.scores)) == PER_CLASS
    before, now, margin = compare_answers(
        scored["correct_before"].to_numpy(bool),
        scored["correct"].to_numpy(bool),
        scored["group"].to_numpy(),
        scored["label"].factorize()[0] if is_per_class else None,
        result.cross_validated,
    )
    metric = "mean per class accuracy" if is_per_class else "accuracy"
    if evaluation.vectors.data.samples.task != "single-label":
        metric = "the share with every class right"
    verdict = "a gain" if now > before else "a loss"
    return (
        f"on the {len(scored):,} images that both runs scored, {metric} went from {before:.1f}% "
        f"to {now:.1f}%: {now - before:+.1f} ± {margin:.1f} points, which is "
        f"{verdict if abs(now - before) > margin else 'within the noise'}."
    )


def _list_images(target: str, pairs: pd.DataFrame, scored: pd.DataFrame) -> Iterator[Table]:
    labels = {"id": "image", "label_before": "label before", "label": "label now"}
    answers = {"id": "image", "label": "label", "predicted_before": "before", "predicted": "now"}
    was_right, is_right = scored["correct_before"].astype(bool), scored["correct"].astype(bool)
    for title, rows, header in (
        ("Relabelled", pairs[pairs["label"] != pairs["label_before"]], labels),
        ("Wrong before and right now", scored[~was_right & is_right], answers),
        ("Right before and wrong now", scored[was_right & ~is_right], answers),
    ):
        if len(rows):
            cut = f", of which the first {_MOST_LISTED} follow" if len(rows) > _MOST_LISTED else ""
            shown = rows[list(header)].head(_MOST_LISTED).to_numpy().tolist()
            yield Table(list(header.values()), shown, f"{title} in {target}: {len(rows):,}{cut}")


def _describe_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name, value in new.items():
        if name in old and old[name] != value and name.partition(".")[0] not in _PLUMBING:
            yield f"The setting {name} was {_show(old[name])}, and is now {_show(value)}."


def _show(value: Any) -> str:
    if value is None or value == []:
        return "unset"
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
