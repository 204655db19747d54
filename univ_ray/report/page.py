"""report.html: one file that needs nothing else to be read."""

import base64
from typing import Any

import jinja2

from univ_ray.report.diagnosis import diagnosis_plots
from univ_ray.report.findings import (
    AGGREGATE_TITLES,
    Picture,
    Results,
    aggregate_text,
    margin_text,
)
from univ_ray.report.plots import plots
from univ_ray.storage import Location
from univ_ray.terminal import duration
from univ_ray.versions import versions

_MOST_CLASS_ROWS = 20_000  # of all targets together; classes.csv has the rest


def write_report(findings: Results, file: Location) -> Location:
    return write_page(
        "report/report.html",
        file,
        job=findings.job,
        findings=findings,
        table=findings.table,
        aggregates=findings.table.universality(),
        titles=AGGREGATE_TITLES,
        aggregate_text=aggregate_text,
        margin_text=margin_text,
        plots=plots(findings),
        diagnosis_plots=diagnosis_plots,
        most_classes=max(20, _MOST_CLASS_ROWS // len(findings.table.targets)),
        versions=versions(),
    )


def write_page(template: str, file: Location, **values: Any) -> Location:
    """Fill a template, which is named by its path in the package and extends report/base.html."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("univ_ray", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "thousands": "{:,}".format}
    environment.filters |= {"uri": _picture_uri, "jpeg": lambda content: _uri("jpeg", content)}
    file.replace_with(environment.get_template(template).render(values).encode())
    return file


def _picture_uri(picture: Picture) -> str:
    return _uri("svg+xml" if picture.kind == "svg" else picture.kind, picture.content)


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
