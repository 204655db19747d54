"""The `review` command: it writes a data set's likely faults to findings.csv and report.html."""

import itertools
import json
import shlex
from dataclasses import replace

import pandas as pd
import pyarrow as pa

from univ_ray.audit_labels.page import (
    COLUMNS,
    TITLES,
    count_expected_errors,
    describe_expectation,
    describe_findings,
    write_review_page,
)
from univ_ray.audit_labels.stage import Review
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.feature_files import holds_features
from univ_ray.data.named import short_names
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError
from univ_ray.jobs.comparison import Model, vectors
from univ_ray.jobs.execution import execute
from univ_ray.jobs.models import import_model
from univ_ray.jobs.output_folder import check_output, open_output, output_folder
from univ_ray.jobs.run import recording
from univ_ray.jobs.settings import JobSettings
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.settings import Listed, PathText
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.tracking.datasets import DataSet

_DEFAULT_MODEL = "facebook/dinov2-small@140"


class ReviewSettings(JobSettings):
    out: PathText = "runs/review"


class _WithInputs(ReviewSettings):
    """The settings with the command's other arguments, so that no output replaces those."""

    data: PathText
    models: Listed[PathText]


def review(path: str, settings: ReviewSettings, model: str | None = None) -> pd.DataFrame:
    """Look for wrong labels, duplicates and outliers, and return the rows of findings.csv."""
    settings = _WithInputs.model_construct(
        **dict(settings), data=path, models=[model] if model else []
    )
    out = output_folder(settings)
    check_output("review", settings)
    (name,) = short_names([path])
    has_images = bool(model) or not holds_features(path)
    samples = _read(path, has_images, settings)
    model = model or _DEFAULT_MODEL
    networks = import_model(model, settings, samples) if has_images else Model()
    stage = Review(vectors(networks, name, samples, settings))
    data_sets = [DataSet(name, "target", samples)]
    with recording("review", settings, stage.key, data_sets=data_sets) as tracker:
        execute(in_dependency_order([stage]), settings, tracker)
        findings = stage.result
        rows = [(*finding, name, "") for finding in findings]
        headline = describe_findings(name, findings, stage.vectors.data.rows())
        corrections_file = _name_corrections_file(out, settings.corrections)
        command = _suggest_command(path, has_images, [*settings.corrections, corrections_file.uri])
        with open_output(settings).writing() as scratch:
            (scratch / "findings.csv").write_bytes(to_csv([COLUMNS, *rows]).encode())
            write_review_page(
                scratch / "report.html",
                name,
                samples,
                findings,
                headline=headline,
                model=model if has_images else None,
                corrections_file=corrections_file,
                command=command,
            )
        summary = f"{headline}. {describe_expectation(findings)}".strip()
        metrics = {f"{kind}_findings": sum(f.kind == kind for f in findings) for kind in TITLES}
        errors = {"images": len(samples), "expected_label_errors": count_expected_errors(findings)}
        tracker.log_summary(summary, metrics | errors, [out / "report.html", out / "findings.csv"])
    say(summary, "bold")
    say(f"Report    {out / 'report.html'}")
    say(f"Findings  {out / 'findings.csv'}")
    say(f"MLflow    {tracker.how_to_open}")
    if findings:
        say(f"Decide on each finding in the report, and save its download as {corrections_file}.")
        say(f"Next      {command}")
    return pd.DataFrame(rows, columns=COLUMNS)


def _name_corrections_file(out: Location, given: list[str]) -> Location:
    """Choose where the user is told to save the page's download: not over earlier corrections."""
    taken = set(map(Location.of, given))
    names = (f"corrections-{n}.csv" if n > 1 else "corrections.csv" for n in itertools.count(1))
    return next(out / name for name in names if out / name not in taken)


def _suggest_command(path: str, has_images: bool, corrections: list[str]) -> str:
    """Return the command that fits a classifier to the corrected data."""
    job = ["fit", path] if has_images else ["linear", "--target", path]
    is_plain = len(corrections) == 1 and shlex.quote(corrections[0]) == corrections[0]
    files = corrections[0] if is_plain else json.dumps(corrections, ensure_ascii=False)
    return shlex.join(["univ-ray", *job, f"corrections={files}"])


def _read(path: str, has_images: bool, settings: ReviewSettings) -> Samples:
    """Read all the images as one split."""
    catalogue = Catalogue(settings=settings)
    samples = catalogue.read(catalogue.listing(path, has_images), has_images)
    catalogue.check()
    catalogue.announce()
    if len(samples.classes) < 2 or len(samples) < 4:
        raise InputError(f"{samples.root}: a review needs two classes, and several images of each.")
    table = with_column(samples.table, "split", pa.repeat("train", len(samples)))
    return replace(samples, table=table)
