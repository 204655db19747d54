"""What the output folder around a saved model records of it, and of the job's other models."""

import csv
import io
from dataclasses import dataclass

from univ_ray.data.tables import read_text, unescape_cell
from univ_ray.jobs.saved_models import model_folder
from univ_ray.models.recommended import SUMMARY_FILE
from univ_ray.storage import Location

_SCORES_FILE = "intervals.csv"


@dataclass(frozen=True)
class Score:
    """A classifier's score in percent, with the ends of its 95% interval."""

    metric: str
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        metric = self.metric.replace("_", " ")
        return f"{metric} {self.value:.1f}% (95% interval {self.low:.1f} to {self.high:.1f})"


def read_scores(model: Location, target: str) -> dict[Location, Score]:
    """Return the scores of all models of the job that saved this one, by their folders."""
    if not (out := _find_output(model)):
        return {}
    return {
        out / model_folder(unescape_cell(row["method"])): Score(
            row["metric"], *(float(row[name] or "nan") for name in ("score", "low", "high"))
        )
        for row in csv.DictReader(io.StringIO(read_text(out / _SCORES_FILE)))
        if unescape_cell(row["target"]) == target
    }


def count_labels(model: Location, target: str) -> int | None:
    """Return how many labels a fit's classifiers learnt from."""
    out = _find_output(model)
    summary = (out and (out / SUMMARY_FILE).read_json()) or {}
    return summary.get("targets", {}).get(target, {}).get("labels")


def _find_output(model: Location) -> Location | None:
    """Find the OUT of OUT/models/METHOD, where a method's name may hold slashes."""
    folder = model
    for _ in range(model.path.count("/")):
        folder = folder.parent
        if folder.name == "models" and (folder.parent / _SCORES_FILE).exists():
            return folder.parent
    return None
