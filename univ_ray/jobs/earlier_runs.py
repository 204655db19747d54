"""Recording a run's images and labels, and keeping its results when a later run has others."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from univ_ray.data.samples import Samples
from univ_ray.errors import check_format
from univ_ray.evaluation.mistakes import SEVERAL
from univ_ray.jobs.comparison import Method
from univ_ray.jobs.outputs import Output
from univ_ray.storage import Location

RUN_FILE = "run.parquet"
EARLIER_FOLDER = "earlier"
RUN_FORMAT = 1
_METADATA_KEY = b"univ_ray.run"
_SCHEMA = pa.schema(
    {"target": pa.string(), "id": pa.string(), "content": pa.uint64(), "label": pa.string()}
)


@dataclass(frozen=True)
class BestMethod:
    """The method that stands for a run on one target."""

    name: str
    about: str


@dataclass(frozen=True)
class RunRecord:
    """What a later run needs, beside predictions.parquet, to compare itself with this one."""

    images: pa.Table  # each target's images: their ids, the hashes of their files, and their labels
    methods: dict[str, BestMethod]  # by target
    settings: dict[str, Any]

    def write(self, folder: Location) -> None:
        methods = {target: asdict(method) for target, method in self.methods.items()}
        fields = {"format": RUN_FORMAT, "methods": methods, "settings": self.settings}
        table = self.images.replace_schema_metadata({_METADATA_KEY: json.dumps(fields)})
        pq.write_table(table, (folder / RUN_FILE).path, filesystem=folder.fs)

    @classmethod
    def read(cls, folder: Location) -> "RunRecord | None":
        """Read an output folder's record, if it has one."""
        if not (file := folder / RUN_FILE).exists():
            return None
        table = pq.read_table(file.open())
        fields = json.loads(table.schema.metadata[_METADATA_KEY])
        check_format(fields["format"], RUN_FORMAT, file)
        methods = {target: BestMethod(**method) for target, method in fields["methods"].items()}
        return cls(table.replace_schema_metadata(), methods, fields["settings"])


def record_run(best: Mapping[str, Method], settings: Mapping[str, Any]) -> RunRecord:
    """Describe a finished run, from its best method on each target."""
    targets = {name: m.evaluations()[name].vectors.data.samples for name, m in best.items()}
    methods = {target: BestMethod(method.name, method.about) for target, method in best.items()}
    # In the form in which they are read back, so that equal settings compare as equal.
    return RunRecord(_list_images(targets), methods, json.loads(json.dumps(settings, default=str)))


def _list_images(targets: Mapping[str, Samples]) -> pa.Table:
    """Tabulate the targets' images, with their labels written as in predictions.parquet."""
    tables = [_SCHEMA.empty_table()]
    for target, samples in sorted(targets.items()):
        indices = samples.table["labels"].combine_chunks()
        names = pa.array(samples.classes, pa.string()).take(indices.values)
        labels = pc.binary_join(pa.ListArray.from_arrays(indices.offsets, names), SEVERAL)
        columns = [pa.repeat(target, len(samples)), samples.table["id"], samples.table["content"]]
        tables.append(pa.table([*columns, labels], schema=_SCHEMA).sort_by("id"))
    return pa.concat_tables(tables)


def keep_earlier_results(output: Output, images: pa.Table) -> Location | None:
    """Copy the folder's results to `earlier/N`, unless they are of these very images and labels.

    Return the latest such folder, if there is one. Nothing in it is ever replaced.
    """
    out, parent = output.folder, output.folder / EARLIER_FOLDER
    numbers = [int(info.base_name) for info in parent.entries() if info.base_name.isdecimal()]
    folders = (parent / str(number) for number in sorted(numbers, reverse=True))
    latest = next((folder for folder in folders if (folder / "report.html").exists()), None)
    if "scores.csv" not in output.record.files:
        return latest
    if record := RunRecord.read(out):
        # A job that failed after it had kept these results need not keep them again.
        is_kept = latest and _are_equal(out / RUN_FILE, latest / RUN_FILE)
        if is_kept or record.images.equals(images):
            return latest
    kept = parent / str(max(numbers, default=0) + 1)
    # The report comes last, and so marks a copy that is whole.
    for name in sorted(output.record.files, key=lambda name: name == "report.html"):
        if (out / name).exists():
            (out / name).share_with(kept / name)
    return kept


def _are_equal(file: Location, other: Location) -> bool:
    return other.exists() and file.read_bytes() == other.read_bytes()
