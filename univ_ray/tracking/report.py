"""report.html: one file that needs nothing else to be read."""

from __future__ import annotations

import base64
from pathlib import Path

import jinja2

from univ_ray.tracking.findings import (
    AGGREGATE_TITLES,
    Findings,
    aggregate_text,
    duration,
    versions,
)
from univ_ray.tracking.plots import plots

_PROTOCOLS = {
    "svm": "one-vs-rest linear SVMs on frozen features",
    "logistic": "logistic regression on frozen features",
    "knn": "weighted nearest neighbours among frozen features",
    "kshot": "linear SVMs on a few examples of each class, averaged over repeated draws",
    "retrieval": "cosine retrieval, with each test image as a query",
}


def write_report(findings: Findings, file: Path) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("univ_ray.tracking", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "thousands": "{:,}".format}
    page = environment.get_template("report.html").render(
        findings=findings,
        table=findings.table,
        aggregates=findings.table.universality(),
        titles=AGGREGATE_TITLES,
        aggregate_text=aggregate_text,
        protocol=_PROTOCOLS[findings.protocol],
        plots={name: base64.b64encode(svg).decode() for name, svg in plots(findings).items()},
        versions=versions(),
    )
    file.write_text(page, "utf-8")
    return file
