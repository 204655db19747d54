"""A run's data sets, as MLflow's inputs and in the run's name."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import pyarrow.compute as pc

from univ_ray.data.samples import Samples
from univ_ray.storage import digest

_CONTEXTS = {"source": "training", "target": "evaluation"}  # MLflow's usual words
_NAMED_DATA_SETS = 3  # of each role, in a run's name


class DataSet(NamedTuple):
    name: str
    role: Literal["source", "target"]  # Networks train on a source, and are scored on a target.
    samples: Samples

    @property
    def digest(self) -> str:
        """A hash that changes with an image, a label or a split, and not when the folder moves."""
        return self.samples.fingerprint[:16]


def as_inputs(data_sets: Sequence[DataSet]) -> list[Any]:
    """Describe each data set as an MLflow `DatasetInput`. No image or label is sent."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    inputs = {}
    for data in data_sets:
        samples = data.samples
        profile = {"num_rows": len(samples), "classes": len(samples.classes)}
        for split in pc.value_counts(samples.table["split"]).to_pylist():
            profile[split["values"]] = split["counts"]
        dataset = Dataset(
            data.name,
            data.digest,
            source_type=samples.root.scheme.removesuffix("://") or "local",
            source=json.dumps({"uri": str(samples.root)}),
            profile=json.dumps(profile),
        )
        context = InputTag("mlflow.data.context", _CONTEXTS[data.role])
        inputs[data.name, data.digest] = DatasetInput(dataset, [context])
    return list(inputs.values())


def name_run(job: str, data_sets: Sequence[DataSet], folder: str) -> str:
    """Name a job's run by its data and its output folder: `fit birds #3f9a1c (second-try)`."""
    if not data_sets:
        return f"{job} {folder}"
    targets = _list_names([data.name for data in data_sets if data.role == "target"])
    sources = _list_names([data.name for data in data_sets if data.role == "source"])
    digests = sorted({data.digest for data in data_sets})
    version = digests[0] if len(digests) == 1 else digest(digests)
    words = [job, targets, sources and f"from {sources}", f"#{version[:6]}"]
    if folder != targets:
        words.append(f"({folder})")
    return " ".join(filter(None, words))


def _list_names(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    others = len(distinct) - _NAMED_DATA_SETS
    return ", ".join(distinct[:_NAMED_DATA_SETS]) + (f" and {others} more" if others > 0 else "")
