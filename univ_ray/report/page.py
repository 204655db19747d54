"""report.html: one file that needs nothing else to be read."""

import base64

import jinja2

from univ_ray.report.findings import (
    AGGREGATE_TITLES,
    Findings,
    Picture,
    aggregate_text,
    margin_text,
)
from univ_ray.report.plots import plots
from univ_ray.storage import Location
from univ_ray.terminal import duration
from univ_ray.versions import versions


def write_report(findings: Findings, file: Location) -> Location:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("univ_ray.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "thousands": "{:,}".format, "uri": _uri}
    page = environment.get_template("report.html").render(
        findings=findings,
        table=findings.table,
        aggregates=findings.table.universality(),
        titles=AGGREGATE_TITLES,
        aggregate_text=aggregate_text,
        margin_text=margin_text,
        plots=plots(findings),
        versions=versions(),
    )
    file.replace_with(page.encode())
    return file


def _uri(picture: Picture) -> str:
    kind = "svg+xml" if picture.kind == "svg" else picture.kind
    return f"data:image/{kind};base64,{base64.b64encode(picture.content).decode()}"
