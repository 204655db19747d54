"""A job's output folder: where it may lie, and what in it a job may replace."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel

from univ_ray.errors import InputError
from univ_ray.jobs.comparison import Method, stage_store
from univ_ray.jobs.earlier_runs import EARLIER_FOLDER, RUN_FILE
from univ_ray.jobs.outputs import Inputs, Output, Record, lies_within
from univ_ray.jobs.saved_models import check_classifiers, damaged_weights, model_files
from univ_ray.jobs.settings import JobSettings
from univ_ray.migrate import adopt_output
from univ_ray.settings import PathText
from univ_ray.storage import Location

# These lists let a job refuse before it starts. A file that they miss is still safe: every file is
# checked again when it is written.
JOB_FILES = (
    *("report.html", "scores.csv", "intervals.csv", "seeds.csv", "universality.csv"),
    *("classes.csv", "skipped.csv", "predictions.parquet", "splits.parquet", RUN_FILE),
)
_FILES_BY_JOB = {
    "analyze": (*JOB_FILES, "filters.csv", "discriminability.csv"),
    "fit": (*JOB_FILES, "candidates.csv", "progress.csv", "summary.json"),
    "namrank": (*JOB_FILES, "recalls.csv"),
    "review": ("report.html", "findings.csv"),
    "semantic": (*JOB_FILES, "matches.csv", "storage.csv", "retrieval.csv"),
    "tune": (*JOB_FILES, "trials.csv", "best.yaml"),
}
_SUBFOLDERS = ("models", "mlartifacts", "journal", "trials", EARLIER_FOLDER)
_DATA_SETTINGS = {"source", "sources", "extra", "targets", "unlabelled", "data"}


def output_folder(settings: JobSettings) -> Location:
    """Return `--out`, after checking that neither it nor the stage store overlaps with the data."""
    out, store = Location.of(settings.out), stage_store(settings)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: this is a file, and --out must be a folder.")
    inputs = _inputs_of(settings)
    inputs.check_outside_data(out, "--out")
    written = {out / name: "--out" for name in _SUBFOLDERS}
    written[store] = "cache=" if settings.cache else "--out"
    for folder, option in written.items():
        inputs.check_outside_data(folder, option)
        for data in inputs.data_folders:
            if lies_within(data, folder):
                raise InputError(
                    f"{data}: this data lies in {folder}, where the job writes. "
                    f"Move it, or choose another {option}."
                )
    return out


def open_output(settings: JobSettings) -> Output:
    """Open the output folder, to check or to write its files."""
    output = Output(Location.of(settings.out), _inputs_of(settings))
    if not output.record_file.exists():
        output.record = Record(**adopt_output(output.folder, stage_store(settings)))
    return output


def check_output(job: str, settings: JobSettings, methods: Sequence[Method] = ()) -> None:
    """Refuse a job that would replace a file or a classifier that it must not."""
    output = open_output(settings)
    output.check(_FILES_BY_JOB.get(job, JOB_FILES))
    for method in methods:
        damaged = damaged_weights(output, method.name)
        output.check(name for name in model_files(output, method.name) if name not in damaged)
        check_classifiers(output, method)


def _inputs_of(settings: JobSettings) -> Inputs:
    paths = [(name, path) for name, path in _paths_in(settings) if name not in ("out", "cache")]
    data = [path for name, path in paths if name in _DATA_SETTINGS]
    return Inputs(data, [path for name, path in paths if name not in _DATA_SETTINGS])


def _paths_in(section: BaseModel) -> Iterator[tuple[str, str]]:
    """Yield the name and each value of every setting that takes paths, in subsections too."""
    annotations = get_type_hints(type(section), include_extras=True)
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from _paths_in(value)
        elif value and _takes_paths(annotations[name]):
            yield from ((name, path) for path in ([value] if isinstance(value, str) else value))


def _takes_paths(annotation: Any) -> bool:
    return annotation == PathText or any(map(_takes_paths, get_args(annotation)))
