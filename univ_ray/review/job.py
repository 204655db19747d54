"""Reviewing a data set, into a table and a page. The user's files are only read."""

from collections import Counter
from dataclasses import replace

import pyarrow as pa

from univ_ray.data.catalogue import Catalogue
from univ_ray.data.feature_files import holds_features
from univ_ray.data.named import locate, short_names
from univ_ray.data.samples import Samples, with_column
from univ_ray.data.tables import to_csv
from univ_ray.data.thumbnails import thumbnails
from univ_ray.errors import InputError
from univ_ray.jobs.comparison import Model, vectors
from univ_ray.jobs.execution import execute
from univ_ray.jobs.models import imported
from univ_ray.jobs.run import output_folder, recording
from univ_ray.jobs.settings import JobSettings
from univ_ray.report.page import write_page
from univ_ray.review.stage import Finding, Review
from univ_ray.runtime.stages import with_needs
from univ_ray.settings import PathText
from univ_ray.terminal import say

_DEFAULT_MODEL = "facebook/dinov2-small@140"
_TITLES = {"label": "doubtful labels", "duplicate": "near duplicates", "outlier": "outliers"}
_SHOWN = 200  # of each kind


class ReviewSettings(JobSettings):
    out: PathText = "runs/review"


def review(path: str, settings: ReviewSettings, model: str | None = None) -> None:
    out = output_folder(settings)
    (name,) = short_names([path])
    has_images = bool(model) or not holds_features(path)
    samples = _read(path, has_images, settings)
    if out.path.startswith(f"{samples.root.path}/") and samples.root.path == locate(path).path:
        raise InputError(f"{out}: it lies inside the data set. Choose another --out.")
    model = model or _DEFAULT_MODEL
    networks = imported(model, settings, samples) if has_images else Model()
    stage = Review(vectors(networks, name, samples, settings))
    with recording("review", settings, stage.key) as tracker:
        execute(with_needs([stage]), settings, tracker)
        findings = stage.result
        rows = [(*finding, name) for finding in findings]
        (out / "findings.csv").replace_with(to_csv([(*Finding._fields, "data"), *rows]).encode())
        counts = Counter(finding.kind for finding in findings)
        summary = ", ".join(
            f"{counts[kind]:,} {title.removesuffix('s' * (counts[kind] == 1))}"
            for kind, title in _TITLES.items()
        )
        headline = f"{name}: {summary}, in {stage.vectors.data.rows():,} images"
        shown = {kind: [one for one in findings if one.kind == kind][:_SHOWN] for kind in _TITLES}
        ids = {one.id for own in shown.values() for one in own}
        ids |= {one.suggested for one in shown["duplicate"]}
        write_page(
            "review/report.html",
            out / "report.html",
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
    say("Delete the rows that you reject, and give a job the rest as corrections=FILE.")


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
