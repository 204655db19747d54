"""report.html: one file that needs nothing else to be read."""

import base64
import re
from typing import Any

import jinja2
from markupsafe import Markup

from univ_ray.report.diagnosis import LEAST_IMAGES, describe_weakest, diagnosis_plots, percent_text
from univ_ray.report.findings import AGGREGATE_TITLES, Results, aggregate_text, margin_text
from univ_ray.report.plots import plots
from univ_ray.storage import Location
from univ_ray.terminal import duration
from univ_ray.versions import versions

_MOST_CLASS_ROWS = 20_000  # of all targets together; classes.csv has the rest
_MOST_NAMED_TARGETS = 4  # With more, the page opens with their mean, and folds their mistakes.
_PLACE_TO_BREAK = re.compile(r"(?<=\w{2}[/_@+])(?=\w)")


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
        describe_weakest=describe_weakest,
        percent_text=percent_text,
        least_images=LEAST_IMAGES,
        most_named_targets=_MOST_NAMED_TARGETS,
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
    environment.filters |= {
        "breakable": _allow_breaks,
        "cost": _format_cost,
        "duration": duration,
        "number": _format_number,
        "uri": _data_uri,
    }
    file.replace_with(environment.get_template(template).render(values).encode())
    return file


def _allow_breaks(name: str) -> Markup:
    """Escape a name, and let it wrap between its parts, as at a slash, so that none is cut."""
    return Markup("<wbr>").join(_PLACE_TO_BREAK.split(name))


def _format_cost(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _data_uri(content: bytes, kind: str) -> str:
    media_type = "svg+xml" if kind == "svg" else kind
    return f"data:image/{media_type};base64,{base64.b64encode(content).decode()}"
