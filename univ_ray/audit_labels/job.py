"""The `review` command: it writes a data set's likely faults to findings.csv and report.html."""

from collections import Counter
from dataclasses import replace

import pandas as pd
import pyarrow as pa

from univ_ray.audit_labels.stage import Finding, Review
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.feature_files import holds_features
from univ_ray.data.named import short_names
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.tables import to_csv
from univ_ray.data.thumbnails import thumbnails
from univ_ray.errors import InputError
from univ_ray.jobs.comparison import Model, vectors
from univ_ray.jobs.execution import execute
from univ_ray.jobs.models import import_model
from univ_ray.jobs.output_folder import check_output, open_output, output_folder
from univ_ray.jobs.run import recording
from univ_ray.jobs.settings import JobSettings
from univ_ray.report.page import write_page
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.settings import Listed, PathText
from univ_ray.terminal import say

_DEFAULT_MODEL = "facebook/dinov2-small@140"
_TITLES = {"label": "doubtful labels", "duplicate": "near duplicates", "outlier": "outliers"}
_COLUMNS = (*Finding._fields, "data", "accept")
_SHOWN = 200  # of each kind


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
    with recording("review", settings, stage.key) as tracker:
        execute(in_dependency_order([stage]), settings, tracker)
        findings = stage.result
        rows = [(*finding, name, "") for finding in findings]
        counts = Counter(finding.kind for finding in findings)
        summary = ", ".join(
            f"{counts[kind]:,} {title.removesuffix('s') if counts[kind] == 1 else title}"
            for kind, title in _TITLES.items()
        )
        headline = f"{name}: {summary}, in {stage.vectors.data.rows():,} images"
        shown = {kind: [f for f in findings if f.kind == kind][:_SHOWN] for kind in _TITLES}
        ids = {finding.id for of_kind in shown.values() for finding in of_kind}
        ids |= {finding.suggested for finding in shown["duplicate"]}
        with open_output(settings).writing() as scratch:
            (scratch / "findings.csv").write_bytes(to_csv([_COLUMNS, *rows]).encode())
            write_page(
                "audit_labels/report.html",
                scratch / "report.html",
                job="review",
                headline=headline,
                model=model if has_images else "the given features",
                titles=_TITLES,
                shown=shown,
                counts=counts,
                thumbnails=thumbnails(samples, ids) if has_images else {},
            )
    say(f"{headline}.", "bold")
    say(f"Report    {out / 'report.html'}")
    say(f"Findings  {out / 'findings.csv'}")
    say("Write yes under `accept` where you agree, and give a job the file as corrections=FILE.")
    return pd.DataFrame(rows, columns=_COLUMNS)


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
